// A score function's slope and drift, against derivatives worked by hand.
#include <gtest/gtest.h>

#include <cmath>

#include "expr/derivative.hpp"
#include "expr/evaluate.hpp"
#include "rapt/rapt.hpp"
#include "support/factory.hpp"
#include "support/gradients.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

class Linearisation : public testing::Test {
 protected:
  using Along = std::vector<std::optional<TensorView>>;

  /// tanh(gain[j] · score) + bias[j]², whose tables are in that order.
  expr::Linearisation linearised(const Along& tangents) {
    const Table gain(entries(2, 3));
    const Table bias(entries(5, 7));
    const Function function = [&](Arg s, Arg, Arg, Arg, Arg j) {
      const Expr squashed = tanh(gain[j] * s);
      return squashed + bias[j] * bias[j];
    };
    return expr::linearise(expr::for_scores_of(expr::Type::f64, function.graph()), tangents);
  }

  TensorView entries(double first, double second) {
    return make_.of(DType::f64, {2}, {first, second});
  }

  /// The answer for key 1.
  static double value_of(const expr::Graph& graph) {
    std::vector<expr::Outcome> outcomes(graph.size());
    return expr::evaluate(graph, {.key = 1, .score = score}, outcomes).value.real;
  }

  static constexpr double score = 0.25;
  const double flatness = std::pow(std::cosh(3 * score), -2);

 private:
  Factory make_;
};

TEST_F(Linearisation, HasASlopeAndNoDriftIfNoTableMoves) {
  for (const Along& none : {Along{}, Along(2)}) {
    const expr::Linearisation linear = linearised(none);
    EXPECT_NEAR(value_of(linear.slope), 3 * flatness, 1e-14);
    EXPECT_EQ(linear.slope.tables().size(), 2U);
    EXPECT_FALSE(linear.drift);
  }
}

TEST_F(Linearisation, DriftsWithEachReadOfEachTableThatMoves) {
  const TensorView dot_gain = entries(11, 13);
  const TensorView dot_bias = entries(17, 19);
  const double by_gain = flatness * score * 13;
  const double by_bias = 2 * 7 * 19;
  EXPECT_NEAR(value_of(present(linearised({dot_gain, {}}).drift)), by_gain, 1e-12);
  EXPECT_NEAR(value_of(present(linearised({{}, dot_bias}).drift)), by_bias, 1e-12);

  const expr::Graph drift = present(linearised({dot_gain, dot_bias}).drift);
  EXPECT_NEAR(value_of(drift), by_gain + by_bias, 1e-12);
  ASSERT_EQ(drift.tables().size(), 4U);
  EXPECT_EQ(drift.tables()[2].data, dot_gain.data);
  EXPECT_EQ(drift.tables()[3].data, dot_bias.data);
}

TEST_F(Linearisation, DoesNotSeeThroughDetachOrAStep) {
  const TensorView table = entries(2, 3);
  const Function function = [&](Arg s, Arg, Arg, Arg, Arg j) {
    return s * detach(s) + floor(s * Table(table)[j]);
  };
  const expr::Linearisation linear =
      expr::linearise(expr::for_scores_of(expr::Type::f64, function.graph()), Along{entries(1, 1)});
  EXPECT_EQ(value_of(linear.slope), score);
  EXPECT_FALSE(linear.drift);
}

}  // namespace
}  // namespace rapt::test
