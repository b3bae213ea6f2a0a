// The reference's gradients against finite differences, and every other back end's against those.
#include "support/gradients.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

/// An array's inner product with its gradient. The lse of an empty row is a constant, so left out.
double inner_product(const TensorView& array, const TensorView& gradient) {
  double sum = 0;
  for_each_index(array.shape, [&](const Dims& at) {
    if (get(array, at) != -infinity) sum += get(array, at) * get(gradient, at);
  });
  return sum;
}

/// The inputs of `call` are float64 and writable, and no two of their elements share an address.
void expect_finite_differences(Factory& make, const Call& call) {
  constexpr double step = 1e-5;
  const Gradients gradients = differentiate(make, call, all_gradients(make, call), "reference");
  const Result result = outputs_for(make, call);
  for (const Wanted& wanted : wanted_of(call, gradients)) {
    if (!wanted.gradient) continue;
    const MutableTensorView input(const_cast<void*>(wanted.input.data), DType::f64,
                                  wanted.input.shape, wanted.input.strides);
    for_each_index(input.shape, [&](const Dims& at) {
      const double x = get(input, at);
      const auto loss_at = [&](double moved) {
        set(input, at, moved);
        run_into(result, call, "reference");
        set(input, at, x);
        return inner_product(result.out, gradients.out) +
               inner_product(result.lse, present(gradients.lse));
      };
      const double slope = (loss_at(x + step) - loss_at(x - step)) / (2 * step);
      EXPECT_NEAR(get(present(wanted.gradient), at), slope, 1e-7) << wanted.name;
    });
  }
}

TEST(ReferenceGradients, AreTheFiniteDifferencesOfItsForwardPass) {
  for (int seed = 0; seed < 16 && !HasFailure(); ++seed) {
    Factory make(seed);
    Sizes sizes{.queries = 3, .keys = 5, .heads = {2, 1}, .head = {2, 3}};
    const bool packed = seed % 2 == 1;
    if (!packed) sizes.batch = {2};
    Call call = plain_call(make, sizes, DType::f64);
    if (packed) {
      call.offsets = {make.of(DType::i32, {3}, {0, 1, 3}), make.of(DType::i32, {3}, {0, 2, 4})};
    }
    add_random_options(make, call, 0.5);
    add_random_dropout(make, call, 0.5);
    Reach reach = reach_of(call);
    reach.is_perturbed = true;
    if (seed < 2 * score_kinds) call.set_score_mod(score_twin(make, seed / 2, reach));
    for (TensorView& bias : call.options.bias) bias = make.copy(bias, DType::f64);
    if (auto& sinks = call.options.sinks) sinks = make.copy(*sinks, DType::f64);
    SCOPED_TRACE(summary_of(call));
    expect_finite_differences(make, call);
  }
}

class RandomGradients : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomGradients, testing::Range(0, 4));

TEST_P(RandomGradients, AgreeWithTheReference) {
  constexpr Index first = 70'000;
  constexpr Index seeds = 40;
  for_random_calls({first + GetParam() * seeds, first + (GetParam() + 1) * seeds},
                   [](Factory& make, Call call) {
                     add_random_dropout(make, call, 0.4);
                     EXPECT_TRUE(is_accurate_everywhere(make, call, random_gradients(make, call)));
                   });
}

testing::AssertionResult has_accurate_gradients(Factory& make, const Call& call) {
  return is_accurate_everywhere(make, call, all_gradients(make, call)) << ": " << summary_of(call);
}

TEST(GradientSweep, HeadSizesAroundEveryCountOfVectors) {
  for (int size = 1; size <= 140; size += 3) {
    Factory make(size);
    // Few rows and more take different loops.
    for (const Index queries : {3, 9}) {
      const Sizes sizes{.queries = queries, .keys = 5, .head = {size, 141 - size}};
      ASSERT_TRUE(has_accurate_gradients(make, plain_call(make, sizes)));
    }
  }
}

TEST(GradientSweep, EveryCountOfFewRowsWithEveryOption) {
  for (int rows = 1; rows <= 9; ++rows) {
    Factory make(rows);
    const int group = rows % 3 == 0 ? 3 : 1;
    const Sizes sizes{.queries = rows / group, .keys = 131, .heads = {group, 1}, .head = {9, 17}};
    Call call = plain_call(make, sizes, rows % 4 == 0 ? DType::f64 : DType::f32);
    add_random_options(make, call, 1);
    add_random_dropout(make, call, 1);
    EXPECT_TRUE(has_accurate_gradients(make, call));
  }
}

TEST(GradientSweep, EveryOptionAtOnceInEveryType) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f64}) {
    Factory make(static_cast<int>(dtype));
    const Sizes sizes{.batch = {2}, .queries = 26, .keys = 70, .heads = {4, 2}, .head = {9, 17}};
    Call call = plain_call(make, sizes, dtype);
    add_random_options(make, call, 1);
    add_random_dropout(make, call, 1);
    EXPECT_TRUE(has_accurate_gradients(make, call));
  }
}

