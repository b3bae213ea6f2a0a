// How a block's threads share a matrix, in the layout that NVIDIA's tensor cores give their sums:
// the four lanes of a quad share each row. A family includes its layout, and the shared code knows
// only the names below.
//
// A block owns some rows for its whole life, and visits tiles of columns one after another. It owns
// queries and visits keys, except for dK and dV, where it is the other way round. Each warp has
// `variant::strips` strips of 16 rows. If the block has too few rows for that, all its warps have
// the same rows, and each takes some of a tile's columns.
#pragma once

#include "cuda/device/utility/basics.hpp"
#include "portable/splits.hpp"

namespace rapt::gpu {

inline constexpr int threads = variant::warps * warp_size;
inline constexpr int column_warps = variant::splits_columns ? variant::warps : 1;
inline constexpr int block_rows = variant::warps / column_warps * variant::strips * 16;
inline constexpr int tile_columns = variant::tile;
inline constexpr int warp_columns = tile_columns / column_warps;
static_assert(widest_tile % tile_columns == 0 && warp_columns % 8 == 0);

/// How many rows each thread has a part of.
inline constexpr int held_rows = 2 * variant::strips;

RAPT_INLINE int first_row_of_warp() { return column_warps > 1 ? 0 : warp() * variant::strips * 16; }
RAPT_INLINE int first_column_of_warp() { return column_warps > 1 ? warp() * warp_columns : 0; }

/// How far a thread's nth row, or column, lies from its first.
constexpr int row_step(int r) { return 8 * r; }
constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }

/// Where a thread's nth row lies in the block, its nth channel in a row of sums, and its nth column
/// in a tile.
RAPT_INLINE int row_offset(int r) { return first_row_of_warp() + row_step(r) + lane() / 4; }
RAPT_INLINE int channel_offset(int c, int in_quad = lane() % 4) {
  return column_step(c) + 2 * in_quad;
}
RAPT_INLINE int column_offset(int c, int in_quad = lane() % 4) {
  return first_column_of_warp() + channel_offset(c, in_quad);
}

/// How many of a thread's columns lie before this one of the tile.
RAPT_INLINE int held_before(int column) {
  const int ahead = clamped(column - column_offset(0), 0, warp_columns);
  return ahead / 8 * 2 + lesser(ahead % 8, 2);
}

template <int columns>
struct Fragment {
  static constexpr int held_columns = columns / 4;

  Real blocks[variant::strips][greater(columns / 8, 1)][4];  // C++ has no empty array.

  RAPT_INLINE Real& at(int r, int c) { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  RAPT_INLINE Real at(int r, int c) const { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  /// Calls visit(r, c) for each element of this thread's part.
  template <class Visit>
  RAPT_INLINE static void for_each(const Visit& visit) {
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      RAPT_UNROLLED
      for (int c = 0; c < held_columns; ++c) visit(r, c);
    }
  }
};

/// A warp's rows against its columns of one tile.
using Scores = Fragment<warp_columns>;

/// Whether this thread speaks for those of its warp that share its rows.
RAPT_INLINE bool leads_its_rows() { return lane() % 4 == 0; }

/// What another of those threads holds.
template <class T>
RAPT_INLINE T from_quad(T value, int in_quad) {
  return from_lane(value, lane() / 4 * 4 + in_quad);
}

RAPT_INLINE Real max_over_row(Real x) {
  x = fmax(x, from_lane_xor(x, 1));
  return fmax(x, from_lane_xor(x, 2));
}

RAPT_INLINE Real sum_over_row(Real x) {
  x += from_lane_xor(x, 1);
  return x + from_lane_xor(x, 2);
}

}  // namespace rapt::gpu
