// How a block's threads share a matrix.
//
// A block owns some rows for its whole life, and meets tiles of columns one after another. It owns
// queries and meets keys, except for dK and dV, where it is the other way round. Each warp has
// `variant::strips` strips of 16 rows, in the layout that tensor cores give their sums. Kernels
// without tensor cores use that layout too, so all else is written once.
#pragma once

#include "cuda/device/utility/basics.hpp"
#include "portable/calls.hpp"

namespace rapt::gpu {

inline constexpr int threads = variant::warps * warp_size;
inline constexpr int block_rows = variant::warps * variant::strips * 16;
inline constexpr int tile_columns = variant::tile;
static_assert(widest_tile % tile_columns == 0);

/// A call for weights has none, and its kernels neither copy nor multiply any.
inline constexpr bool has_values = variant::value_chunk > 0;

/// How many rows each thread has a part of. It shares them with the three other lanes of its quad.
inline constexpr int held_rows = 2 * variant::strips;

/// Where a thread's nth row, or column, lies in the matrix.
RAPT_INLINE int row_offset(int r) { return warp() * variant::strips * 16 + 8 * r + lane() / 4; }
RAPT_INLINE int column_offset(int c, int in_quad = lane() % 4) {
  return c / 2 * 8 + 2 * in_quad + c % 2;
}

template <int columns>
struct Fragment {
  static constexpr int held_columns = columns / 4;

  Real blocks[variant::strips][greater(columns / 8, 1)][4];  // C++ has no empty array.

  RAPT_INLINE Real& at(int r, int c) { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  RAPT_INLINE Real at(int r, int c) const { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  RAPT_INLINE void scale_row(int r, Real factor) {
    RAPT_UNROLLED
    for (int c = 0; c < held_columns; ++c) at(r, c) *= factor;
  }

  /// Of this thread's part.
  RAPT_INLINE Real sum_of_row(int r) const {
    Real sum = 0;
    RAPT_UNROLLED
    for (int c = 0; c < held_columns; ++c) sum += at(r, c);
    return sum;
  }
};

/// The block's rows against one tile.
using Scores = Fragment<tile_columns>;

/// A bit for each of a thread's columns of a tile.
using ColumnSet = std::uint32_t;
inline constexpr ColumnSet all_columns = ~ColumnSet{0};

/// Those in which any row of the warp has a bit.
RAPT_INLINE ColumnSet union_over_rows(ColumnSet own) {
  RAPT_UNROLLED
  for (int bit = 4; bit < warp_size; bit *= 2) own |= from_lane_xor(own, bit);
  return own;
}

RAPT_INLINE Real max_of_quad(Real x) {
  x = fmax(x, from_lane_xor(x, 1));
  return fmax(x, from_lane_xor(x, 2));
}

RAPT_INLINE Real sum_of_quad(Real x) {
  x += from_lane_xor(x, 1);
  return x + from_lane_xor(x, 2);
}

}  // namespace rapt::gpu
