// Every back end that this machine can run, against the reference.
#include "support/accuracy.hpp"

#include <gtest/gtest.h>

#include "support/fixtures.hpp"
#include "support/gradients.hpp"
#include "support/random_call.hpp"
#include "support/slice.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

class RandomCalls : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomCalls, testing::Range(0, 10));

TEST_P(RandomCalls, AgreeWithTheReference) {
  constexpr Index seeds = 100;
  for_random_calls(
      {GetParam() * seeds, (GetParam() + 1) * seeds},
      [](Factory& make, const Call& call) { EXPECT_TRUE(is_accurate_everywhere(make, call)); });
}

constexpr std::initializer_list<DType> float_types = {DType::f32, DType::bf16, DType::f16,
                                                      DType::f64};

TEST(Sweep, EveryHeadSize) {
  for (int size = 1; size <= max_head_size; ++size) {
    if (!is_in_slice(size)) continue;
    Factory make(size);
    const Sizes sizes{.queries = 2, .keys = 3, .head = {size, max_head_size + 1 - size}};
    const Call call = plain_call(make, sizes, make.random().pick(float_types));
    ASSERT_TRUE(is_accurate_everywhere(make, call)) << summary_of(call);
  }
}

TEST(Sweep, EveryCountOfRowsUpToTwoOfTheWidestStrips) {
  for (Index queries = 1; queries <= 100; ++queries) {
    Factory make(queries);
    Call call = plain_call(make, {.queries = queries, .keys = 70, .head = {5, 3}});
    call.options.causal = true;
    ASSERT_TRUE(is_accurate_everywhere(make, call)) << summary_of(call);
  }
}

TEST(Sweep, EveryWindowUpToTwoTiles) {
  for (Index left = 0; left <= 130; ++left) {
    Factory make(left);
    Call call = plain_call(make, {.queries = 26, .keys = 140, .head = {3, 2}});
    call.options.window = {.left = left, .right = left % 7};
    ASSERT_TRUE(is_accurate_everywhere(make, call)) << summary_of(call);
  }
}

/// Some processors multiply them two at a time, or in squares of 16 by 32.
TEST(Sweep, EveryEdgeOfThePairsOfBfloat16) {
  for (Index n = 1; n <= 100; ++n) {
    if (!is_in_slice(n)) continue;
    Factory make(n);
    const HeadSizes head{static_cast<int>(n), static_cast<int>(101 - n)};
    Call call = plain_call(make, {.queries = 8 + n, .keys = 131 - n, .head = head}, DType::bf16);
    call.options.window = {.left = n * 7 % 67, .right = n % 5};
    ASSERT_TRUE(is_accurate_everywhere(make, call, all_gradients(make, call))) << summary_of(call);
  }
}

TEST(Sweep, DecodingFromAGrowingCacheGivesTheRowsOfOneCausalCall) {
  constexpr Index tokens = 300;
  Factory make;
  Call whole = plain_call(make, {.queries = tokens, .keys = tokens, .head = {13, 7}});
  whole.options.causal = true;
  const Expectation expected(whole);
  for (const std::string& backend : cpu_backends()) {
    const Result result = outputs_for(make, whole);
    for (Index i = 0; i < tokens; ++i) {
      const Call step{narrow(whole.q, 0, {i, i + 1}), narrow(whole.k, 0, {0, i + 1}),
                      narrow(whole.v, 0, {0, i + 1}), whole.options};
      run_into({narrow(result.out, 0, {i, i + 1}), narrow(result.lse, 1, {i, i + 1})}, step,
               backend);
    }
    EXPECT_TRUE(expected.admits(result)) << backend;
  }
}

/// Decoding takes rows in groups, keys in lines of a vector, and channels in steps of several.
TEST(Sweep, EveryGroupOfDecodingRowsAndStepOfChannels) {
  for (Index rows = 1; rows <= 8; ++rows) {
    for (const int channels : {8, 16, 32, 48, 64, 96, 112, 128, 240}) {
      Factory make(rows * channels);
      const Index keys = 64 + rows * channels / 8 % 65;
      Call call = plain_call(make, {.keys = keys, .heads = {rows, 1}, .head = {channels, channels}},
                             make.random().pick(float_types));
      call.options.window.left = keys - 1 - rows;
      ASSERT_TRUE(is_accurate_everywhere(make, call)) << summary_of(call);
    }
  }
}

