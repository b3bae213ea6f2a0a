#include "expr/bounds.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "expr/evaluate.hpp"
#include "expr/interval.hpp"

namespace rapt::expr {
namespace {

Interval integers_of(const Bounds& x) { return {x.low.integer, x.high.integer}; }
Reals reals_of(const Bounds& x) { return {x.low.real, x.high.real, x.may_be_nan}; }

Bounds holding(Interval x) { return {{.integer = x.low}, {.integer = x.high}}; }
Bounds holding(const Reals& x) { return {{.real = x.low}, {.real = x.high}, x.has_nan}; }
Bounds holding(Range range) { return holding(Interval{range.begin, range.end - 1}); }

Bounds exactly(Value value) {
  return std::isnan(value.real) ? Bounds{.may_be_nan = true} : Bounds{value, value};
}

Bounds either(Type type, const Bounds& a, const Bounds& b) {
  return is_real(type) ? holding(hull(reals_of(a), reals_of(b)))
                       : holding(hull(integers_of(a), integers_of(b)));
}

template <class Numbers>
Interval compare(Op op, const Numbers& a, const Numbers& b, bool has_nan = false) {
  if (op == Op::less) return bound::less(a, b, has_nan);
  if (op == Op::less_equal) return bound::less_equal(a, b, has_nan);
  return op == Op::equal ? bound::equal(a, b, has_nan) : bound::not_equal(a, b, has_nan);
}

Bounds of_comparison(Op op, Type type, const Bounds& a, const Bounds& b) {
  return holding(is_real(type) ? compare(op, reals_of(a), reals_of(b), a.may_be_nan || b.may_be_nan)
                               : compare(op, integers_of(a), integers_of(b)));
}

Interval of_logic(Op op, Interval a, Interval b) {
  switch (op) {
    case Op::bit_not: return bound::opposite(a);
    case Op::bit_and: return bound::minimum(a, b);
    case Op::bit_or: return bound::maximum(a, b);
    default: return bound::not_equal(a, b);
  }
}

Bounds of_arithmetic(const Node& node, const Bounds& a, const Bounds& b) {
  const auto at_the_one_point = [&] {
    return exactly(apply(node, node.type, std::array{a.low, b.low}));
  };
  if (node.type == Type::integer) {
    const Interval x = integers_of(a);
    const Interval y = integers_of(b);
    if (x.is_single() && y.is_single()) return at_the_one_point();
    return holding(on_intervals(node.op, x, y));
  }
  const Reals x = reals_of(a);
  const Reals y = reals_of(b);
  // The sign of a zero, which bounds do not keep, picks the sign of an infinite result.
  const bool divides = node.op == Op::divide || node.op == Op::floor_divide;
  const bool needs_sign =
      (divides && y.low == 0) || (node.op == Op::power && x.low == 0 && y.low < 0);
  if (x.low == x.high && y.low == y.high && !x.has_nan && !y.has_nan && !needs_sign) {
    return at_the_one_point();
  }
  return holding(on_intervals(node, x, y));
}

Interval to_integers(const Reals& x, DType dtype) {
  if (dtype == DType::boolean) return bound::not_equal(x, Reals{0, 0}, x.has_nan);
  const bool fits = x.low == x.high || (x.low >= -0x1p63 && x.high < 0x1p63);
  if (x.has_nan || !fits) return bound::values_of(dtype);
  return bound::narrowed({arithmetic::truncate(x.low), arithmetic::truncate(x.high)}, dtype);
}

Bounds of_conversion(const Node& node, Type from, const Bounds& x) {
  if (is_real(node.type)) {
    return {apply(node, from, {&x.low, 1}), apply(node, from, {&x.high, 1}), x.may_be_nan};
  }
  return holding(is_real(from) ? to_integers(reals_of(x), node.dtype)
                               : bound::narrowed(integers_of(x), node.dtype));
}

Bounds of_choice(Type type, const Bounds& condition, const Bounds& if_true,
                 const Bounds& if_false) {
  if (condition.low.integer == 1) return if_true;
  return condition.high.integer == 0 ? if_false : either(type, if_true, if_false);
}

/// The entries at a box of valid indices. Negative indices lie at the other end of their axis, so
/// a range with both signs is two. After a few such `splits`, whole axes are cheaper.
Bounds of_entries(const Node& read, const Dims& shape, std::span<Range> box,
                  TableExtremes& extremes, int splits = 0) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    Range& range = box[axis];
    const Index size = shape[axis];
    if (range.begin >= 0) continue;
    if (range.end <= 0) {
      range = {range.begin + size, range.end + size};
    } else if (range.size() >= size || splits == 3) {
      range = {0, size};
    } else {
      std::array<Range, Dims::capacity> other{};
      std::copy(box.begin(), box.end(), other.begin());
      other[axis].end = range.begin = 0;
      return either(read.type, of_entries(read, shape, box, extremes, splits + 1),
                    of_entries(read, shape, {other.data(), box.size()}, extremes, splits + 1));
    }
  }
  return extremes.within(read.table, box);
}

Bounds of_read(const Node& node, const TensorView& table, TableExtremes* extremes,
               std::span<const Bounds> earlier) {
  std::array<Range, Dims::capacity> box;  // Filled only as far as the rank, for speed.
  for (int axis = 0; axis < table.rank(); ++axis) {
    const Interval wanted = integers_of(earlier[node.operands[axis]]);
    const Index size = table.shape[axis];
    box[axis] = {std::max(wanted.low, -size), std::min(wanted.high, size - 1) + 1};
    if (box[axis].empty()) return {};  // No value is sound.
  }
  if (extremes == nullptr) {
    return is_real(node.type) ? holding(any_real) : holding(bound::values_of(table.dtype));
  }
  return of_entries(node, table.shape, {box.data(), node.operands.size()}, *extremes);
}

[[gnu::always_inline]] inline Bounds of_node(const Graph& graph, const Node& node,
                                             const Region& region, TableExtremes* extremes,
                                             std::span<const Bounds> earlier) {
  switch (node.op) {
    case Op::batch: return holding(region.batches);
    case Op::head: return holding(region.heads);
    case Op::query: return holding(region.queries);
    case Op::key: return holding(region.keys);
    case Op::score: return holding(any_real);
    case Op::constant: return exactly(node.value);
    case Op::read: return of_read(node, graph.tables()[node.table], extremes, earlier);
    default: break;
  }
  const Bounds& first = earlier[node.operands.front()];
  const Bounds& last = earlier[node.operands.back()];
  const Type operand_type = graph[node.operands.back()].type;
  if (is_comparison(node.op)) return of_comparison(node.op, operand_type, first, last);
  switch (node.op) {
    case Op::convert: return of_conversion(node, operand_type, first);
    case Op::detach: return first;
    case Op::where: return of_choice(node.type, first, earlier[node.operands[1]], last);
    default: break;
  }
  return node.type == Type::boolean
             ? holding(of_logic(node.op, integers_of(first), integers_of(last)))
             : of_arithmetic(node, first, last);
}

}  // namespace

Bounds bounds_of(const Graph& graph, Id id, const Region& region, TableExtremes* extremes,
                 std::span<const Bounds> earlier) {
  return of_node(graph, graph[id], region, extremes, earlier);
}

Bounds find_bounds(const Graph& graph, const Region& region, TableExtremes* extremes,
                   std::span<Bounds> bounds) {
  std::size_t next = 0;
  for (const Node& node : graph.nodes())
    bounds[next++] = of_node(graph, node, region, extremes, bounds);
  return bounds[graph.size() - 1];
}

}  // namespace rapt::expr
