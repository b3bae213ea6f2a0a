// The forward pass over one block of query rows.
#pragma once

#include "cpu/kernel/dropout.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/softmax.hpp"
#include "cpu/kernel/tile_operand.hpp"

namespace rapt::cpu::RAPT_ISA {

/// A strip, with what it carries from tile to tile. Both matrices are stored column by column.
struct ForwardStrip {
  Strip rows;
  BlockSight blocks;
  Survivors survivors;
  OnlineSoftmax softmax;
  PerRow* queries;  ///< Already scaled.
  PerRow* output;   ///< Not yet divided by the softmax's sum.
};

/// The same block of rows in each of some KV heads, one head after another.
class ForwardBlock {
 public:
  ForwardBlock(Arena& arena, const Sequence& s, const Functions& functions, Range rows,
               const SequenceOutputs& outputs)
      : s_(s),
        rows_(rows),
        outputs_(outputs),
        k_(arena, s.k, s.sizes.key),
        v_(arena, s.v, s.sizes.value),
        scores_(arena.take<PerRow>(tile_keys)),
        strips_(arena.take_span<ForwardStrip>(ceil_div(rows.size(), strip_rows))),
        queries_(arena, strips_.size, padded(s.sizes.key)),
        outputs_so_far_(arena, strips_.size, padded(s.sizes.value)),
        stage_(arena, s, functions, strips_.size),
        mask_scratch_(arena.take<std::byte>(functions.mask_scratch_bytes)) {}

  void attend(Range kv_heads) {
    const Range keys = s_.keys_in_band(s_.tokens_of(rows_));
    for (Index head = kv_heads.begin; head < kv_heads.end; ++head) {
      load_queries(head);
      for (TileWalk walk(s_, head, rows_, keys); walk.more();) {
        const KeyTile tile = walk.take();
        look_ahead(tile, walk, head + 1 < kv_heads.end);
        for (Index n = 0; n < strips_.size; ++n) attend(n, tile);
      }
      for (const ForwardStrip& strip : strips_) store(strip);
    }
  }

 private:
  /// One step of online softmax: S = Q Kᵀ, P = e^(S - max), O = shrink · O + P V.
  void attend(Index n, const KeyTile& tile) {
    ForwardStrip& strip = strips_[n];
    const Visibility visible(s_, strip.rows, strip.blocks, tile);
    if (visible.none()) return;
    const Scores scores{scores_, visible.keys(), strip.rows.vectors};
    dot_with_keys(k_.whole(tile), strip.queries, scores, ahead_);
    stage_.finish(scores, n, strip.rows, tile, visible);
    const Panels& values = v_.seen_by(tile, scores);
    const PerRow shrink = strip.softmax.weigh(scores);
    strip.survivors.drop(scores, s_, tile);
    add_weighted_keys(values, scores, shrink, strip.output, ahead_);
  }

  void load_queries(Index kv_head) {
    for (Index n = 0; n < strips_.size; ++n) {
      ForwardStrip& strip = strips_[n];
      strip.rows.place(s_, kv_head, {rows_.begin + n * strip_rows, rows_.end});
      strip.blocks.prepare(s_, kv_head, strip.rows.tokens(), mask_scratch_);
      stage_.prepare(n, strip.rows);
      strip.survivors.prepare(s_, strip.rows);
      strip.softmax.start(s_, strip.rows);
      strip.queries = queries_[n];
      strip.output = outputs_so_far_.cleared(n);
      strip.rows.read_columns(s_.q, 0, s_.sizes.key, splat_rows(s_.scale), strip.queries);
    }
  }

  void store(const ForwardStrip& strip) const {
    const Strip& rows = strip.rows;
    rows.write_columns(outputs_.out, s_.sizes.value,
                       strip.softmax.normaliser(rows.vectors, s_.dropout.scale), strip.output);
    if (outputs_.lse) rows.write(outputs_.lse, strip.softmax.log_sum_exp(rows.rows));
    if (outputs_.statistics) strip.softmax.store(rows, outputs_.statistics);
  }

  /// Queues the memory that is needed after `tile`: the next one, or else this head's output and
  /// the start of the next head.
  void look_ahead(const KeyTile& tile, const TileWalk& walk, bool more_heads) {
    const bool is_last = !walk.more();
    const Index head = tile.kv_head + (is_last ? 1 : 0);
    const Range next = is_last ? walk.first() : walk.next();
    ahead_.clear();
    if (is_last) ahead_.add_group(outputs_.out, s_, tile.kv_head, rows_, s_.sizes.value);
    if (is_last && more_heads) ahead_.add_group(s_.q, s_, head, rows_, s_.sizes.key);
    if (!is_last || more_heads) {
      k_.expect(ahead_, head, next);
      v_.expect(ahead_, head, next);
    }
    ahead_.spread_over(steps_for(rows_.size(), tile.count, s_.sizes.key + s_.sizes.value));
  }

  const Sequence& s_;
  Range rows_;
  const SequenceOutputs& outputs_;
  TileOperand k_;
  TileOperand v_;
  PerRow* scores_;
  Span<ForwardStrip> strips_;
  Table<PerRow> queries_;
  Table<PerRow> outputs_so_far_;
  ScoreStage stage_;
  std::byte* mask_scratch_;
  Prefetcher ahead_;
};

}  // namespace rapt::cpu::RAPT_ISA
