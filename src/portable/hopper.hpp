// What the kernels of cuda-sm90 are given beyond the parameter that all attention kernels have.
#pragma once

#include "portable/launch.hpp"

namespace rapt::gpu {

inline constexpr int warpgroup_size = 4 * warp_size;

/// A row of a slab, and so of a tensor map's box, is the 128 bytes over which the swizzle repeats.
inline constexpr int slab_channels = 64;

/// The rows of a box, of a tile and of one warpgroup's products.
inline constexpr int box_rows = 64;

/// A block's barriers and notes come before its matrices, and take this much shared memory.
inline constexpr int control_bytes = 1024;

/// A CUtensorMap. Its axes are the channel, the head, the token, and the batch entry or the page.
struct alignas(64) TensorMap {
  std::uint64_t opaque[16];
};

/// How persistent blocks share out the work items.
struct Claims {
  /// Zeroed, and counts the items that have been claimed. Null if each block takes only the item
  /// of its own number.
  std::uint64_t* counter;
  Index items;
  int section;    ///< How many lines of the grid have their items interleaved.
  int odd_lines;  ///< Those that are left over from whole sections.
};

/// The sums of dQ in float32, to which the blocks that own keys add in turn.
struct QuerySums {
  float* numbers;  ///< Indexed [head][token][channel], over the tokens of all sequences.

  /// For each head and tile of queries: the number, from 1, of the block of keys that has last
  /// added to it. Zeroed.
  std::uint32_t* turns;
  Index tokens;
  Index tiles;
};

/// This part follows the parameter's other arguments, at its own alignment.
struct Hopper {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap grad_out;
  bool maps_queries;  ///< Whether `q` and `grad_out` are set.
  Claims claims;
  QuerySums query_sums;
};

}  // namespace rapt::gpu
