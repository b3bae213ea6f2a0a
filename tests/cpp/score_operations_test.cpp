// The kernels' vectorised score functions and their symbolic derivatives, against the reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "expr/evaluate.hpp"
#include "expr/graph.hpp"
#include "expr/text_form.hpp"
#include "support/accuracy.hpp"
#include "support/gradients.hpp"
#include "support/random_function.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using expr::Op;
using Arg = const Expr&;
using Numbers = std::vector<double>;

std::vector<Op> operations(Op first, Op last) {
  std::vector<Op> all;
  for (auto n = static_cast<int>(first); n <= static_cast<int>(last); ++n) {
    all.push_back(static_cast<Op>(n));
  }
  return all;
}

Op op_of(std::string_view name) { return expr::op_named(name).value_or(Op::constant); }

bool is_near(double got, double wanted, double tolerance) {
  if (std::isnan(wanted)) return std::isnan(got);
  return got == wanted || (std::isfinite(wanted) && std::abs(got - wanted) <= tolerance);
}

/// y = op(a, b) and its derivatives, for lists of operands.
struct Samples {
  Numbers y;
  Numbers by_a;
  Numbers by_b;
};

/// Each row has one key, whose score is its bias, a. Its lse is then the function's answer, and the
/// gradients of that are the function's derivatives. b is the row's entry in a table.
Samples sample(Op op, DType dtype, const Numbers& a, const Numbers& b, const std::string& backend) {
  Factory make;
  const Index rows = std::ssize(a);
  Call call = plain_call(make, {.queries = rows, .head = {1, 1}}, dtype);
  fill(call.q, 0);
  expr::Graph graph;
  const expr::Id x = graph.convert(graph.score(), dtype);
  const expr::Id row = graph.argument(Op::query);
  const expr::Id entry = graph.read(graph.add_table(make.of(dtype, {rows}, b)), {&row, 1});
  const bool is_unary = expr::signature_of(op).operands == 1;
  graph.convert(is_unary ? graph.apply(op, {x}) : graph.apply(op, {x, entry}), dtype);
  call.options = {.q_start = Index{0},
                  .bias = {make.of(dtype, {rows, 1}, a)},
                  .score_mod = Function(expr::print(graph), graph.tables())};

  Gradients asked = all_gradients(make, call);
  asked.out = make.filled(dtype, call.out_shape(), 0);
  asked.lse = make.filled(dtype, call.lse_shape(), 1);
  const Gradients gradients = differentiate(make, call, asked, backend);
  return {values_of(run(make, call, backend).lse), values_of(present(gradients.bias[0])),
          gradients.tables.empty() ? Numbers(rows) : values_of(present(gradients.tables[0]))};
}

std::vector<Op> float_operations() {
  std::vector<Op> all = operations(Op::negate, Op::chain);
  all.insert(all.end(), {Op::detach, Op::equal, Op::not_equal, Op::less, Op::less_equal});
  return all;
}

TEST(ReferenceDerivatives, AreFiniteDifferencesWhereOperationsAreSmooth) {
  constexpr double step = 1e-6;
  for (const Op op : operations(Op::negate, Op::chain)) {
    SCOPED_TRACE(expr::signature_of(op).name);
    for (const auto& [a, b] : {std::pair{2.3, 0.7}, {0.4, -1.9}, {-0.6, 2.0}}) {
      const Samples s = sample(op, DType::f64, {a, a + step, a - step, a, a},
                               {b, b, b, b + step, b - step}, "reference");
      if (std::isnan(s.y[0])) continue;
      EXPECT_NEAR(s.by_a[0], (s.y[1] - s.y[2]) / (2 * step), 1e-7);
      if (std::isnan(s.y[3])) continue;
      EXPECT_NEAR(s.by_b[0], (s.y[3] - s.y[4]) / (2 * step), 1e-7);
    }
  }
}

TEST(ReferenceDerivatives, ArePyTorchsWhereOperationsAreNot) {
  const auto slopes = [](std::string_view name, double a, double b = 0) {
    const Samples s = sample(op_of(name), DType::f64, {a}, {b}, "reference");
    return Numbers{s.by_a[0], s.by_b[0]};
  };
  EXPECT_EQ(slopes("abs", 0), (Numbers{0, 0}));
  EXPECT_EQ(slopes("minimum", 2, 2), (Numbers{0.5, 0.5}));
  EXPECT_EQ(slopes("maximum", 2, 2), (Numbers{0.5, 0.5}));
  EXPECT_EQ(slopes("floor", 2), (Numbers{0, 0}));
  EXPECT_EQ(slopes("round", 2.5), (Numbers{0, 0}));
  EXPECT_EQ(slopes("detach", 2), (Numbers{0, 0}));
  EXPECT_EQ(slopes("remainder", 6, 2), (Numbers{1, -3}));
  EXPECT_EQ(slopes("power", 0, 0), (Numbers{0, 0}));
  EXPECT_EQ(slopes("power", 0, 2), (Numbers{0, 0}));
  EXPECT_EQ(slopes("sqrt", 0), (Numbers{infinity, 0}));
}

