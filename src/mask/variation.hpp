// How each node of a mask function varies across a block. Most have far fewer values than the
// block has pairs.
#pragma once

#include <span>
#include <vector>

#include "expr/bounds.hpp"

namespace rapt::mask {

enum class Variation : std::uint8_t {
  none,
  by_row,
  by_key,
  by_diagonal,  ///< It depends on p - j, and on p and j in no other way.
  by_pair,
};

/// For each node, within a region over which the nodes have these bounds. The operands of a node
/// that does not vary by pair do not either.
std::vector<Variation> find_variations(const expr::Graph& graph,
                                       std::span<const expr::Bounds> bounds);

/// Whether a node of this type has one value throughout its bounds' region, and cannot fault.
inline bool is_settled(expr::Type type, const expr::Bounds& bounds) noexcept {
  // Bounds cannot tell a float's two zeros apart.
  const bool is_exact = type == expr::Type::boolean || type == expr::Type::integer;
  return is_exact && !bounds.may_fault && bounds.low.integer == bounds.high.integer;
}

/// Whether an integer's magnitude is below 2^bits.
inline bool fits(const expr::Bounds& bounds, int bits) noexcept {
  return bounds.low.integer > -(Index{1} << bits) && bounds.high.integer < (Index{1} << bits);
}

}  // namespace rapt::mask
