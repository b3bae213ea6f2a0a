// Interval arithmetic, by which a kernel judges a whole tile of a mask function at once. A function
// cannot be surveyed beforehand, as on the CPU, since its tables and its lengths lie on the GPU.
//
// Only integers and bools have intervals. A wide one is always safe: the tile counts as partial.
#pragma once

#include "cuda/device/score/function.hpp"

namespace rapt::gpu {

/// `partial` promises nothing. Masks together give the lesser of their sights.
enum class Visibility : std::int32_t { hidden, partial, full };

constexpr Visibility visibility_of(bool sees_some, bool sees_all) {
  return !sees_some ? Visibility::hidden : sees_all ? Visibility::full : Visibility::partial;
}

/// From `low` to `high`, both included.
struct Interval {
  Index low = lowest_integer;
  Index high = highest_integer;

  constexpr bool is_single() const { return low == high; }
  constexpr bool has(Index x) const { return low <= x && x <= high; }
  constexpr bool fits(int bits) const {
    return low > -(Index{1} << bits) && high < Index{1} << bits;
  }
};

struct Box {
  Interval b;
  Interval h;
  Interval p;
  Interval j;
};

namespace bound {

constexpr Interval single(Index x) { return {x, x}; }
constexpr Interval truth(bool may_hold, bool must_hold) {
  return {must_hold ? 1 : 0, may_hold ? 1 : 0};
}
constexpr Interval hull(Interval a, Interval b) {
  return {lesser(a.low, b.low), greater(a.high, b.high)};
}

/// What remains of `a` in a type that holds `all`.
constexpr Interval within(Interval a, Interval all) {
  return all.has(a.low) && all.has(a.high) ? a : all;
}

constexpr Interval where(Interval condition, Interval a, Interval b) {
  return condition.is_single() ? (condition.low != 0 ? a : b) : hull(a, b);
}

constexpr Interval less(Interval a, Interval b) { return truth(a.low < b.high, a.high < b.low); }
constexpr Interval less_equal(Interval a, Interval b) {
  return truth(a.low <= b.high, a.high <= b.low);
}
constexpr Interval equal(Interval a, Interval b) {
  return truth(a.low <= b.high && b.low <= a.high, a.high <= b.low && b.high <= a.low);
}
constexpr Interval opposite(Interval a) { return {1 - a.high, 1 - a.low}; }
constexpr Interval not_equal(Interval a, Interval b) { return opposite(equal(a, b)); }

constexpr Interval minimum(Interval a, Interval b) {
  return {lesser(a.low, b.low), lesser(a.high, b.high)};
}
constexpr Interval maximum(Interval a, Interval b) {
  return {greater(a.low, b.low), greater(a.high, b.high)};
}

constexpr Interval add(Interval a, Interval b) {
  return a.fits(62) && b.fits(62) ? Interval{a.low + b.low, a.high + b.high} : Interval{};
}
constexpr Interval negate(Interval a) {
  return a.fits(62) ? Interval{-a.high, -a.low} : Interval{};
}
constexpr Interval subtract(Interval a, Interval b) { return add(a, negate(b)); }
constexpr Interval abs(Interval a) {
  if (!a.fits(62)) return {};
  return {greater<Index>(greater(a.low, -a.high), 0), greater(-a.low, a.high)};
}

constexpr Interval multiply(Interval a, Interval b) {
  if (!a.fits(31) || !b.fits(31)) return {};
  return hull(hull(single(a.low * b.low), single(a.low * b.high)),
              hull(single(a.high * b.low), single(a.high * b.high)));
}

constexpr Interval floor_divide(Interval a, Interval b) {
  if (!b.is_single() || b.low <= 0) return {};
  return {op::floor_divide(a.low, b.low), op::floor_divide(a.high, b.low)};
}

constexpr Interval remainder(Interval a, Interval b) {
  if (b.low <= 0) return {};
  if (!floor_divide(a, b).is_single()) return {0, b.high - 1};
  return {op::remainder(a.low, b.low), op::remainder(a.high, b.low)};
}

constexpr Interval shift_right(Interval a, Interval count) {
  if (!count.is_single()) return {};
  return {op::shift_right(a.low, count.low), op::shift_right(a.high, count.low)};
}

constexpr Interval bit_and(Interval a, Interval b) {
  if (a.is_single() && b.is_single()) return single(a.low & b.low);
  return a.low >= 0 && b.low >= 0 ? Interval{0, lesser(a.high, b.high)} : Interval{};
}

/// Whether some of these indices are out of range.
template <class... Intervals>
RAPT_INLINE bool may_miss([[maybe_unused]] const Index* table, Intervals... indices) {
  return ((table += 2, indices.low < -table[0] || indices.high >= table[0]) || ...);
}

/// A tile's keys or a block's queries are fewer, so a table over either is read exactly.
inline constexpr int most_entries = 256;

template <Element type>
RAPT_INLINE Interval extremes(const char* entry, const Index* /*axes*/, Index /*budget*/) {
  const Index value = read_integer(entry, type);
  return single(type == Element::boolean ? Index{value != 0} : value);
}

template <Element type, class... Intervals>
RAPT_INLINE Interval extremes(const char* first, const Index* axes, Index budget, Interval along,
                              Intervals... rest) {
  const Index count = along.high - along.low + 1;
  if (count > budget) return {};
  Interval found{highest_integer, lowest_integer};
  for (Index index = along.low; index <= along.high; ++index) {
    const char* const entry = first + (index < 0 ? index + axes[0] : index) * axes[1];
    const Index each = static_cast<int>(budget) / static_cast<int>(count);
    found = hull(found, extremes<type>(entry, axes + 2, each, rest...));
  }
  return found;
}

template <Element type, class... Intervals>
RAPT_INLINE Interval read(const Index* table, Intervals... indices) {
  if (may_miss(table, indices...)) return {};
  return extremes<type>(pointer_in<const char>(table[0]), table + 2, most_entries, indices...);
}

}  // namespace bound
}  // namespace rapt::gpu
