// What expressions mean. The expected values are worked out from PyTorch's rules.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>
#include <vector>

#include "expr/evaluate.hpp"
#include "expr/text_form.hpp"
#include "rapt/function.hpp"
#include "support/fixtures.hpp"
#include "support/random_function.hpp"

namespace rapt::test {
namespace {

using expr::Graph;
using expr::Outcome;
using expr::Point;
using expr::where;
using X = const Expr&;

constexpr Index lowest = INT64_MIN;
constexpr Index highest = INT64_MAX;
constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

Outcome outcome_of(const Graph& graph, const Point& point = {}) {
  std::vector<Outcome> outcomes(graph.size());
  return expr::evaluate(graph, point, outcomes);
}

Function returning(X x) {
  return [&](X, X, X, X) { return x; };
}

bool is_faulty(X x) { return outcome_of(returning(x).graph()).fault != Outcome::sound; }

expr::Value value_of(X x) {
  EXPECT_FALSE(is_faulty(x));
  return outcome_of(returning(x).graph()).value;
}

Expr as(DType dtype, X x) { return cast(x, dtype); }
Expr i64(Index value) { return as(DType::i64, value); }
Expr f32(double value) { return as(DType::f32, value); }
Expr f64(double value) { return as(DType::f64, value); }

/// A failure names the case by its text.
void expect_integers(std::initializer_list<std::pair<Expr, Index>> cases) {
  for (const auto& [x, expected] : cases) {
    EXPECT_LT(x.dtype(), DType::f16) << returning(x).text();
    EXPECT_EQ(value_of(x).integer, expected) << returning(x).text();
  }
}

void expect_reals(std::initializer_list<std::pair<Expr, double>> cases, double tolerance = 0) {
  for (const auto& [x, expected] : cases) {
    const double found = value_of(x).real;
    EXPECT_TRUE(x.dtype() >= DType::f16 &&
                (found == expected || std::abs(found - expected) <= tolerance ||
                 (std::isnan(found) && std::isnan(expected))))
        << returning(x).text() << " is " << found << ", not " << expected;
  }
}

TEST(Expr, IntegersWrap) {
  expect_integers({{i64(highest) + 1, lowest},
                   {i64(lowest) - 1, highest},
                   {i64(highest) * 2, -2},
                   {-i64(lowest), lowest},
                   {abs(i64(lowest)), lowest},
                   {abs(i64(-3)), 3},
                   {pow(i64(3), 41), -420491770248316829},
                   {pow(i64(2), 64), 0},
                   {as(DType::i32, INT32_MAX) + 1, INT32_MIN},
                   {as(DType::u8, 3) - 4, 255},
                   {~as(DType::u8, 1), 254},
                   {abs(as(DType::i8, -128)), -128}});
}

TEST(Expr, DivisionFloorsAndTheRemainderHasTheDivisorsSign) {
  expect_integers({{floor_div(i64(7), 2), 3},
                   {floor_div(i64(-7), 2), -4},
                   {floor_div(i64(7), -2), -4},
                   {floor_div(i64(-7), -2), 3},
                   {floor_div(i64(-8), 2), -4},
                   {floor_div(i64(lowest), -1), lowest},
                   {i64(7) % 3, 1},
                   {i64(-7) % 3, 2},
                   {i64(7) % -3, -2},
                   {i64(-7) % -3, -1},
                   {i64(-6) % 3, 0},
                   {i64(lowest) % -1, 0},
                   {i64(1) % lowest, lowest + 1}});
  expect_reals({{i64(7) / 2, 3.5},
                {i64(1) / 0, inf},
                {i64(0) / 0, nan},
                {floor_div(f64(1), 0.1), 9},
                {floor_div(f64(-7.5), 2), -4},
                {floor_div(f64(-1), 0), -inf},
                {floor_div(f64(-1), inf), -1},
                {floor_div(f64(inf), 2), nan},
                {f64(-7.5) % 2, 0.5},
                {f64(7.5) % -2, -0.5},
                {f64(1) % 0, nan},
                {f64(1) % inf, 1}});
}

TEST(Expr, ShiftsPowersAndBits) {
  expect_integers({{i64(3) << 2, 12},
                   {i64(3) << 63, lowest},
                   {i64(1) << 64, 0},
                   {i64(8) << -1, 0},
                   {i64(-7) >> 1, -4},
                   {i64(-7) >> 64, -1},
                   {i64(7) >> -1, 0},
                   {pow(i64(0), 0), 1},
                   {pow(i64(-2), 5), -32},
                   {pow(i64(2), -1), 0},
                   {pow(i64(-1), -3), -1},
                   {pow(i64(-1), -2), 1},
                   {pow(i64(1), lowest), 1},
                   {i64(12) & 10, 8},
                   {i64(12) | 10, 14},
                   {i64(12) ^ 10, 6},
                   {~i64(0), -1},
                   {~Expr(true), 0},
                   {i64(2) && 1, 1},
                   {i64(0) || 0.5, 1},
                   {!i64(2), 0},
                   {Expr(true) + true, 1},
                   {Expr(true) * false, 0},
                   {Expr(true) + 1, 2},
                   {clamp(i64(9), 2, 5), 5},
                   {clamp(i64(1), 2, 5), 2},
                   {clamp(i64(4), 5, 2), 2}});
}

TEST(Expr, Conversions) {
  expect_integers({{as(DType::i64, -2.9), -2},
                   {as(DType::i64, nan), lowest},
                   {as(DType::i64, 0x1p63), lowest},
                   {as(DType::i8, 200), -56},
                   {as(DType::u16, -1), 65535},
                   {as(DType::u32, -1), 4294967295},
                   {as(DType::i16, 32768.5), -32768},
                   {as(DType::boolean, 256), 1},
                   {as(DType::boolean, 0.25), 1},
                   {as(DType::boolean, nan), 1},
                   {as(DType::boolean, -0.0), 0}});
  // By way of a double, the second would lose its last bit and then round down.
  expect_reals({{as(DType::f32, (1 << 24) + 1), 0x1p24},
                {as(DType::f32, (Index{1} << 60) + (Index{1} << 36) + 1), 0x1p60 + 0x1p37},
                {f32(1e300), inf},
                {as(DType::f16, 65520), inf},
                {as(DType::f16, 2049), 2048},
                {as(DType::bf16, 259), 260},
                {as(DType::f64, true), 1},
                {f32(0x1p24) + 1, 0x1p24},
                {f64(0x1p24) + 1, 0x1p24 + 1},
                {as(DType::f16, 2048) + 1, 2048}});
}

TEST(Expr, ComparisonsAndNaN) {
  expect_integers({{i64(1) < 1, 0},
                   {i64(1) <= 1, 1},
                   {i64(2) > 1, 1},
                   {i64(1) >= 2, 0},
                   {Expr(false) < true, 1},
                   {f32(nan) == nan, 0},
                   {f32(nan) != nan, 1},
                   {f32(nan) < 1, 0},
                   {f32(nan) >= 1, 0},
                   {f32(-0.0) == 0, 1},
                   {as(DType::f16, 0.1) == 0.1, 1},
                   {as(DType::u8, 0) == 256, 0}});
  expect_reals({{minimum(f32(nan), 1), nan},
                {minimum(1, f32(nan)), nan},
                {maximum(f32(nan), 1), nan},
                {maximum(1, f32(nan)), nan},
                {minimum(f32(2), 1), 1},
                {maximum(f32(2), 1), 2},
                {where(i64(1) > 0, 0.5, nan), 0.5},
                {detach(f32(3)), 3}});
}

TEST(Expr, FloatFunctions) {
  using std::numbers::e, std::numbers::ln2, std::numbers::pi;
  expect_reals({{floor(f32(-0.5)), -1},
                {ceil(f32(0.5)), 1},
                {trunc(f32(-1.5)), -1},
                {trunc(f32(1.5)), 1},
                {round(f32(2.5)), 2},
                {round(f32(-3.5)), -4},
                {round(f32(2.6)), 3},
                {round(f32(inf)), inf},
                {abs(f32(-2)), 2},
                {sqrt(f32(-1)), nan},
                {log(f32(0)), -inf},
                {exp(f32(100)), inf},
                {sigmoid(f64(-1000)), 0},
                {pow(f32(-8), 0.5), nan},
                {pow(f32(nan), 0), 1},
                {sqrt(i64(2)), std::numbers::sqrt2_v<float>}});
  expect_reals({{exp(f64(1)), e},
                {exp2(f64(-2)), 0.25},
                {expm1(f64(ln2)), 1},
                {log(f64(2)), ln2},
                {log2(f64(8)), 3},
                {log1p(f64(1)), ln2},
                {tanh(f64(ln2)), 0.6},
                {sigmoid(f64(ln2)), 2.0 / 3},
                {erf(f64(1)), 0.8427007929497149},
                {sin(f64(pi / 6)), 0.5},
                {cos(f64(pi / 3)), 0.5},
                {atan(f64(1)), pi / 4},
                {pow(f64(9), 1.5), 27}},
               1e-14);
}

TEST(Expr, AChainThatStartsAtZeroIsZero) {
  const auto chain = [](double score) {
    return outcome_of(expr::parse("score;log 0;chain 0 1", {}), {.score = score}).value.real;
  };
  EXPECT_EQ(chain(0), 0);
  EXPECT_NEAR(chain(2), 2 * std::numbers::ln2, 1e-6);
}

TEST(Expr, PromotesAsPyTorchDoes) {
  using enum DType;
  for (const auto& [a, b, common] : std::initializer_list<std::array<DType, 3>>{{boolean, i8, i8},
                                                                                {u8, i8, i16},
                                                                                {u8, i16, i16},
                                                                                {i32, i64, i64},
                                                                                {u32, i8, i64},
                                                                                {i64, f16, f16},
                                                                                {f16, bf16, f32},
                                                                                {bf16, f32, f32},
                                                                                {f32, f64, f64}}) {
    EXPECT_EQ((as(a, 1) + as(b, 1)).dtype(), common) << name_of(a) << " " << name_of(b);
    EXPECT_EQ(where(true, as(b, 1), as(a, 1)).dtype(), common) << name_of(b) << " " << name_of(a);
  }
  EXPECT_EQ((as(i8, 1) + 1000).dtype(), i8);
  EXPECT_EQ((as(i64, 1) * 0.5).dtype(), f32);
  EXPECT_EQ((as(f16, 1) * 0.5).dtype(), f16);
  EXPECT_EQ((as(i8, 1) / as(i8, 1)).dtype(), f32);
  EXPECT_EQ(where(true, 0.5, 1).dtype(), f32);
  EXPECT_EQ(floor(as(i32, 1)).dtype(), i32);
}

TEST(Expr, CompoundAssignment) {
  Expr x = i64(5);
  EXPECT_EQ(value_of((((x += 4) -= 2) *= 3) %= 8).integer, 5);
  EXPECT_EQ(value_of(((((x <<= 3) |= 6) &= 29) ^= 9) >>= 1).integer, 2);
  EXPECT_EQ(value_of(x /= 8).real, 0.25);
}

TEST(Expr, RefusesOperandsOfTheWrongType) {
  const std::array<float, 2> entries{};
  const Table table(entries);
  const auto refused = [](std::string_view words, X x) {
    return throws<ArgumentTypeError>(words, [&] { returning(x); });
  };
  EXPECT_TRUE(refused("bit_and takes bools or integers, but was given float32", f32(1) & 1));
  EXPECT_TRUE(refused("subtract takes integers or floats", Expr(true) - false));
  EXPECT_TRUE(refused("shift_left takes integers", f32(1) << 1));
  EXPECT_TRUE(refused("the condition of where is int64", where(1, 2, 3)));
  EXPECT_TRUE(refused("an index that is float32", table[i64(2) / 2]));
  EXPECT_TRUE(throws<ArgumentError>("shape (2,) with 2 indices", [&] { returning(table(0, 0)); }));
  const std::array<std::uint64_t, 2> wide{};
  EXPECT_TRUE(throws<ArgumentTypeError>("uint64", [&] { const Table refused_table(wide); }));
  static_assert(!std::is_constructible_v<bool, Expr>);
  static_assert(!std::is_constructible_v<Table, std::vector<int>>, "it would dangle");
}

TEST(Table, ReadsByItsStridesAndFromTheEnd) {
  const std::array<std::int16_t, 6> entries{0, 10, 20, 30, 40, -50};
  const Table table(TensorView(&entries[2], {3, 2}, {-1, 3}));
  const std::array<std::uint8_t, 1> byte{2};
  const Table truth(TensorView(byte.data(), DType::boolean, {}, {}));
  expect_integers({{table(0, 0), 20},
                   {table(0, 1), -50},
                   {table(-1, -1), 30},
                   {table(-3, -2), 20},
                   {truth(), 1}});
  for (X x : {table(3, 0), table(-4, 0), table(0, 2), table(lowest, 0), table(0, highest),
              Table(TensorView(entries.data(), {0}))[0]}) {
    EXPECT_TRUE(is_faulty(x)) << returning(x).text();
  }
}

TEST(Table, IsReadWhenTheFunctionRunsAndIsListedOnce) {
  std::vector<float> first{1, 2};
  const std::vector<float> second{10, 20};
  const Function sum = returning(Table(second)[0] + Table(first)[1] + Table(second)[1]);
  ASSERT_EQ(sum.tables().size(), 2);
  EXPECT_EQ(sum.tables()[0].data, second.data());
  first[1] = 5;
  EXPECT_EQ(outcome_of(sum.graph()).value.real, 35);
}

TEST(Fault, CountsOnlyIfTheAnswerNeedsIt) {
  const std::array<bool, 1> entries{};
  for (X bad : {Table(entries)[1], i64(1) % 0 == 0, floor_div(i64(1), 0) == 0}) {
    expect_integers({{bad && false, 0},
                     {false && bad, 0},
                     {bad || true, 1},
                     {true || bad, 1},
                     {where(true, 4, bad), 4},
                     {where(false, bad, 4), 4}});
    for (X x : {bad && true, false || bad, bad && !bad, bad ^ true, !bad, bad * 0, (bad + 0) & 0,
                where(bad, 1, 1), where(true, bad, 0), Table(entries)[bad * 0]}) {
      EXPECT_TRUE(is_faulty(x)) << returning(x).text();
    }
  }
}

TEST(Fault, SaysWhatWentWrongAndWhere) {
  const std::array<bool, 6> entries{};
  const Table line(entries);
  const Table grid(TensorView(entries.data(), {2, 3}));
  const auto raise = [](const Function& function) {
    return [function] { expr::raise_fault("mask", function.graph(), {1, 2, 3, 9}); };
  };
  EXPECT_TRUE(throws<IndexError>(
      "mask reads index 9 of a table of shape (6,), which is out of range, at (batch, head, query, "
      "key) = (1, 2, 3, 9)",
      raise([&](X, X, X, X j) { return line[j]; })));
  EXPECT_TRUE(throws<IndexError>(
      "index (1, -6) of a table of shape (2, 3)",
      raise([&](X b, X, X p, X j) { return (line[j] && j < 6) || grid(b, p - j); })));
  EXPECT_TRUE(
      throws<ArgumentError>("mask divides the integer 9 by zero at (batch, head, query, key)",
                            raise([&](X, X h, X, X j) { return j % (h - 2) == 0; })));
}

TEST(Function, KeepsSharedPartsShared) {
  const Function doubled = [](X, X, X p, X) {
    Expr x = p;
    for (int n = 0; n < 60; ++n) x = x + x;
    return x;
  };
  EXPECT_EQ(doubled.graph().size(), 61);
  EXPECT_EQ(outcome_of(doubled.graph(), {.query = 3}).value.integer, Index{3} << 60);
}

TEST(Function, MayBeDeepUpToItsLimit) {
  const auto chain = [](int nodes) -> Function {
    return [&](X, X, X p, X) {
      Expr x = p;
      for (int n = 1; n < nodes; ++n) x = -x;
      return x;
    };
  };
  const Function longest = chain(65536);
  EXPECT_EQ(outcome_of(longest.graph(), {.query = 3}).value.integer, -3);
  for (const expr::Type type : {expr::Type::f32, expr::Type::f64}) {
    EXPECT_EQ(expr::for_scores_of(type, longest.graph()).size(), 65537);
  }
  EXPECT_TRUE(throws<ArgumentError>("more than 65536 operations", [&] { chain(65537); }));

  const std::vector<int> entries(1025);
  Expr sum = 0;
  for (int n = 0; n < 1024; ++n) sum += Table(TensorView(&entries[n], {}))();
  EXPECT_EQ(returning(sum).tables().size(), 1024);
  EXPECT_TRUE(
      throws<ArgumentError>("more than 1024 tables", [&] { returning(sum + Table(entries)[0]); }));
}

TEST(Function, IsWidenedForFloat64Scores) {
  const auto answer = [](expr::Type type, const Function& function, double score) {
    const Graph graph = expr::for_scores_of(type, function.graph());
    EXPECT_EQ(graph.result().type, type);
    return outcome_of(graph, {.key = 3, .score = score}).value.real;
  };
  using enum expr::Type;
  const Function scaled = [](X s, X, X, X, X) { return s * 0.1; };
  EXPECT_EQ(answer(f64, scaled, 0.7), 0.7 * 0.1);
  EXPECT_EQ(answer(f32, scaled, 0.7), 0.7F * 0.1F);
  // What does not depend on the score stays as narrow as it is in PyTorch.
  EXPECT_EQ(answer(f64, [](X s, X, X, X, X j) { return s + 1 / j; }, 0), 1.0F / 3);
  EXPECT_EQ(answer(f64, [](X s, X, X, X, X) { return where(s > 0.1, 0.3, s); }, 0.1 + 1e-12), 0.3);
  EXPECT_EQ(answer(f64, [](X s, X, X, X, X) { return cast(s, DType::bf16) + s; }, 257), 513);
  for (const expr::Type type : {f32, f64}) {
    EXPECT_EQ(answer(type, [](X, X, X, X, X j) { return j; }, 0), 3);
    EXPECT_EQ(answer(type, [](X s, X, X, X, X) { return cast(s, DType::f64); }, 0.5), 0.5);
  }
}

TEST(Graph, PruningKeepsWhatTheAnswerNeeds) {
  const Graph graph = expr::parse("batch;query;head;key;less 3 1;less 0 2", {});
  EXPECT_EQ(expr::print(expr::pruned(graph, 4)), "query;key;less 1 0");
  EXPECT_EQ(graph[4].uses, expr::uses_query | expr::uses_key);
}

TEST(Text, HasAFixedForm) {
  const std::array<float, 2> entries{};
  const Function function = [&](X s, X, X h, X, X) {
    return where(h != -2 && true, s * 1.5, Table(entries)[h]);
  };
  const std::string words =
      "head;int -2;not_equal 0 1;bool 1;convert bool 3;bit_and 2 4;score;real 3ff8000000000000;"
      "convert float32 7;multiply 6 8;read 0 0;where 5 9 10";
  EXPECT_EQ(function.text(), words);
  EXPECT_EQ(Function(words, function.tables()).text(), words);
}

TEST(Text, SaysWhereItIsDamaged) {
  const auto parsing = [](std::string_view words) { return [words] { expr::parse(words, {}); }; };
  for (const auto& [words, message] : std::initializer_list<std::array<std::string_view, 2>>{
           {"", "operation 0"},
           {"key;", "operation 1"},
           {"key;sub\xff 0", "\"sub? 0\": no operation"},
           {"constant", "no operation"},
           {"int", "ends too soon"},
           {"int 1x", "malformed"},
           {"int 9223372036854775808", "too large"},
           {"key ", "malformed"},
           {"bool 2", "0 or 1"},
           {"real 3ff", "16 hexadecimal"},
           {"key;convert int7 0", "no type"},
           {"key;add 0", "takes 2 operands"},
           {"key 0", "takes 0 operands"},
           {"key;abs 1", "only earlier"},
           {"key;abs -1", "only earlier"},
           {"read 0", "has 0 tables"},
           {"key;abs 0 0 0 0 0 0 0 0 0 0 0 0 0", "too many operands"}}) {
    EXPECT_TRUE(throws<ArgumentError>(message, parsing(words))) << words;
  }
  EXPECT_TRUE(throws<ArgumentTypeError>("int64 and float32", parsing("key;score;add 0 1")));
  EXPECT_TRUE(throws<ArgumentTypeError>("exp takes floats", parsing("key;exp 0")));
}

TEST(Text, WithAnyLetterChangedIsRefusedOrStillAFunction) {
  Random random(1);
  int refused = 0;
  constexpr int trials = 600;
  for (int trial = 0; trial < trials; ++trial) {
    const RandomFunction drawn =
        random_function(random, {.may_fault = true, .length = 8, .depth = 3});
    std::string words = drawn.function.text();
    words[random.between(0, std::ssize(words) - 1)] =
        random.pick({'0', '1', '9', '-', ' ', ';', 'x', '\0'});
    try {
      const Graph graph = expr::parse(words, drawn.function.tables());
      const Graph again = expr::parse(expr::print(graph), graph.tables());
      EXPECT_EQ(outcome_of(graph).value.integer, outcome_of(again).value.integer) << words;
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, trials / 2);
  EXPECT_LT(refused, trials);
}

}  // namespace
}  // namespace rapt::test
