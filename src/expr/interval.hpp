// Interval arithmetic, which bounds.cpp applies to a graph.
#pragma once

#include <algorithm>
#include <limits>

#include "expr/graph.hpp"
#include "portable/interval.hpp"

namespace rapt::expr {

/// The floats from `low` to `high`, both included, and perhaps NaN. A zero stands for both signs.
struct Reals {
  double low;
  double high;
  bool has_nan = false;

  bool has(double value) const { return low <= value && value <= high; }
};

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr Reals any_real{-infinity, infinity, true};

inline Reals hull(const Reals& a, const Reals& b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high), a.has_nan || b.has_nan};
}

/// An operation from integers to an integer. One that takes a single operand ignores `b`.
Interval on_intervals(Op op, Interval a, Interval b) noexcept;

/// An operation from floats to a float.
Reals on_intervals(const Node& node, const Reals& a, const Reals& b) noexcept;

}  // namespace rapt::expr
