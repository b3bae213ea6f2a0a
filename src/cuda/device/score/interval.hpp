// What a kernel needs beside portable/interval.hpp to judge a whole tile of a mask function at
// once. A function cannot be surveyed beforehand, as on the CPU, since its tables and lengths lie
// on the GPU.
//
// Only integers and bools have intervals. A wide one is always safe: the tile counts as partial.
#pragma once

#include "cuda/device/score/function.hpp"
#include "portable/interval.hpp"

namespace rapt::gpu {

/// `partial` promises nothing. Masks together give the lesser of their sights.
enum class Visibility : std::int32_t { hidden, partial, full };

constexpr Visibility visibility_of(bool sees_some, bool sees_all) {
  return !sees_some ? Visibility::hidden : sees_all ? Visibility::full : Visibility::partial;
}

struct Box {
  Interval b;
  Interval h;
  Interval p;
  Interval j;
};

constexpr Interval either(Interval condition, Interval a, Interval b) {
  return condition.is_single() ? (condition.low != 0 ? a : b) : hull(a, b);
}

/// Whether some of these indices are out of range.
template <class... Intervals>
RAPT_INLINE bool may_miss_table([[maybe_unused]] const Index* table, Intervals... indices) {
  return ((table += 2, bound::may_miss(indices, table[0])) || ...);
}

/// A tile's keys or a block's queries are fewer, so a table over either is read exactly.
inline constexpr int most_entries = 256;

template <Element type>
RAPT_INLINE Interval extremes(const char* entry, const Index* /*axes*/, Index /*budget*/) {
  const Index value = read_integer(entry, type);
  return bound::single(type == Element::boolean ? Index{value != 0} : value);
}

template <Element type, class... Intervals>
RAPT_INLINE Interval extremes(const char* first, const Index* axes, Index budget, Interval along,
                              Intervals... rest) {
  const Index count = along.high - along.low + 1;
  if (count > budget) return bound::values_of(type);
  Interval found{highest_integer, lowest_integer};
  for (Index index = along.low; index <= along.high; ++index) {
    const char* const entry = first + (index < 0 ? index + axes[0] : index) * axes[1];
    const Index each = static_cast<int>(budget) / static_cast<int>(count);
    found = hull(found, extremes<type>(entry, axes + 2, each, rest...));
  }
  return found;
}

template <Element type, class... Intervals>
RAPT_INLINE Interval entries_of(const Index* table, Intervals... indices) {
  if (may_miss_table(table, indices...)) return bound::values_of(type);
  return extremes<type>(pointer_in<const char>(table[0]), table + 2, most_entries, indices...);
}

}  // namespace rapt::gpu
