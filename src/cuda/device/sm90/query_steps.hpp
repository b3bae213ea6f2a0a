// The producer of a block that owns keys, and visits queries.
#pragma once

#include "cuda/device/score/walk.hpp"
#include "cuda/device/sm90/pipeline.hpp"

namespace rapt::gpu {

/// Whether a mask may hide tiles inside the band, other than by hiding whole keys.
inline constexpr bool is_sparse = variant::has_blocks || variant::has_mask_function;

/// Calls visit(head, tile) for each tile that is not hidden. A whole warp calls this.
///
/// Without a sparse mask the tiles go from the last to the first, each with all its heads. So every
/// block of keys starts at or after the one before it and keeps its pace, and seldom has to wait
/// for its turn at dQ. Under a causal mask the blocks that are claimed first are then also the
/// longest.
template <class Visit>
RAPT_INLINE void for_each_query_tile(const Sequence& s, Range keys, const Visit& visit) {
  const Range heads = s.heads();
  const Range tokens = s.tokens_in_band(keys);
  if (tokens.empty() || s.call.q.data == nullptr) return;
  if constexpr (is_sparse) {
    for (int head = heads.begin; head < heads.end; ++head) {
      Walk walk = Walk::over_queries(s, keys, head);
      for (Tile tile; (tile = walk.next()).first < tokens.end;) visit(head, tile);
    }
  } else {
    const Visibility by_masks = visibility_by_masks(s, {heads, tokens, keys});
    if (by_masks == Visibility::hidden) return;
    // Keys past the sequence's end must be hidden, or they would add to dQ.
    const bool may_be_full = by_masks == Visibility::full && keys.size() == block_rows;
    const Range full = may_be_full ? s.tokens_that_see_all(keys).within(tokens) : Range{0, 0};
    for (int first = (tokens.end - 1) / tile_columns * tile_columns;
         first + tile_columns > tokens.begin; first -= tile_columns) {
      const Tile tile{first, first < full.begin || first + tile_columns > full.end};
      for (int head = heads.begin; head < heads.end; ++head) visit(head, tile);
    }
  }
}

/// The terms of a tile's queries, which come with each stage of Q.
class TileTerms {
 public:
  static constexpr int each = sizeof(RowTerms<float>);

  /// Every thread of the block makes one, before the pipeline starts. A tile brings only the terms
  /// of the queries that exist, so the others start as zeros.
  RAPT_INLINE explicit TileTerms(Arena& arena) : first_(arena.take(count * each)) {
    if (thread_index() < count) store_shared(first_ + thread_index() * each, RowTerms<float>{});
  }

  RAPT_INLINE Shared of_stage(int stage) const { return first_ + stage * tile_columns * each; }

  RAPT_INLINE RowTerms<float> of_column(int stage, int column) const {
    return load_shared<RowTerms<float>>(of_stage(stage) + column * each);
  }

  /// Gives the terms of a thread's qth query.
  RAPT_INLINE auto in_stage(int stage) const {
    return [this, stage](int q) { return of_column(stage, column_offset(q)); };
  }

  RAPT_INLINE bool has_huge(int stage) const {
    return any_huge_in_tile([&](int column) { return of_column(stage, column); });
  }

 private:
  static constexpr int count = variant::stages * tile_columns;

  Shared first_;
};

/// Sends an item's keys, the steps over their queries, and then a blank step.
RAPT_INLINE void send_keys_and_queries(const Hopper& hopper, Pipeline& pipe, const TileTerms& terms,
                                       const Sequence& s, const WorkItem& item, Range keys) {
  const Call& call = s.call;
  pipe.own.reserve(Item{item});
  pipe.own_values.reserve();
  pipe.own_values.fill(source_of(s, values_of(s), hopper.v), boxes_of(keys), false);
  pipe.own.fill(source_of(s, keys_of(s), hopper.k), boxes_of(keys), variant::sums_queries);

  for_each_query_tile(s, keys, [&](int head, const Tile& tile) {
    const Step step{{tile.first, 0}, head, tile.is_partial ? 1U : 0U};
    const auto span = [&](int /*box*/) { return Span{tile.first, s.queries}; };
    const auto rows_in = [&](const Array& array, const int& channels, const TensorMap& map) {
      using Rows = HeadRows<variant::query_type>;
      return Source<Rows>{s, {s, array, channels, head, s.query_slot}, map, head, s.query_slot};
    };
    pipe.keys.reserve(step);
    pipe.keys.attach(terms.of_stage(pipe.keys.stage()),
                     s.element(call.row_terms, head, s.query_slot + tile.first),
                     lesser(s.queries - tile.first, tile_columns) * TileTerms::each);
    pipe.keys.start_fill(rows_in(call.q, call.key_size, hopper.q), span, step.may_hide());
    pipe.values.reserve();
    pipe.values.start_fill(rows_in(call.grad_out, call.value_size, hopper.grad_out), span,
                           step.may_hide());
    pipe.keys.finish_fill(step.may_hide());
    pipe.values.finish_fill(step.may_hide());
  });
  pipe.keys.reserve(Step::none());
  pipe.keys.skip();
}

}  // namespace rapt::gpu