TEST(Sweep, EveryOptionAtOnceInEveryType) {
  for (const DType dtype : float_types) {
    Factory make(static_cast<int>(dtype));
    const Sizes sizes{.batch = {2}, .queries = 50, .keys = 130, .heads = {4, 2}, .head = {9, 17}};
    Call call = plain_call(make, sizes, dtype);
    add_random_options(make, call, 1);
    EXPECT_TRUE(is_accurate_everywhere(make, call)) << summary_of(call);
  }
}

TEST(Sweep, SeveralBlocksOfRowsAndManyTiles) {
  Factory make;
  for (const Sizes& sizes : {Sizes{.queries = 400, .keys = 66, .head = {256, 256}},
                             Sizes{.queries = 3, .keys = 8200, .heads = {2, 1}}}) {
    const Call call = plain_call(make, sizes);
    EXPECT_TRUE(is_accurate_everywhere(make, call)) << summary_of(call);
  }
}

TEST(Sweep, MoreSequencesOrHeadsThanSixteenBitsCount) {
  constexpr Index many = 65'537;
  for (const Sizes& sizes : {Sizes{.batch = {many}, .keys = 2, .head = {1, 1}},
                             Sizes{.keys = 2, .heads = {many, many}, .head = {1, 1}}}) {
    Factory make;
    EXPECT_TRUE(is_accurate_everywhere(make, plain_call(make, sizes)));
  }
}

RAPT_TEST_ON_EACH_BACKEND(TightCheck);

TEST_P(TightCheck, HoldsInFloat32) {
  const auto compute = [](Factory& arrays, const Call& call) {
    return run(arrays, call, backend());
  };
  for (const Sizes& sizes : {Sizes{.queries = 1, .keys = 16, .heads = {4, 4}, .head = {64, 64}},
                             Sizes{.queries = 33, .keys = 70, .head = {40, 24}},
                             Sizes{.queries = 4, .keys = 700, .head = {32, 32}}}) {
    EXPECT_TRUE(is_tight([&](Factory& arrays) { return plain_call(arrays, sizes); }, compute))
        << sizes.keys << " keys";
  }
}

// The bounds are worth only as much as the faults that they catch.

Call sample(Factory& make) { return plain_call(make, {.queries = 20, .keys = 70}); }

TEST(Bounds, RejectAScaleThatIsOffByOnePartInTenThousand) {
  const auto faulty = [](Factory& make, Call call) {
    call.options.scale = 0.25 * (1 + 1e-4);
    return run(make, call, "reference");
  };
  Factory make;
  const Call call = sample(make);
  EXPECT_FALSE(Expectation(call).admits(faulty(make, call)));
  EXPECT_FALSE(is_tight(sample, faulty));
}

TEST(Bounds, RejectALostKeyInEveryType) {
  for (const DType dtype : float_types) {
    Factory make;
    Call call = plain_call(make, {.queries = 20, .keys = 70}, dtype);
    const Expectation expected(call);
    call.k = narrow(call.k, 0, {0, 69});
    call.v = narrow(call.v, 0, {0, 69});
    EXPECT_FALSE(expected.out().admits(run(make, call, "reference").out)) << name_of(dtype);
  }
}

TEST(Bounds, RejectNanAndAnEmptyRowThatIsOnlyNearlyZero) {
  Factory make;
  Call call = sample(make);
  call.options = {.causal = true, .q_start = Index{-1}};
  const Expectation expected(call);
  const auto admits_with = [&](MutableTensorView Result::* array, const Dims& index, double x) {
    const Result result = run(make, call, "reference");
    set(result.*array, index, x);
    return expected.admits(result);
  };
  EXPECT_TRUE(admits_with(&Result::out, {0, 0, 0}, 0));
  EXPECT_FALSE(admits_with(&Result::out, {0, 0, 0}, 1e-30));
  EXPECT_FALSE(admits_with(&Result::out, {5, 0, 0}, not_a_number));
  EXPECT_FALSE(admits_with(&Result::lse, {0, 0}, -1e38));
}

}  // namespace
}  // namespace rapt::test
