// Range analysis: what each node may be, anywhere in a region.
#pragma once

#include <cstdint>
#include <span>

#include "expr/graph.hpp"
#include "expr/table_extremes.hpp"

namespace rapt::expr {

/// None of the ranges is empty. The score may be anything.
struct Region {
  Range batches;
  Range heads;
  Range queries;
  Range keys;
};

/// Every sound value of a node lies from `low` to `high`, both included, or is NaN. The bounds
/// are never NaN, `low` is never above `high`, and a zero stands for both signs.
struct Bounds {
  Value low{};
  Value high{};
  bool may_be_nan = false;
};

/// Whether a node of this type has one sound value throughout its bounds' region.
inline bool is_settled(Type type, const Bounds& bounds) noexcept {
  // Bounds cannot tell a float's two zeros apart.
  return !is_real(type) && bounds.low.integer == bounds.high.integer;
}

/// Whether an integer's magnitude is below 2^bits.
inline bool fits(const Bounds& bounds, int bits) noexcept {
  return bounds.low.integer > -(Index{1} << bits) && bounds.high.integer < (Index{1} << bits);
}

/// Fills in every node's bounds, and returns the last. Without `extremes`, no table is read, and
/// its entries may be anything that their type holds.
Bounds find_bounds(const Graph& graph, const Region& region, TableExtremes* extremes,
                   std::span<Bounds> bounds);

/// Finds one node's bounds, given the bounds of those before it.
Bounds bounds_of(const Graph& graph, Id id, const Region& region, TableExtremes* extremes,
                 std::span<const Bounds> earlier);

}  // namespace rapt::expr