/// Every pair of some special numbers, and a scatter of sizes. All are exact in float32.
std::pair<Numbers, Numbers> float_operands() {
  Numbers special{not_a_number};
  for (const double x : {0.0, 0x1p-20, 0.5, 1.0, 2.0, 2.5, 3.0, 30.0, 1000.0, 0x1p23, infinity}) {
    special.insert(special.end(), {x, -x});
  }
  Numbers a;
  Numbers b;
  for (const double x : special) {
    a.insert(a.end(), special.size(), x);
    b.insert(b.end(), special.begin(), special.end());
  }
  Random random(1);
  for (int n = 0; n < 300; ++n) {
    a.push_back(static_cast<float>(random.normal() * random.pick({0.01, 1.0, 1.0, 5.0, 25.0})));
    b.push_back(static_cast<float>(random.normal() * 2));
  }
  return {a, b};
}

/// A few roundings of the result, and of operands that are not huge.
void expect_near(const Samples& got, const Samples& wanted, const Numbers& a, const Numbers& b,
                 DType dtype) {
  const double epsilon = epsilon_of(dtype);
  const double least = dtype == DType::f64 ? 0x1p-1020 : 0x1p-124;
  const double most = dtype == DType::f64 ? 0x1p1020 : 0x1p124;
  for (std::size_t n = 0; n < a.size(); ++n) {
    const auto reach = [](double x, double slope) {
      return std::isfinite(x * slope) ? std::min(std::abs(x), 100.0) * std::abs(slope) : 0;
    };
    const double y = wanted.y[n];
    const double size = std::abs(y) + reach(a[n], wanted.by_a[n]) + reach(b[n], wanted.by_b[n]);
    ASSERT_TRUE(is_near(got.y[n], y, 4 * epsilon * size + least))
        << text("at ", a[n], ", ", b[n], " it is ", got.y[n], ", not ", y);
    if (!std::isfinite(y + a[n] + b[n])) continue;
    for (const auto by : {&Samples::by_a, &Samples::by_b}) {
      const double slope = (wanted.*by)[n];
      if (std::isfinite(slope) && std::abs(slope) > most) continue;
      const double growth = std::min(1 + std::abs(a[n]) + std::abs(b[n]), 100.0);
      ASSERT_TRUE(
          is_near((got.*by)[n], slope, 8 * epsilon * growth * std::max(std::abs(slope), 1.0)))
          << text("at ", a[n], ", ", b[n], " its slope by ", by == &Samples::by_a ? "a" : "b",
                  " is ", (got.*by)[n], ", not ", slope);
    }
  }
}

TEST(ScoreOperations, OnFloatsAgreeWithTheReferenceAndSoDoTheirDerivatives) {
  const auto [a, b] = float_operands();
  for (const Op op : float_operations()) {
    for (const DType dtype : {DType::f32, DType::f64}) {
      const Samples wanted = sample(op, dtype, a, b, "reference");
      for (const std::string& backend : kernels_for(dtype)) {
        SCOPED_TRACE(text(expr::signature_of(op).name, " in ", dtype, " on ", backend));
        expect_near(sample(op, dtype, a, b, backend), wanted, a, b, dtype);
      }
    }
  }
}

/// Expects every back end to give the reference's lse, or its error.
void expect_same_lse(Factory& make, const Call& call, const Numbers& tolerances = {}) {
  const auto outcome_on = [&](const std::string& backend) -> std::pair<Numbers, std::string> {
    try {
      return {values_of(run(make, call, backend).lse), ""};
    } catch (const Error& error) {
      return {{}, error.what()};
    }
  };
  const auto [wanted, wanted_error] = outcome_on("reference");
  for (const std::string& backend : kernels_for(call.q.dtype)) {
    const auto [got, error] = outcome_on(backend);
    ASSERT_EQ(error, wanted_error) << backend;
    for (std::size_t n = 0; n < got.size(); ++n) {
      ASSERT_TRUE(is_near(got[n], wanted[n], tolerances.empty() ? 0 : tolerances[n]))
          << text("row ", n, " is ", got[n], ", not ", wanted[n], ", on ", backend);
    }
  }
}

