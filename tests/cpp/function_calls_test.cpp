// Calls and plans with mask functions, block masks and score functions, on every back end.
#include <gtest/gtest.h>

#include <cmath>

#include "mask/build.hpp"
#include "mask/lookup.hpp"
#include "support/accuracy.hpp"
#include "support/allocations.hpp"
#include "support/fixtures.hpp"
#include "support/gradients.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

/// Grouped heads, and ragged last strips and tiles.
Sizes odd_sizes() {
  return {.batch = {2}, .queries = 27, .keys = 135, .heads = {2, 1}, .head = {3, 2}};
}

/// The reference against the formula, and then the kernels against the reference, in both passes.
void expect_right(Factory& make, const Call& call) {
  SCOPED_TRACE(summary_of(call));
  const Gradients asked = all_gradients(make, call);
  EXPECT_TRUE(reference_matches_formula(make, call, asked));
  EXPECT_TRUE(is_accurate_everywhere(make, call, asked));
}

TEST(MaskFunctions, OfEachKindAreRight) {
  for (int kind = 0; kind < mask_kinds; ++kind) {
    Factory make(kind);
    Call call = plain_call(make, odd_sizes());
    call.options.q_start = TensorView(make.of(DType::i32, {2}, {-9, 50}));
    call.set_mask(mask_twin(make, kind, reach_of(call)));
    expect_right(make, call);
  }
}

TEST(ScoreFunctions, OfEachKindAreRight) {
  for (int kind = 0; kind < score_kinds; ++kind) {
    Factory make(kind);
    Sizes sizes = odd_sizes();
    sizes.keys = 69;
    Call call = plain_call(make, sizes);
    call.set_score_mod(score_twin(make, kind, reach_of(call)));
    expect_right(make, call);
  }
}

TEST(Functions, CombineWithEveryOtherOptionInEveryTypeAndStorage) {
  int seed = 0;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f64}) {
    for (const bool packed : {false, true}) {
      Factory make(seed++);
      Sizes sizes = odd_sizes();
      if (packed) sizes.batch = {};
      Call call = plain_call(make, sizes, dtype);
      if (packed) {
        call.offsets = {make.of(DType::i32, {5}, {1, 4, 4, 9, 26}),
                        make.of(DType::i32, {5}, {2, 40, 50, 50, 133})};
      }
      add_random_options(make, call, 1);
      add_random_dropout(make, call, 1);
      add_random_functions(make, call, 1);
      expect_right(make, call);
    }
  }
}

TEST(Functions, NumberTheSequencesOfSeveralBatchAxesInRowMajorOrder) {
  Factory make;
  Call call = plain_call(make, {.batch = {2, 3}, .keys = 8});
  fill(call.q, 0);
  call.options = {.mask = [](Arg b, Arg, Arg, Arg j) { return j == b; },
                  .score_mod = [](Arg, Arg b, Arg, Arg, Arg j) { return 10 * b + j; }};
  for (const std::string& backend : cpu_backends()) {
    EXPECT_EQ(values_of(run(make, call, backend).lse), (std::vector{0., 11., 22., 33., 44., 55.}));
  }
}

TEST(Functions, ServeCallsWithoutSequencesQueriesKeysOrHeads) {
  for (const Sizes& sizes :
       {Sizes{.batch = {0}}, Sizes{.queries = 0, .keys = 70}, Sizes{.queries = 30, .keys = 0},
        Sizes{.heads = {0, 0}}, Sizes{.heads = {0, 2}}}) {
    Factory make;
    Call call = plain_call(make, sizes);
    // No pair asks for the entries that these lack, and the gradient is still written.
    const Table table(make.normal(DType::f32, {3}));
    call.options.score_mod = [&](Arg s, Arg, Arg, Arg, Arg j) { return s + table[j + 3]; };
    const Function faulty = [&](Arg, Arg, Arg, Arg j) { return table[j + 3] > 0; };
    const BlockMask small([](Arg b, Arg h, Arg p, Arg j) { return b + h + p == j; }, 1, 1);
    for (const Mask& mask : {Mask(faulty), Mask(small)}) {
      call.options.mask = mask;
      EXPECT_TRUE(is_accurate_everywhere(make, call, all_gradients(make, call)));
    }
  }
}

RAPT_TEST_ON_EACH_BACKEND(BlockMasks);

/// Expects the same bits of both passes when the call's mask is replaced.
void expect_same_with(Factory& make, const Call& call, std::initializer_list<Mask> masks,
                      const std::string& backend) {
  const Gradients asked = all_gradients(make, call);
  const Result result = run(make, call, backend);
  const Gradients gradients = differentiate(make, call, asked, backend);
  Call other = call;
  for (const Mask& mask : masks) {
    other.options.mask = mask;
    EXPECT_TRUE(same_bits(run(make, other, backend), result));
    EXPECT_TRUE(same_bits(call, differentiate(make, other, asked, backend), gradients));
  }
}

