// The fifth product, dQ = dS·K, and the way of its terms to global memory.
//
// Each block of keys adds to a tile's sums only after the block before it has, so their bits never
// vary. Blocks are claimed in that order, so the one that is waited for has always started. The
// adders do the waiting, and the consumers go on until both of their buffers are full.
#pragma once

#include "cuda/device/sm90/query_steps.hpp"
#include "cuda/device/sm90/query_sums.hpp"

namespace rapt::gpu {

/// The nearest block of keys before `keys` that has a key to show, or -1. The band's edges only
/// move forward, so no earlier block visits a tile that this one has passed by.
RAPT_INLINE int block_before(const Sequence& s, Range keys) {
  int end = keys.begin;
  while (variant::has_key_mask && end > 0 && !any_lane(has_key(s, end - 1 - lane())))
    end -= warp_size;
  return (end + block_rows - 1) / block_rows - 1;
}

class OrderedSums {
  static constexpr int width = variant::key_width;
  static constexpr int slabs = width / slab_channels;
  static constexpr int tile_bytes = tile_columns * width * 4;

  /// dSᵀ: the block's keys against a tile's queries.
  using Gradients = SharedMatrix<block_rows, tile_columns, variant::query_type>;

 public:
  using Terms = Fragment<slab_channels>;

  /// Every thread of the block makes one, before the pipeline starts.
  RAPT_INLINE explicit OrderedSums(Arena& arena)
      : ring_(arena),
        gradients_(arena.take(variant::sums_queries ? buffers * Gradients::bytes : 0)),
        tiles_(arena.take(variant::sums_queries ? buffers * tile_bytes : 0)) {
    static_assert(!variant::sums_queries || (consumer_groups == 2 && slabs <= 2 && !is_sparse));
    if (thread_index() == 0) ring_.init(slabs * warpgroup_size / warp_size, 1);
  }

  // For the consumers, at each step. dQ sums over the keys of both warpgroups, so dS crosses shared
  // memory. Each warpgroup then takes a slab of the channels, or every other step if there is one.

  template <bool is_bfloat16>
  RAPT_INLINE void share(const Packed<is_bfloat16>& d_scores) const {
    const int row = first_row_of_warp() + lane() % 16;
    RAPT_UNROLLED
    for (int n = 0; n < tile_columns / 16; ++n) {
      store_matrices(gradients().first + Gradients::offset(row, 2 * n + lane() / 16),
                     d_scores.operands[n]);
    }
    fence_shared_proxy();
  }

  /// Waits until all of dS has been shared, and says whether this warpgroup has terms to compute.
  /// Whoever passes this has finished with the other buffer, which the next step writes.
  RAPT_INLINE bool await_gradients(int group) const {
    sync_named(among_consumers, threads);
    return slabs == consumer_groups || ring_.stage() == group;
  }

  template <class Keys>
  RAPT_INLINE void start(Terms& terms, const Keys& keys, int group) const {
    start_transposed(terms, gradients(), keys, group % slabs);
  }

  RAPT_INLINE void hand_over(const Terms& terms, int group) {
    struct alignas(8) Two {
      float of[2];
    };
    ring_.await_empty();
    const Shared first =
        tile() + 4 * SumTile::offset(row_offset(0) % box_rows,
                                     group % slabs * slab_channels + channel_offset(0), width);
    Terms::for_each([&](int r, int c) {
      if (c % 2 != 0) return;
      // All that depends on the lane is in `first`, so four registers serve every store.
      const int skipped = 4 * column_step(c);
      store_shared((first ^ skipped % 128) + (skipped / 128 * 128 + 4 * width * row_step(r)),
                   Two{{terms.at(r, c), terms.at(r, c + 1)}});
    });
    fence_shared_proxy();
    ring_.leave(ring_.full());
  }

  RAPT_INLINE void skip() { ring_.advance(); }

  /// For the adders, at each item. Each has one of the buffers, so that one's turn may come while
  /// the other's terms are on their way. The first block to reach a tile stores its terms.
  RAPT_INLINE void add_in_turn(const QuerySums& sums, const Sequence& s, Range keys) {
    const int own_buffer = producer_warp() - loader_warps;
    const int before = s.health == Health::sound ? block_before(s, keys) : -1;
    const int shared_end =
        before < 0 ? 0 : s.tokens_in_band({before * block_rows, (before + 1) * block_rows}).end;
    for_each_query_tile(s, keys, [&](int head, const Tile& queries) {
      if (ring_.stage() == own_buffer) {
        if (sums.numbers == nullptr) {
          ring_.await_full();
          if (elected()) arrive(ring_.empty());
        } else {
          const bool is_first = queries.first >= shared_end;
          add(SumTile(s, sums, head, queries.first, width), is_first ? 0 : before + 1,
              keys.begin / block_rows + 1);
        }
      }
      ring_.advance();
    });
  }

 private:
  static constexpr int buffers = 2;

  RAPT_INLINE Gradients gradients() const {
    return {gradients_ + ring_.stage() * Gradients::bytes};
  }
  RAPT_INLINE Shared tile() const { return tiles_ + ring_.stage() * tile_bytes; }

  RAPT_INLINE void add(const SumTile& to, int awaited_turn, int own_turn) const {
    if (awaited_turn != 0) await_counter(to.turn, awaited_turn);
    ring_.await_full();
    if (!elected()) return;
    fence_global_proxy();
    if (awaited_turn != 0) {
      add_bulk(to.numbers, tile(), to.rows * width * 4);
    } else {
      store_bulk(to.numbers, tile(), to.rows * width * 4);
    }
    commit_bulk();
    await_bulk_reads();
    arrive(ring_.empty());
    await_bulk_writes();
    fence_global_proxy();
    set_counter(to.turn, own_turn);
  }

  Ring<buffers> ring_;
  Shared gradients_;
  Shared tiles_;
};

}  // namespace rapt::gpu