// Kernels may compute in narrower integers where a table's type allows, so each width is tried.
template <class Integer>
void expect_same_integers(Op op) {
  using Limits = std::numeric_limits<Integer>;
  const std::vector<Integer> special{
      0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 63, 64, -100, Limits::max(), Limits::min()};
  std::vector<Integer> a;
  std::vector<Integer> b;
  for (const Integer x : special) {
    for (const Integer y : special) {
      if (y == 0 && (op == Op::floor_divide || op == Op::remainder)) continue;
      a.push_back(x);
      b.push_back(y);
    }
  }
  Factory make;
  Call call = plain_call(make, {.queries = std::ssize(a), .head = {1, 1}});
  expr::Graph graph;
  const expr::Id row = graph.apply(Op::add, {graph.argument(Op::query), graph.argument(Op::key)});
  const auto read = [&](const std::vector<Integer>& table) {
    return graph.read(graph.add_table({table.data(), {std::ssize(table)}}), {&row, 1});
  };
  const expr::Id x = read(a);
  const bool is_unary = expr::signature_of(op).operands == 1;
  const expr::Id y = is_unary ? graph.apply(op, {x}) : graph.apply(op, {x, read(b)});
  // Every bit counts in this, and float32 holds it.
  graph.apply(Op::remainder, {graph.convert(y, DType::i64), graph.integer(1'000'003)});
  call.options = {.q_start = Index{0}, .score_mod = Function(expr::print(graph), graph.tables())};
  SCOPED_TRACE(text(expr::signature_of(op).name, " of ", dtype_of<Integer>()));
  expect_same_lse(make, call);
}

TEST(ScoreOperations, OnIntegersAreExact) {
  for (const Op op : operations(Op::equal, Op::maximum)) {
    expect_same_integers<std::int8_t>(op);
    expect_same_integers<std::int32_t>(op);
    expect_same_integers<std::int64_t>(op);
  }
}

// Whole numbers put these on the very edge of a step, where an estimate would cross it.
TEST(ScoreOperations, ThatChooseABucketAreExact) {
  using Bucket = Expr (*)(const Expr& distance);
  Factory make;
  Call call = plain_call(make, {.queries = 1100, .head = {1, 1}});
  for (const Bucket bucket : std::initializer_list<Bucket>{
           [](const Expr& d) { return floor(d / 41); },
           [](const Expr& d) { return ceil(log2(d)); },
           [](const Expr& d) { return cast(log(d / 8) / std::log(16.0) * 8, DType::i64); },
           [](const Expr& d) { return floor(pow(d, 1.0 / 3)); },
           [](const Expr& d) { return where(exp(log(d)) < d, 1, 2); },
       }) {
    call.options = {.q_start = Index{1},
                    .score_mod = [=](Arg, Arg, Arg, Arg p, Arg j) { return bucket(p - j); }};
    expect_same_lse(make, call);
  }
}

// The kernels take these logarithms in vectors. Each remainder shows a result's last bits.
TEST(ScoreOperations, LogarithmsThatDecideAnIntegerHaveTheReferencesBits) {
  Factory make;
  Call call = plain_call(make, {.queries = 3000, .head = {1, 1}});
  for (const double scale : {1.0, -1.0, 1.0 / 1500, 0.37, 1e-30, 3e35}) {
    for (const auto logarithm : {&expr::log, &expr::log2}) {
      call.options = {.q_start = Index{0}, .score_mod = [=](Arg, Arg, Arg, Arg p, Arg j) {
                        return cast(logarithm((p - j) * scale) * 0x1p40, DType::i64) % 8191;
                      }};
      expect_same_lse(make, call);
    }
  }
}

// Programs are kept between calls, and each of these calls would go wrong with an earlier one's.
TEST(ScoreOperations, OfOneTextFollowEachCallsTablesAndPositions) {
  Factory make;
  Call call = plain_call(make, {.queries = 20, .head = {1, 1}});
  const TensorView plain = make.normal(DType::f32, {40});
  const TensorView strided(plain.data, DType::f32, {20}, {2});
  const TensorView shorter(plain.data, DType::f32, {19}, {1});
  for (const TensorView& table :
       {plain, strided, shorter, TensorView(make.normal(DType::bf16, {40})),
        TensorView(make.normal(DType::f32, {40}))}) {
    for (const Index start : {0, -3, 30}) {
      call.options = {.q_start = start, .score_mod = Function("query;read 0 0", {&table, 1})};
      expect_same_lse(make, call);
    }
  }
}

/// With a lone row for each KV head, keys lie across the lanes, several tiles at a time.
Sizes random_sizes(bool has_lone_rows) {
  if (has_lone_rows)
    return {.batch = {2}, .queries = 1, .keys = 330, .heads = {2, 2}, .head = {2, 2}};
  return {.batch = {2}, .queries = 27, .keys = 70, .heads = {2, 1}, .head = {2, 2}};
}

RandomFunction add_random_function(Factory& make, Call& call, const Sizes& sizes,
                                   FunctionRecipe recipe) {
  recipe.kind = FunctionRecipe::Kind::score;
  recipe.length = sizes.keys;
  RandomFunction drawn = random_function(make.random(), recipe);
  call.options.score_mod = drawn.function;
  call.options.q_start = make.random().pick<Index>({0, -5, 43, Index{1} << 33});
  return drawn;
}