TEST_P(BlockMasks, GiveTheBitsOfTheirFunctionWhateverTheirSizeAndOrigin) {
  Call call = plain_call(make, odd_sizes());
  call.set_mask(mask_twin(make, 2, {.batch = 3, .heads = 2, .tokens = 300}));
  const BlockMask built(std::get<Function>(call.options.mask), 300, 200, {.batch = 3});
  expect_same_with(make, call,
                   {built, BlockMask::load(built.bytes()), BlockMask::view(built.bytes())},
                   backend());
}

TEST_P(BlockMasks, GiveTheSameBitsPastTheBoundOnTheirPatterns) {
  Call call = plain_call(make, odd_sizes());
  call.set_mask(mask_twin(make, 4, reach_of(call)));
  const auto with_cache = [&](std::size_t bytes) {
    const mask::Extent extent{{0, odd_sizes().keys}, odd_sizes().keys};
    const auto grid =
        mask::build(std::get<Function>(call.options.mask).graph(), 2, 2, {&extent, 1}, bytes);
    EXPECT_GT(mask::scratch_bytes(*grid), 0U);
    return BlockMask(grid);
  };
  expect_same_with(make, call, {with_cache(0), with_cache(4096)}, backend());
}

TEST(OneBlockMask, ServesEachStepOfDecoding) {
  Factory make;
  Call whole = plain_call(make, {.queries = 200, .keys = 200, .heads = {4, 2}, .head = {3, 2}});
  whole.set_mask(mask_twin(make, 3, reach_of(whole)));
  build_block_mask(whole);
  for (const Index length : {1, 63, 64, 65, 129, 200}) {
    Call step = whole;
    step.q = narrow(whole.q, 0, {length - 1, length});
    step.k = narrow(whole.k, 0, {0, length});
    step.v = narrow(whole.v, 0, {0, length});
    expect_right(make, step);
  }
}

TEST_P(BlockMasks, KeepOutTheNanOfKeysThatTheyHide) {
  Call call = plain_call(make, odd_sizes());
  const auto mask = [](Arg, Arg, Arg p, Arg j) { return (j < 60 || j > 129) && (p + j) % 3 != 0; };
  call.options = {.mask = BlockMask(mask, odd_sizes().keys, odd_sizes().keys)};
  call.set_score_mod(score_twin(make, 2, reach_of(call)));
  const Gradients asked = all_gradients(make, call);
  const Result result = run(make, call, backend());
  const Gradients gradients = differentiate(make, call, asked, backend());
  fill(narrow(call.k, 1, {60, 130}), not_a_number);
  fill(narrow(call.v, 1, {60, 130}), not_a_number);
  EXPECT_TRUE(same_bits(run(make, call, backend()), result));
  EXPECT_TRUE(same_bits(call, differentiate(make, call, asked, backend()), gradients));
}

RAPT_TEST_ON_EACH_BACKEND(ScoreFunctionsOn);

TEST_P(ScoreFunctionsOn, ComeAfterTheBiasesAndBeforeHiding) {
  Call call = plain_call(make, {.queries = 3, .keys = 1});
  fill(call.q, 0);
  call.options = {.q_start = Index{0},
                  .mask = [](Arg, Arg, Arg p, Arg) { return p != 2; },
                  .bias = {make.of(DType::f32, {3, 1}, {5, -infinity, 1})},
                  .alibi = make.filled(DType::f32, {1}, 1),
                  .score_mod = [](Arg s, Arg, Arg, Arg, Arg) { return 2 * maximum(s, -3); }};
  EXPECT_EQ(values_of(run(make, call, backend()).lse), (std::vector{10., -6., -infinity}));
}

TEST_P(ScoreFunctionsOn, EmptyARowByAnsweringMinusInfinity) {
  Call call = plain_call(make, {.queries = 5, .keys = 70});
  const Table gain(make.filled(DType::f32, {}, 2));
  call.options.score_mod = [&](Arg s, Arg, Arg, Arg, Arg) { return (s - infinity) * gain(); };
  fill(call.v, not_a_number);
  const Result result = run(make, call, backend());
  EXPECT_TRUE(is_all(result.out, 0));
  EXPECT_TRUE(is_all(result.lse, -infinity));
  const Gradients gradients = differentiate(make, call, all_gradients(make, call), backend());
  for (const Wanted& wanted : wanted_of(call, gradients)) {
    EXPECT_TRUE(is_all(present(wanted.gradient), 0)) << " in " << wanted.name;
  }
}

