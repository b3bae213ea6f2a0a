// Builds the block mask that one call needs from a mask function.
#pragma once

#include <memory>
#include <span>

#include "expr/graph.hpp"

namespace rapt::mask {

class Grid;

/// The pairs of one sequence: its queries' positions, which may be negative, and keys from 0.
struct Extent {
  Range positions;
  Index keys;
};

/// The bound on the patterns of one mask's partial blocks.
inline constexpr std::size_t default_cache_bytes = std::size_t{32} << 20;

/// A range of j - p that holds every pair.
inline constexpr Range all_diagonals{-4 * max_position, 4 * max_position};

/// Covers `batch` sequences, with one extent for all or one each, and `heads` heads. The grid does
/// not refer to the function or its tables. It answers only for the pairs whose j - p lies in
/// `diagonals`, and throws for a fault that reaches the answer for one of those, and for no other.
std::shared_ptr<const Grid> build(const expr::Graph& function, Index batch, Index heads,
                                  std::span<const Extent> extents,
                                  std::size_t cache_bytes = default_cache_bytes,
                                  Range diagonals = all_diagonals);

/// Throws ArgumentTypeError unless the function gives a bool, and uses no score.
void check_is_mask(const expr::Graph& function);

/// Throws ArgumentError, giving both sets of sizes, unless the grid covers as much. It covers any
/// batch if its function does not use b, and any heads if it does not use h.
void check_covers(const Grid& grid, Index batch, Index heads, std::span<const Extent> extents);

}  // namespace rapt::mask