bool rounds_exactly(const expr::Node& node) {
  return !expr::is_real(node.type) ||
         (node.op != Op::power && (node.op <= Op::sqrt || node.op == Op::chain));
}

/// Kernels flush these to zero.
bool is_subnormal(const expr::Outcome& outcome) {
  return outcome.value.real != 0 && std::abs(outcome.value.real) < 0x1p-126;
}

double largest_float(std::span<const expr::Outcome> outcomes) {
  double largest = 0;
  for (const expr::Outcome& outcome : outcomes) {
    const double size = std::abs(outcome.value.real);
    if (std::isfinite(size)) largest = std::max(largest, size);
  }
  return largest;
}

// Each row sees one key, so its lse is the function's answer. Most calls show only sound pairs,
// however many of their neighbours are faulty. The tolerance is for division by a constant, which
// may be a product with its reciprocal.
TEST(RandomScoreFunctions, OfExactOperationsGiveTheReferencesAnswersAndFaults) {
  int tried = 0;
  for (int seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    const Sizes sizes = random_sizes(seed >= 700);
    Factory make(seed);
    Call call = plain_call(make, sizes, seed % 4 == 0 ? DType::f64 : DType::f32);
    const RandomFunction drawn =
        add_random_function(make, call, sizes, {.may_fault = true, .depth = 3});
    const expr::Graph graph = expr::for_scores_of(expr::type_of(call.q.dtype), drawn.graph());
    if (!std::ranges::all_of(graph.nodes(), rounds_exactly)) continue;
    ++tried;

    fill(call.q, 0);
    const TensorView scores = make.normal(DType::f32, {2, 2, sizes.queries, 1});
    const MutableTensorView shown =
        make.filled(DType::boolean, {2, 2, sizes.queries, sizes.keys}, 0);
    std::vector<expr::Outcome> outcomes(graph.size());
    Numbers tolerances;
    for_each_index(scores.shape, [&](Dims at) {
      at[3] = make.random().between(0, sizes.keys - 1);
      const Index p = std::get<Index>(call.options.q_start) + at[2];
      const auto answer =
          expr::evaluate(graph, {at[0], at[1], p, at[3], get(scores, at)}, outcomes);
      tolerances.push_back(8 * epsilon_of(call.q.dtype) * largest_float(outcomes));
      if (answer.fault != expr::Outcome::sound && seed % 3 != 0) return;
      if (std::ranges::none_of(outcomes, is_subnormal)) set(shown, at, 1);
    });
    call.options.mask = shown;
    call.options.bias = {scores};
    SCOPED_TRACE(text("seed ", seed, ": ", drawn.function.text()));
    expect_same_lse(make, call, tolerances);
  }
  EXPECT_GE(tried, 280);
}

/// No bound on these functions' rounding is known, so this one is far above float32's, and far
/// below what a wrong term would change.
testing::AssertionResult is_close(const TensorView& got, const TensorView& wanted) {
  Tolerance tolerance{.name = "it", .exact = values_of(wanted), .stable_term = 1e-4};
  for (const double x : tolerance.exact) {
    tolerance.stable_term = std::max(tolerance.stable_term, 1e-4 * std::abs(x));
  }
  return tolerance.admits(got);
}

TEST(RandomScoreFunctions, ThatAreSmoothGiveTheReferencesResultsAndGradients) {
  for (int seed = 0; seed < 32 && !HasFailure(); ++seed) {
    const Sizes sizes = random_sizes(seed >= 24);
    Factory make(seed);
    Call call = plain_call(make, sizes, seed % 4 == 0 ? DType::f64 : DType::f32);
    const RandomFunction drawn = add_random_function(make, call, sizes, {.smooth = true});
    call.options.key_mask = make.array(DType::boolean, {2, sizes.keys},
                                       [&](const Dims&) { return make.random().chance(0.3); });
    SCOPED_TRACE(text("seed ", seed, ": ", drawn.function.text()));
    const Gradients asked = all_gradients(make, call);
    const TensorView out = run(make, call, "reference").out;
    const std::vector<Wanted> wanted =
        wanted_of(call, differentiate(make, call, asked, "reference"));
    for (const std::string& backend : kernels_for(call.q.dtype)) {
      EXPECT_TRUE(is_close(run(make, call, backend).out, out)) << " in out on " << backend;
      std::size_t n = 0;
      for (const Wanted& got : wanted_of(call, differentiate(make, call, asked, backend))) {
        const Wanted& right = wanted[n++];
        if (!got.gradient) continue;
        EXPECT_TRUE(is_close(*got.gradient, present(right.gradient)))
            << " in " << got.name << " on " << backend;
      }
    }
  }
}

}  // namespace
}  // namespace rapt::test
