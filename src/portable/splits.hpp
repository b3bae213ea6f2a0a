// How a sequence's keys are cut into splits, each of which is summed from zero and then merged in
// order. The cut follows from the sequence's own sizes, as its bits must.
#pragma once

#include "portable/launch.hpp"

namespace rapt::gpu {

/// A multiple of every tile.
inline constexpr int widest_tile = 64;

/// No sum takes more terms in one accumulator. Tensor cores round toward zero, so a longer sum
/// would drift low: by 4e-5 of its size at this length, and by 2.5e-3 at half a million.
inline constexpr int longest_sum = 8192;

/// A sequence with few rows runs on a decoding kernel, which spreads its splits over blocks.
struct Splits {
  /// Up to this many rows, the warps of a block share the rows and split each tile's keys.
  static constexpr int narrow_rows = 16;
  static constexpr int wide_rows = 64;
  static constexpr int most_queries = 16;

  /// One sequence is cut into about this many work items, two for each multiprocessor.
  static constexpr int enough_items = 256;

  int keys;  ///< In each split. It is a multiple of `widest_tile`.
  int count;

  static constexpr bool is_decoding(Index queries, Index rows) {
    return rows > 0 && (rows <= wide_rows || queries <= most_queries);
  }

  /// A split's state of one row is its sums of values, then its maximum, then its sum of weights.
  static constexpr int state_size(int channels) { return channels + 2; }

  /// Splits are no shorter, so that their states cost little traffic beside their keys. A lone KV
  /// head has no other way to fill the GPU, and is cut finer.
  static constexpr int least_keys(int rows, int kv_heads) {
    const int lone = rows <= 32 ? 128 : rows >= longest_sum / 16 ? longest_sum / 4 : 4 * rows;
    return kv_heads == 1 ? lone : 2 * lone;
  }

  /// A chunk of a prefill with no more rows than this, over all its KV heads, leaves half of the
  /// multiprocessors idle unless its keys are split too.
  static constexpr int chunk_rows = enough_items / 2 * wide_rows;

  static constexpr bool is_long_chunk(Index rows, Index kv_heads, Index keys) {
    return rows > 0 && rows <= chunk_rows / kv_heads &&
           keys / 2 >= least_keys(static_cast<int>(rows), static_cast<int>(kv_heads));
  }

  /// No such sequence with `keys` keys or fewer has more splits.
  static constexpr int limit(int rows, int kv_heads, int keys) {
    const int by_items = enough_items / kv_heads / ((rows + wide_rows - 1) / wide_rows);
    const int by_keys = keys / least_keys(rows, kv_heads);
    const int wanted = by_items < by_keys ? by_items : by_keys;
    const int needed = keys <= longest_sum ? 1 : (keys + longest_sum - 1) / longest_sum;
    return wanted > needed ? wanted : needed;
  }

  static constexpr Splits of(int rows, int kv_heads, int keys) {
    if (keys == 0) return {widest_tile, 1};
    const int most = limit(rows, kv_heads, keys);
    const int size = ((keys + most - 1) / most + widest_tile - 1) / widest_tile * widest_tile;
    return {size, (keys + size - 1) / size};
  }
};

}  // namespace rapt::gpu
