// What calls cost, by the stand-in's counts. A real driver keeps none, so these are a program
// apart.
#include <algorithm>

#include "core/argument.hpp"
#include "on_gpu.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

RAPT_TEST_ON_EACH_GPU_BACKEND(LaterCalls);

TEST_P(LaterCalls, NeitherCompileNorWaitWhateverTheirLengthsStridesAndTables) {
  const auto run = [&](Index length, Heads heads, Strides strides) {
    Call call = ragged({{length, 2 * length}, {1, 3 * length}}, heads);
    const Table ids(make.normal(DType::f32, {3 * length}, strides));
    const double least = -static_cast<double>(length) / 100;
    call.options = {
        .causal = length % 2 == 0,
        .mask = [&](Arg, Arg, Arg p,
                    Arg j) { return p - j < length && ids[j] > least && p % length != 7; },
        .scale = least};
    if (length % 2 == 1) call.options.sinks = make.normal(DType::f16, {heads.query});
    OnGpu gpu;
    const Call moved = gpu(call);
    const Result result = gpu(outputs_for(make, call, strides));
    const Counts before = counts();
    run_into(result, moved, backend());
    const Counts after = counts();
    gpu.finish();
    return std::array{after.module_loads - before.module_loads,
                      after.synchronisations - before.synchronisations,
                      after.launches - before.launches};
  };
  run(100, {1, 1}, Strides::contiguous);
  // It places, attends, schedules, decodes few rows and many, and merges.
  EXPECT_EQ(run(111, {6, 2}, Strides::tangled), (std::array<Index, 3>{0, 0, 6}));
}

TEST_P(LaterCalls, CompileNothingWhenTheirKeysAreFirstSplit) {
  run_on_gpu(make, plain({.queries = 1, .keys = 20}), backend());
  const Counts before = counts();
  run_on_gpu(make, plain({.queries = 1, .keys = 600}), backend());
  EXPECT_EQ(counts().launches - before.launches, 2);
  EXPECT_EQ(counts().module_loads, before.module_loads);
}

TEST_P(LaterCalls, OfDenseArraysAreOneLaunchWithNoWorkspace) {
  const Call call = plain({.batch = {2}, .queries = 70, .keys = 70});
  run_on_gpu(make, call, backend());
  const Counts before = counts();
  run_on_gpu(make, call, backend());
  EXPECT_EQ(counts().launches - before.launches, 1);
  EXPECT_EQ(counts().allocations, before.allocations);
}

/// The accesses of shared memory, which the tiles that are met account for.
Index take_phases() {
  Index phases = 0;
  for (const BankUse& use : take_bank_use()) phases += use.phases;
  return phases;
}

/// Of both passes.
Index work_of(Factory& make, const Call& call) {
  const Gradients asked = usual_gradients(make, call);
  train_on_gpu(make, plain_call(make, {}, DType::bf16),
               usual_gradients(make, plain_call(make, {}, DType::bf16)), sm80);
  take_bank_use();
  train_on_gpu(make, call, asked, sm80);
  return take_phases();
}

TEST(HiddenTiles, CostNothing) {
  constexpr Index tokens = 1024;
  Factory make;
  const Call whole =
      plain_call(make, {.queries = tokens, .keys = tokens, .head = {8, 8}}, DType::bf16);
  const Index all = work_of(make, whole);
  const Table ids(make.array(DType::i32, {tokens}, [](const Dims& at) { return at[0] / 128; }));
  const Function documents = [&](Arg, Arg, Arg p, Arg j) { return ids[p] == ids[j]; };
  const TensorView some =
      make.array(DType::boolean, {tokens}, [](const Dims& at) { return at[0] < 128; });
  for (const Options& options :
       {Options{.window = {10, 10}}, Options{.key_mask = some}, Options{.mask = documents},
        Options{.mask = BlockMask(documents, tokens, tokens)}}) {
    Call call = whole;
    call.options = options;
    // An eighth is seen. The blocks' own rows, and the edges of a window, add to that.
    EXPECT_LT(work_of(make, call), all * 3 / 10) << summary_of(call);
  }
}

TEST(KeyWeights, UseSharedMemoryUnderTwiceAsMuchAsAForwardPass) {
  Factory make;
  const Call call = plain_call(make, {.queries = 256, .keys = 256}, DType::bf16);
  run_on_gpu(make, plain_call(make, {}, DType::bf16), sm80);
  take_bank_use();
  run_on_gpu(make, call, sm80);
  const Index forward = take_phases();
  OnGpu gpu;
  const Call moved = gpu(call);
  key_weights(moved.q, moved.k, gpu.output(make.poisoned(DType::f32, {1, 256})), moved.options);
  gpu.finish();
  EXPECT_LT(take_phases(), 2 * forward);
}

testing::AssertionResult has_no_conflicts() {
  const std::vector<BankUse> uses = take_bank_use();
  for (const BankUse& use : uses) {
    if (use.conflicts == 0) continue;
    return testing::AssertionFailure()
           << use.kernel << " has " << use.conflicts << " conflicts in " << use.phases
           << " phases at " << use.file << ":" << use.line;
  }
  const auto is_product = [](const BankUse& use) { return use.file.ends_with("/products.hpp"); };
  return testing::AssertionResult(std::ranges::any_of(uses, is_product)) << "no product ran";
}

TEST(SharedMemory, HasNoBankConflictsInTheCommonVariants) {
  Factory make;
  for (const int size : {32, 64, 96, 128, 256}) {
    const Call call = ragged_call(make, {{70, 70}, {1, 70}}, {1, 1}, {size, size}, DType::bf16);
    train_on_gpu(make, call, usual_gradients(make, call), sm80);
    EXPECT_TRUE(has_no_conflicts()) << size;
  }
  const Call bytes =
      ragged_call(make, {{70, 70}, {1, 70}}, {1, 1}, {128, 96}, DType::bf16, DType::i8);
  run_on_gpu(make, CachedCall(make, bytes, {16}), sm80);
  EXPECT_TRUE(has_no_conflicts());
  const Call single = plain_call(make, {.queries = 70, .keys = 70});
  train_on_gpu(make, single, usual_gradients(make, single), generic);
  EXPECT_TRUE(has_no_conflicts());
}

}  // namespace
}  // namespace rapt::test
