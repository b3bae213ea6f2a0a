// What only the Hopper kernels have: persistent blocks, the order of dQ, TMA's whole boxes, and the
// values in their tilings.
#include <cmath>

#include "base/text.hpp"
#include "core/argument.hpp"
#include "cuda/plan/tiling_table.hpp"
#include "on_gpu.hpp"
#include "support/accuracy.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

class Hopper : public testing::Test {
 protected:
  void TearDown() override { cuda::use_tiling_table(cuda::embedded_tiling_table()); }

  Call plain(const Sizes& sizes) { return plain_call(make, sizes, DType::bf16); }

  Call ragged(const std::vector<Lengths>& sequences, Heads heads = {2, 1}) {
    return ragged_call(make, sequences, heads, {16, 16}, DType::bf16);
  }

  testing::AssertionResult trains_accurately(const Call& call) {
    return is_accurate_on_gpu(make, call, usual_gradients(make, call), sm90);
  }

  Factory make;
};

TEST_F(Hopper, BlocksClaimMoreWorkItemsThanThereAreMultiprocessors) {
  const Call call =
      plain({.batch = {35}, .queries = 66, .keys = 9, .heads = {4, 4}, .head = {8, 8}});
  EXPECT_TRUE(trains_accurately(call));
}

/// A block must wait for just the one that last added to a tile, and store where none has.
TEST_F(Hopper, BlocksOfKeysAddToQueryGradientsInTurnAcrossWindowsAndHiddenBlocks) {
  const auto has_key = [](const Dims& at) { return at[0] >= 130 && (at[0] < 250 || at[0] > 515); };
  for (const Window window : {Window{}, Window{70, 0}, Window{300, 200}}) {
    Call call = plain({.queries = 500, .keys = 700, .heads = {2, 1}, .head = {8, 8}});
    call.options.window = window;
    EXPECT_TRUE(trains_accurately(call));
    call.options.key_mask = make.array(DType::boolean, {700}, has_key);
    EXPECT_TRUE(trains_accurately(call));
  }
}

/// The stand-in interleaves the blocks in another order at each launch.
TEST_F(Hopper, QueryGradientsHaveTheSameBitsInEveryRun) {
  const Call call = plain({.queries = 130, .keys = 700, .head = {8, 8}});
  Gradients asked = usual_gradients(make, call);
  asked.q = make.poisoned(DType::f32, call.q.shape);
  const Gradients first = train_on_gpu(make, call, asked, sm90).gradients;
  for (int run = 0; run < 4; ++run) {
    EXPECT_TRUE(same_bits(call, train_on_gpu(make, call, asked, sm90).gradients, first));
  }
}

/// TMA copies whole boxes, so each sequence's last tiles bring rows of the next.
TEST_F(Hopper, NanInTheNextSequenceChangesNoBit) {
  const Call call = ragged({{70, 150}, {90, 140}});
  Gradients asked = usual_gradients(make, call);
  const MutableTensorView grad_out = make.copy(asked.out, DType::bf16);
  asked.out = grad_out;
  const Training clean = train_on_gpu(make, call, asked, sm90);
  for (const MutableTensorView& array : {call.q, grad_out})
    fill(narrow(array, 0, {70, 160}), not_a_number);
  for (const MutableTensorView& array : {call.k, call.v})
    fill(narrow(array, 0, {150, 290}), infinity);
  const Training poisoned = train_on_gpu(make, call, asked, sm90);
  EXPECT_TRUE(same_bits(rows_of(poisoned.result, {0, 70}), rows_of(clean.result, {0, 70})));
  for (const auto& [of, end] :
       {std::pair{&Gradients::q, 70}, {&Gradients::k, 150}, {&Gradients::v, 150}}) {
    EXPECT_TRUE(same_bits(narrow(present(poisoned.gradients.*of), 0, {0, end}),
                          narrow(present(clean.gradients.*of), 0, {0, end})));
  }
}

/// A soft cap turns an infinite product into a finite score, so the weights are right only if the
/// scrubbed numbers of q and k are restored. The mask takes the call to seven products.
TEST_F(Hopper, ScoresKeepTheInfinitiesThatAreScrubbedFromQueriesAndKeys) {
  for (const bool is_sparse : {false, true}) {
    Call call = plain({.queries = 70, .keys = 90});
    call.options = {.causal = true, .softcap = 3.0};
    if (is_sparse) {
      call.options.mask =
          Function([](const Expr&, const Expr&, const Expr& p, const Expr& j) { return j <= p; });
    }
    const Gradients asked = usual_gradients(make, call);
    const auto train_with = [&](double size) {
      set(call.q, {30, 0, 2}, size);
      set(call.k, {70, 0, 5}, -size);
      return train_on_gpu(make, call, asked, sm90).gradients;
    };
    const Gradients finite = train_with(1e15);
    EXPECT_TRUE(same_bits(call, train_with(infinity), finite)) << is_sparse;
  }
}

TEST_F(Hopper, LongChunksHaveTheirKeysSplitWithTheSameBitsInEveryStorage) {
  Call packed = ragged({{40, 1500}, {50, 60}});
  packed.options.causal = true;
  const Call call = alone(packed, members_of(packed).front());
  const auto workspace_on = [&](const char* backend) {
    OnGpu gpu;
    return plan_into(gpu(outputs_for(make, call)), gpu(call), backend, 1).workspace_bytes();
  };
  // Only states take a workspace of this size.
  ASSERT_GT(workspace_on(sm90), workspace_on(sm80) + sizeof(float) * 2 * 80 * 16);
  const Result apart = run_on_gpu(make, call, sm90);
  EXPECT_TRUE(Expectation(call).admits(apart));
  EXPECT_TRUE(same_bits(rows_of(run_on_gpu(make, packed, sm90), {0, 40}), apart));
  for (const Index page_size : {16, 64}) {
    const Result paged = run_on_gpu(make, CachedCall(make, packed, {page_size}), sm90);
    EXPECT_TRUE(same_bits(rows_of(paged, {0, 40}), apart)) << page_size;
  }
}

TEST_F(Hopper, ABatchOfChunksThatFillsTheGpuTakesNoStatesAndHasTheSameBits) {
  const Call one = plain({.batch = {1}, .queries = 65, .keys = 600, .head = {8, 8}});
  Call many = one;
  for (MutableTensorView* array : {&many.q, &many.k, &many.v}) {
    array->shape[0] = 127;
    array->strides[0] = 0;
  }
  OnGpu gpu;
  EXPECT_LT(plan_into(gpu(outputs_for(make, many)), gpu(many), sm90, 1).workspace_bytes(), 1024U);
  EXPECT_TRUE(same_bits(narrow(run_on_gpu(make, many, sm90).out, 0, {126, 127}),
                        run_on_gpu(make, one, sm90).out));
}

TEST_F(Hopper, EveryValueOfATilingGivesAccurateResults) {
  Call call = plain({.queries = 200, .keys = 450, .head = {8, 8}});
  call.options.causal = true;
  for (const char* row :
       {"forward 64 64 plain 4 1 64 2 256 0 0", "forward 64 64 plain 8 1 128 3 240 0 1",
        "forward 64 64 plain 12 1 64 4 160 1 0"}) {
    cuda::use_tiling_table(text("90 ", row));
    EXPECT_TRUE(is_accurate_on_gpu(make, call, {}, sm90)) << row;
  }
}

}  // namespace
}  // namespace rapt::test