TEST_P(ScoreFunctionsOn, KeepTheNanOfHiddenPairsAndUntakenBranchesOutOfGradients) {
  Call call = plain_call(make, {.queries = 30, .keys = 70});
  const Table gain(make.filled(DType::f32, {}, 0.25));
  call.options = {.causal = true, .score_mod = [&](Arg s, Arg, Arg, Arg p, Arg j) {
                    return where(j < 20, s, s * gain() * sqrt(p - j) + log(j - 19) * gain());
                  }};
  const Gradients gradients = differentiate(make, call, all_gradients(make, call), backend());
  for (const Wanted& wanted : wanted_of(call, gradients)) {
    for (const double x : values_of(present(wanted.gradient))) {
      ASSERT_TRUE(std::isfinite(x)) << wanted.name;
    }
  }
}

TEST_P(ScoreFunctionsOn, GiveATablesGradientWhenNoOtherIsWanted) {
  Call call = plain_call(make, {.queries = 30, .keys = 70});
  call.set_score_mod(score_twin(make, 0, reach_of(call)));
  const Gradients all = all_gradients(make, call);
  const Gradients alone{.out = all.out, .lse = all.lse, .tables = all.tables};
  EXPECT_TRUE(same_bits(call, differentiate(make, call, alone, backend()),
                        differentiate(make, call, all, backend())));
}

class FunctionPlans : public OnEachBackend {
 protected:
  FunctionPlans() { call.options = options_for(bias); }

  Options options_for(const TensorView& table) const {
    return {.mask = [&](Arg, Arg, Arg, Arg j) { return Table(shown)[j]; },
            .score_mod = [&](Arg s, Arg, Arg h, Arg, Arg j) { return s + Table(table)(h, j); }};
  }

  const MutableTensorView shown =
      make.array(DType::boolean, {100}, [](const Dims& at) { return at[0] % 3 != 0; });
  const MutableTensorView bias = make.normal(DType::f32, {2, 100});
  Call call = plain_call(make, {.queries = 60, .keys = 100, .heads = {2, 2}, .head = {4, 4}});
  const Result result = outputs_for(make, call);
};
INSTANTIATE_TEST_SUITE_P(, FunctionPlans, testing::ValuesIn(cpu_backends()), name_of_backend);

TEST_P(FunctionPlans, CopyAMasksTablesButReadAScoreFunctionsAtEachRun) {
  const Plan plan = plan_into(result, call, backend(), 3);
  fill(narrow(bias, 1, {10, 70}), 2);
  const Result expected = run(make, call, backend());
  fill(shown, 0);
  call.options = {};
  plan.run(make.poisoned_bytes(plan.workspace_bytes()));
  EXPECT_TRUE(same_bits(result, expected));
}

TEST_P(FunctionPlans, BindOtherTablesAndRunWithNoAllocation) {
  Plan plan = plan_into(result, call, backend(), 1);
  const auto workspace = make.poisoned_bytes(plan.workspace_bytes());
  const TensorView next = make.normal(DType::f32, bias.shape);
  const auto bind_and_run = [&] {
    plan.bind({.tables = {&next, 1}});
    plan.run(workspace);
    plan.check();
  };
  EXPECT_EQ(allocations_in(bind_and_run), 0);
  EXPECT_EQ(call.tables()[0].data, bias.data);
  call.options = options_for(next);
  EXPECT_TRUE(same_bits(result, run(make, call, backend())));
}

TEST_P(FunctionPlans, RefuseOtherTablesAndStayAsTheyWere) {
  Plan plan = plan_into(result, call, backend(), 1);
  const auto binding = [&](const std::vector<TensorView>& tables) {
    return [&plan, tables] { plan.bind({.tables = tables}); };
  };
  EXPECT_TRUE(throws<ArgumentError>("tables has 2 arrays; expected the 1", binding({bias, shown})));
  EXPECT_TRUE(throws<ArgumentError>("a table of score_mod has shape (2, 99)",
                                    binding({narrow(bias, 1, {0, 99})})));
  EXPECT_TRUE(throws<ArgumentTypeError>("a table of score_mod is float16",
                                        binding({make.normal(DType::f16, bias.shape)})));
  EXPECT_TRUE(throws<ArgumentError>(
      "out overlaps a table", binding({{result.out.data, DType::f32, bias.shape, bias.strides}})));
  EXPECT_TRUE(throws<ArgumentError>("mask cannot be bound", [&] { plan.bind({.mask = shown}); }));
  plan.run(make.poisoned_bytes(plan.workspace_bytes()));
  EXPECT_TRUE(same_bits(result, run(make, call, backend())));
}

}  // namespace
}  // namespace rapt::test
