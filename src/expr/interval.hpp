// Interval arithmetic, which bounds.cpp applies to a graph. Nothing here knows of faults.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "expr/graph.hpp"

namespace rapt::expr {

/// The integers from `low` to `high`, both included.
struct Integers {
  std::int64_t low;
  std::int64_t high;

  bool has(std::int64_t value) const { return low <= value && value <= high; }
};

/// Likewise, and perhaps NaN. A zero stands for both signs.
struct Reals {
  double low;
  double high;
  bool has_nan = false;

  bool has(double value) const { return low <= value && value <= high; }
};

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr Reals any_real{-infinity, infinity, true};

inline Integers hull(Integers a, Integers b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

inline Reals hull(const Reals& a, const Reals& b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high), a.has_nan || b.has_nan};
}

/// All that an integer type or a bool holds.
Integers values_of(DType dtype) noexcept;

/// What remains of `x` in an integer type or a bool.
Integers narrowed(Integers x, DType dtype) noexcept;

/// An operation from integers to an integer. One that takes a single operand ignores `b`.
Integers on_intervals(Op op, Integers a, Integers b) noexcept;

/// The same for floats.
Reals on_intervals(const Node& node, const Reals& a, const Reals& b) noexcept;

}  // namespace rapt::expr
