// The reference judges every other back end, so it is itself checked against values worked by hand.
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "support/accuracy.hpp"
#include "support/gradients.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using std::log;
using std::numbers::ln2;
using Numbers = std::vector<double>;

class Reference : public testing::Test {
 protected:
  /// Every score is 0 and V is the identity, so each row of out is that row's weights.
  Call level(Index queries, Index keys, const Options& options = {}) {
    return {.q = make.filled(DType::f64, {queries, 1, 1}, 0),
            .k = make.filled(DType::f64, {keys, 1, 1}, 1),
            .v = make.array(DType::f64, {keys, 1, keys},
                            [](const Dims& at) { return at[0] == at[2] ? 1 : 0; }),
            .options = options};
  }

  MutableTensorView numbers(const Dims& shape, const Numbers& values) {
    return make.of(DType::f64, shape, values);
  }

  /// Each row's out is given before it is divided by that row's sum.
  void expect(const Call& call, const std::vector<Numbers>& rows, const Numbers& sums) {
    const Result result = run(make, call, "reference");
    const Numbers out = values_of(result.out);
    const Numbers lse = values_of(result.lse);
    ASSERT_EQ(lse.size(), sums.size());
    ASSERT_EQ(out.size(), rows.size() * rows[0].size());
    std::size_t next = 0;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      SCOPED_TRACE(i);
      EXPECT_DOUBLE_EQ(std::exp(lse[i]), sums[i]);
      for (const double x : rows[i]) EXPECT_DOUBLE_EQ(out[next++], x == 0 ? 0 : x / sums[i]);
    }
  }

  Factory make;
};

TEST_F(Reference, WeighsValuesByTheSoftmaxOfScaledProducts) {
  // The products are 0 and 2 ln 3, and the default scale is 1/2.
  Call call{.q = numbers({1, 1, 4}, {1, 2, 0, 0}),
            .k = numbers({2, 1, 4}, {2, -1, 5, 7, 0, log(3), 0, 9}),
            .v = numbers({2, 1, 2}, {4, -8, 12, 16})};
  expect(call, {{4 + 3 * 12, -8 + 3 * 16}}, {1 + 3});
  call.options.scale = -1;
  expect(call, {{4 + 12 / 9.0, -8 + 16 / 9.0}}, {1 + 1 / 9.0});
}

TEST_F(Reference, CausalMeetsTheLastKeyWithTheLastQuery) {
  expect(level(2, 3, {.causal = true}), {{1, 1, 0}, {1, 1, 1}}, {2, 3});
  expect(level(3, 2, {.causal = true}), {{0, 0}, {1, 0}, {1, 1}}, {0, 1, 2});
}

TEST_F(Reference, QStartIsThePositionOfTheFirstQuery) {
  expect(level(2, 3, {.causal = true, .q_start = Index{0}}), {{1, 0, 0}, {1, 1, 0}}, {1, 2});
}

TEST_F(Reference, AWindowIncludesBothOfItsEnds) {
  expect(level(2, 5, {.window = {.left = 1, .right = 2}, .q_start = Index{1}}),
         {{1, 1, 1, 1, 0}, {0, 1, 1, 1, 1}}, {4, 4});
  expect(level(1, 4, {.causal = true, .window = {.left = 1, .right = 5}, .q_start = Index{2}}),
         {{0, 1, 1, 0}}, {2});
}

TEST_F(Reference, AKeyMaskMovesNoPosition) {
  const Options options{.causal = true, .key_mask = make.of(DType::i32, {4}, {0, 1, 1, 0})};
  expect(level(2, 4, options), {{0, 1, 1, 0}, {0, 1, 1, 0}}, {2, 2});
}

TEST_F(Reference, AMaskIsIndexedByQueryAndThenKey) {
  expect(level(2, 2, {.mask = make.of(DType::boolean, {2, 2}, {1, 1, 0, 1})}), {{1, 1}, {0, 1}},
         {2, 1});
}

TEST_F(Reference, BiasesAreAddedUnscaled) {
  const Options options{.bias = {numbers({1, 3}, {0, ln2, -infinity}), numbers({2, 1}, {0, ln2})},
                        .scale = 7};
  expect(level(2, 3, options), {{1, 2, 0}, {2, 4, 0}}, {3, 6});
}

TEST_F(Reference, AlibiFallsOffOnBothSides) {
  expect(level(1, 4, {.q_start = Index{2}, .alibi = numbers({1}, {ln2})}), {{0.25, 0.5, 1, 0.5}},
         {2.25});
}

TEST_F(Reference, SoftcapComesAfterTheScaleAndBeforeAlibiAndBiases) {
  // The scaled scores are 0 and 2 ln 2 · atanh(1/2), which the cap makes 0 and ln 2.
  Call call = level(1, 2,
                    {.bias = {numbers({1, 2}, {0, ln2})},
                     .scale = 2 * ln2,
                     .softcap = 2 * ln2,
                     .alibi = numbers({1}, {ln2})});
  call.q = numbers({1, 1, 1}, {1});
  call.k = numbers({2, 1, 1}, {0, std::atanh(0.5)});
  expect(call, {{0.5, 4}}, {4.5});
}

TEST_F(Reference, ASinkIsNeitherScaledNorCappedAndHasNoValue) {
  const Options options{.causal = true, .scale = 3, .softcap = 0.1, .sinks = numbers({1}, {ln2})};
  expect(level(2, 1, options), {{0}, {1}}, {2, 3});
}

TEST_F(Reference, NeighbouringQueryHeadsShareAKeyHead) {
  const Call call{.q = make.filled(DType::f64, {1, 4, 1}, 0),
                  .k = make.filled(DType::f64, {1, 2, 1}, 1),
                  .v = numbers({1, 2, 1}, {5, 7})};
  expect(call, {{5}, {5}, {7}, {7}}, {1, 1, 1, 1});
}

TEST_F(Reference, PackedSequencesCountFromTheirOwnFirstTokens) {
  Call call = level(4, 5, {.causal = true, .key_mask = make.of(DType::boolean, {1, 3}, {0, 1, 1})});
  call.offsets = {make.of(DType::i32, {3}, {0, 1, 3}), make.of(DType::i32, {3}, {0, 2, 5})};
  expect(call, {{0, 1, 0, 0, 0}, {0, 0, 0, 1, 0}, {0, 0, 0, 1, 1}, {0, 0, 0, 0, 0}}, {1, 1, 2, 0});
}

TEST_F(Reference, AgreesWithThePlainFormulaOnRandomCalls) {
  for_random_calls({10'000, 10'200}, [](Factory& arrays, const Call& call) {
    EXPECT_TRUE(reference_matches_formula(arrays, call));
  });
}

TEST_F(Reference, AgreesWithThePlainFormulasGradientsOnRandomCalls) {
  for_random_calls({15'000, 15'020}, [](Factory& arrays, const Call& drawn) {
    Call call = widened(arrays, drawn);
    add_random_dropout(arrays, call, 0.5);
    EXPECT_TRUE(reference_matches_formula(arrays, call, all_gradients(arrays, call)));
  });
}

}  // namespace
}  // namespace rapt::test