TEST(GradientSweep, EveryWayForABiasToBroadcast) {
  Factory make;
  Call call =
      plain_call(make, {.batch = {2}, .queries = 13, .keys = 66, .heads = {4, 2}, .head = {2, 2}});
  for_each_index({2, 2, 2, 2}, [&](const Dims& shares) {
    call.options.bias = {make.normal(DType::f32, broadcast_along({2, 4, 13, 66}, shares))};
    EXPECT_TRUE(has_accurate_gradients(make, call));
  });
}

TEST(GradientSweep, BiasesThatEnoughSequencesShareToHaveReplicas) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    Factory make;
    Call call =
        plain_call(make, {.queries = 14, .keys = 14, .heads = {4, 2}, .head = {2, 2}}, dtype);
    const TensorView offsets = make.of(DType::i32, {8}, {1, 3, 3, 6, 7, 9, 12, 13});
    call.offsets = {offsets, offsets};
    call.options = {.bias = {make.normal(dtype, {3, 3}), make.normal(dtype, {7, 4, 3, 3}),
                             make.normal(dtype, {1, 4, 1, 3})},
                    .sinks = make.normal(dtype, {4})};
    EXPECT_TRUE(has_accurate_gradients(make, call));
  }
}

TEST(GradientSweep, SeveralBlocksOfRows) {
  Factory make;
  const Sizes sizes{.queries = 110, .keys = 66, .head = {384, 8}};
  Call call = plain_call(make, sizes);
  call.options.window = {.left = 10, .right = 50};
  EXPECT_TRUE(has_accurate_gradients(make, call));
}

TEST(GradientSweep, PackedTokensWithoutSequencesGiveEveryBiasZeros) {
  Factory make;
  Call call = plain_call(make, {.queries = 3, .keys = 4, .heads = {2, 1}});
  const TensorView none = make.of(DType::i32, {1}, {0});
  call.offsets = {none, none};
  call.options.bias = {make.normal(DType::f32, {3, 4}), make.normal(DType::f32, {1, 2, 1, 4})};
  for (const std::string& backend : backends_for(call)) {
    const Gradients got = differentiate(make, call, all_gradients(make, call), backend);
    for (const Wanted& wanted : wanted_of(call, got)) {
      EXPECT_TRUE(is_all(present(wanted.gradient), 0))
          << " in " << wanted.name << " on " << backend;
    }
  }
}

TEST(GradientSweep, NoSequencesQueriesKeysOrHeads) {
  for (const Sizes& sizes :
       {Sizes{.batch = {0}}, Sizes{.queries = 0, .keys = 70}, Sizes{.queries = 30, .keys = 0},
        Sizes{.queries = 0, .keys = 0}, Sizes{.heads = {0, 0}}, Sizes{.heads = {0, 2}}}) {
    Factory make;
    Call call = plain_call(make, sizes);
    call.options = {.bias = {make.normal(DType::f32, {1, 1})},
                    .sinks = make.normal(DType::f32, {sizes.heads.query})};
    EXPECT_TRUE(has_accurate_gradients(make, call));
  }
}

Call sample(Factory& make) { return plain_call(make, {.queries = 20, .keys = 70}); }

RAPT_TEST_ON_EACH_BACKEND(TightGradients);

TEST_P(TightGradients, HoldInFloat32) {
  EXPECT_TRUE(has_tight_gradients(sample, [](Factory& arrays, const Call& call, const auto& asked) {
    return differentiate(arrays, call, asked, backend());
  }));
}

// The bounds are worth only as much as the faults that they catch.

TEST(GradientBounds, RejectAScaleThatIsOffByOnePartInTenThousand) {
  EXPECT_FALSE(has_tight_gradients(sample, [](Factory& make, Call call, const Gradients& asked) {
    call.options.scale = 0.25 * (1 + 1e-4);
    return differentiate(make, call, asked, "reference");
  }));
}

TEST(GradientBounds, RejectALostGradientOfLseAndAnotherSeedInEveryType) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f64}) {
    Factory make;
    Call call = plain_call(make, {.queries = 20, .keys = 70}, dtype);
    call.options = {.dropout = 0.1, .seed = 1};
    const Gradients asked = all_gradients(make, call);
    const Expectation expected(call, asked);
    const auto admits = [&](const Gradients& request) {
      return expected.admits_gradients(differentiate(make, call, request, "reference"));
    };
    EXPECT_TRUE(admits(asked)) << name_of(dtype);
    Gradients without_lse = asked;
    without_lse.lse.reset();
    EXPECT_FALSE(admits(without_lse)) << name_of(dtype);
    call.options.seed = 2;
    EXPECT_FALSE(admits(asked)) << name_of(dtype);
  }
}

}  // namespace
}  // namespace rapt::test
