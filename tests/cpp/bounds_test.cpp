// Range analysis must hold every value and every fault, and should be tight for real masks.
#include "expr/bounds.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "base/text.hpp"
#include "expr/evaluate.hpp"
#include "expr/graph.hpp"
#include "support/bounds.hpp"
#include "support/random_function.hpp"

namespace rapt::test {
namespace {

using expr::Bounds;
using expr::Graph;
using expr::Op;
using expr::Outcome;
using expr::Region;
using expr::TableExtremes;
using expr::Type;
using expr::Value;
using X = const Expr&;

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

Range random_range(Random& random) {
  const Index begin = random.chance(0.9)
                          ? random.between(-40, 200)
                          : random.pick<Index>({INT32_MAX - 5, max_position - 300, -max_position});
  return {begin, begin + random.pick<Index>({1, 1, 2, 5, 16, 64, 300})};
}

Index random_place(Random& random, Range range) {
  return random.pick(
      {range.begin, range.end - 1, random.between(0, range.size() - 1) + range.begin});
}

TEST(Bounds, HoldEveryValueAndFaultOfRandomFunctions) {
  Random random(1);
  int faults = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    const FunctionRecipe recipe{
        .kind = trial % 3 == 0 ? FunctionRecipe::Kind::score : FunctionRecipe::Kind::mask,
        .may_fault = trial % 2 == 0};
    const RandomFunction drawn = random_function(random, recipe);
    const Graph& graph = drawn.graph();
    TableExtremes extremes(graph);
    std::vector<Outcome> outcomes(graph.size());
    for (int round = 0; round < 6; ++round) {
      const Region region{{round, random.between(1, 2) + round},
                          {0, random.between(1, 3)},
                          random_range(random),
                          random_range(random)};
      const expr::NormalForm form(graph, region, round == 0 ? nullptr : &extremes,
                                  expr::Faults::tracked);
      for (int sample = 0; sample < 8; ++sample) {
        const expr::Point point{
            random_place(random, region.batches), random_place(random, region.heads),
            random_place(random, region.queries), random_place(random, region.keys),
            random.pick({random.normal(), 0.0, -inf, nan})};
        const bool faulty = expr::evaluate(graph, point, outcomes).fault != Outcome::sound;
        ASSERT_TRUE(recipe.may_fault || !faulty) << drawn.function.text();
        faults += static_cast<int>(faulty);
        ASSERT_TRUE(holds(form, point)) << "trial " << trial << ": " << drawn.function.text();
      }
    }
  }
  EXPECT_GT(faults, 1000);
}

/// Values at which some operation changes its behaviour, in order.
std::vector<Value> corners_of(Type type) {
  std::vector<Value> values;
  if (type == Type::boolean) return {{.integer = 0}, {.integer = 1}};
  if (type == Type::integer) {
    for (const Index n : std::initializer_list<Index>{INT64_MIN,
                                                      INT64_MIN + 1,
                                                      -(Index{1} << 32),
                                                      -129,
                                                      -64,
                                                      -7,
                                                      -3,
                                                      -2,
                                                      -1,
                                                      0,
                                                      1,
                                                      2,
                                                      3,
                                                      5,
                                                      6,
                                                      62,
                                                      63,
                                                      64,
                                                      128,
                                                      256,
                                                      Index{1} << 31,
                                                      Index{1} << 62,
                                                      INT64_MAX - 1,
                                                      INT64_MAX}) {
      values.push_back({.integer = n});
    }
    return values;
  }
  const double huge = type == Type::f32 ? 0x1p127 : 0x1p1023;
  for (const double x :
       {-inf,     -huge, -0x1p63, -7.5, -3.0, -2.0, -1.0, -0.5,  -1 / huge, -0.0, 0.0,
        1 / huge, 0.125, 0.5,     1.0,  2.0,  2.5,  3.0,  300.0, 0x1p63,    huge, inf}) {
    values.push_back({.real = x});
  }
  return values;
}

/// Gives the last node's operands, which are the first two nodes, bounds that end on corners.
void check_between_corners(const Graph& graph, Random& random, int trials) {
  const Type type = graph[0].type;
  const std::vector<Value> corners = corners_of(type);
  const expr::Node& node = graph.result();
  for (int trial = 0; trial < trials; ++trial) {
    std::array<Bounds, 2> operands;
    std::array<std::vector<Value>, 2> inside;
    for (int side = 0; side < 2; ++side) {
      const Index first = random.between(0, std::ssize(corners) - 1);
      const Index last = std::min(first + random.pick({0, 0, 1, 2, 4, 9}), std::ssize(corners) - 1);
      operands[side] = {corners[first], corners[last], expr::is_real(type) && random.chance(0.1)};
      inside[side].assign(corners.begin() + first, corners.begin() + last + 1);
      if (operands[side].may_be_nan) inside[side].push_back({.real = nan});
    }
    const Bounds bounds = expr::bounds_of(graph, 2, {}, nullptr, operands);
    for (const Value a : inside[0]) {
      for (const Value b : inside[1]) {
        const Outcome outcome{expr::apply(node, type, std::array{a, b}),
                              expr::divides_integers(node) && b.integer == 0 ? 2 : Outcome::sound};
        if (holds(bounds, node.type, outcome)) continue;
        FAIL() << text(expr::signature_of(node.op).name, " (to ", node.dtype, ") of ",
                       expr::dtype_of(type), ": ", a.integer, " or ", a.real, ", and ", b.integer,
                       " or ", b.real);
      }
    }
  }
}

TEST(Bounds, HoldEachOperationBetweenCornerValues) {
  Random random(2);
  int operations = 0;
  for (const Type type : {Type::boolean, Type::integer, Type::f32, Type::f64}) {
    Graph operands;
    operands.constant(type, {});
    operands.constant(type, {});
    for (int n = static_cast<int>(Op::equal); n <= static_cast<int>(Op::chain); ++n) {
      const auto op = static_cast<Op>(n);
      const bool is_unary = expr::signature_of(op).operands == 1;
      Graph graph = operands;
      try {
        is_unary ? graph.apply(op, {0}) : graph.apply(op, {0, 1});
      } catch (const ArgumentTypeError&) {
        continue;
      }
      check_between_corners(graph, random, is_unary ? 100 : 1000);
      ++operations;
    }
    for (int n = 0; n <= static_cast<int>(DType::f64); ++n) {
      if (static_cast<DType>(n) == DType::u64) continue;
      Graph graph = operands;
      graph.convert(0, static_cast<DType>(n));
      check_between_corners(graph, random, 100);
    }
  }
  EXPECT_EQ(operations, 8 + 20 + 31 + 31);
}

Bounds bounds_over(Range queries, Range keys, const Function& function) {
  TableExtremes extremes(function.graph());
  const expr::NormalForm form(function.graph(), {{0, 1}, {0, 1}, queries, keys}, &extremes,
                              expr::Faults::tracked);
  EXPECT_FALSE(form.fault) << function.text();
  return form.bounds[form.answer];
}

TEST(Bounds, AreTightForWhatMasksDo) {
  std::vector<int> entries(1000);
  std::iota(entries.begin(), entries.end(), 0);
  const Table t(entries);
  using Ends = std::pair<Index, Index>;
  const auto ends_of = [](const auto& body) {
    const Bounds bounds =
        bounds_over({128, 192}, {64, 128}, [&](X, X, X p, X j) { return body(p, j); });
    return Ends{bounds.low.integer, bounds.high.integer};
  };
#define EXPECT_ENDS(expression, low, high)                                                   \
  EXPECT_EQ(ends_of([&]([[maybe_unused]] X p, [[maybe_unused]] X j) { return expression; }), \
            Ends(low, high))
  EXPECT_ENDS(j < p && !(p - j > 127), 1, 1);
  EXPECT_ENDS(p - j <= 126, 0, 1);
  EXPECT_ENDS(p == j || j >= p, 0, 0);
  EXPECT_ENDS(abs(j - 100), 0, 36);
  EXPECT_ENDS(floor_div(j - p, 32), -4, -1);
  EXPECT_ENDS(floor_div(p, j), 1, 2);
  EXPECT_ENDS(p % 100, 28, 91);
  EXPECT_ENDS(-p % 100, 9, 72);
  EXPECT_ENDS(j % 100, 0, 99);
  EXPECT_ENDS(j % p, 64, 127);
  EXPECT_ENDS(clamp(p, 150, 500), 150, 191);
  EXPECT_ENDS(where(j < p, j, p), 64, 127);
  EXPECT_ENDS((p >> 4) << 1, 16, 22);
  EXPECT_ENDS(p & 0x5555, 0, 21);
  EXPECT_ENDS(p | j, 192, 255);
  EXPECT_ENDS((p ^ j) >> 6, 3, 3);
  EXPECT_ENDS(pow(j - 100, 2), 0, 1296);
  EXPECT_ENDS(cast(p, DType::i8), -128, -65);
  EXPECT_ENDS(cast(sqrt(p), DType::i32), 11, 13);
  EXPECT_ENDS(p / j < 3 && exp(-j / 64) < 0.4, 1, 1);
  EXPECT_ENDS(t[t[j] + 1], 65, 128);
  EXPECT_ENDS(t[j - p], 873, 999);
  EXPECT_ENDS(t[j - 100], 0, 999);
  EXPECT_ENDS(j > p && t[p * 100] > 0, 0, 0);
  EXPECT_ENDS(t[p * 100] > 0 || j < p, 1, 1);
  EXPECT_ENDS(where(j > p, p % 0, 7), 7, 7);
  EXPECT_ENDS(p * (Index{1} << 56) > 0, 0, 1);
#undef EXPECT_ENDS
}

/// The extremes of a box, found an entry at a time.
Bounds extremes_of(const TensorView& table, std::span<const Range> box, Index offset = 0) {
  if (box.empty()) {
    const Value entry = expr::entry_of(table, offset);
    return {entry, entry};
  }
  const Index stride = table.strides[table.rank() - static_cast<int>(box.size())];
  Bounds all{{INT64_MAX, inf}, {INT64_MIN, -inf}};
  for (Index n = box[0].begin; n < box[0].end; ++n) {
    const Bounds part = extremes_of(table, box.subspan(1), offset + n * stride);
    all.low = {std::min(all.low.integer, part.low.integer), std::min(all.low.real, part.low.real)};
    all.high = {std::max(all.high.integer, part.high.integer),
                std::max(all.high.real, part.high.real)};
  }
  return all;
}

TEST(TableExtremes, AreExactOnLinesAndAlignedSquaresAndHoldAnyBox) {
  Random random(3);
  for (int trial = 0; trial < 48; ++trial) {
    const Dims shape = std::array{
        Dims{random.between(1, 3000)}, Dims{1024}, Dims{3, 700}, Dims{300, 2}, Dims{90, 130},
        Dims{2, 5, 4, 3, 70}}[trial % 6];
    const DType dtype =
        random.pick({DType::boolean, DType::i8, DType::u32, DType::i64, DType::bf16, DType::f64});
    std::vector<std::int64_t> memory;
    const TensorView table = random_table(random, dtype, shape, true, memory);
    TableExtremes extremes({&table, 1});
    // The first queries read the table, and the later ones its summary.
    for (int query = 0; query < 60; ++query) {
      const Index side = Index{1} << random.between(2, 6);
      const bool is_square = shape.size() == 2 && query % 3 == 0;
      std::vector<Range> box;
      for (const Index size : shape) {
        const Index begin = random.between(0, size - 1) / random.pick({1, 4});
        const Index length =
            query < 6 ? size : random.pick({Index{1}, size, random.between(1, size)});
        const Range range = is_square ? Range{begin / side * side, (begin / side + 1) * side}
                                      : Range{begin, begin + length};
        box.push_back(range.within({0, size}));
      }
      const Bounds found = extremes.within(0, box);
      const Bounds expected = extremes_of(table, box);
      const Type type = expr::type_of(dtype);
      ASSERT_TRUE(holds(found, type, {expected.low}) && holds(found, type, {expected.high}))
          << trial;
      if (is_square ||
          std::count_if(box.begin(), box.end(), [](Range r) { return r.size() > 1; }) < 2) {
        ASSERT_TRUE(holds(expected, type, {found.low}) && holds(expected, type, {found.high}))
            << trial;
      }
    }
  }
}

TEST(TableExtremes, NoticeNaN) {
  std::vector<float> entries(256, -2);
  entries[200] = -std::numeric_limits<float>::quiet_NaN();
  const TensorView table(entries.data(), {256});
  TableExtremes extremes({&table, 1});
  for (int query = 0; query < 4; ++query) {
    const Bounds with = extremes.within(0, std::array{Range{0, 256}});
    const Bounds without = extremes.within(0, std::array{Range{0, 200}});
    EXPECT_TRUE(with.may_be_nan && with.low.real == -2);
    EXPECT_TRUE(!without.may_be_nan && without.high.real == -2);
  }
}

TEST(TableExtremes, DoNotExpandABroadcastTable) {
  const std::array<int, 2> entries{4, 9};
  constexpr Index size = Index{1} << 50;
  const TensorView table(entries.data(), {size, 2}, {0, 1});
  EXPECT_EQ(
      TableExtremes({&table, 1}).within(0, std::array{Range{0, size}, Range{0, 2}}).high.integer,
      9);
}

}  // namespace
}  // namespace rapt::test
