// The forward pass over one block of query rows.
#pragma once

#include "cpu/kernel/dropout.hpp"
#include "cpu/kernel/softmax.hpp"
#include "cpu/kernel/tiled_products.hpp"

namespace rapt::cpu::RAPT_ISA {

/// A strip, with what it carries from tile to tile.
struct ForwardStrip {
  Strip rows;
  BlockSight blocks;
  Survivors survivors;
  OnlineSoftmax softmax;
};

/// The same block of rows in each of some KV heads, one head after another. `Products` is
/// TiledProducts, or for decoding StreamedProducts. It keeps the scaled queries, and the outputs
/// that are not yet divided by the softmax's sum.
template <class Products>
class ForwardBlock {
 public:
  ForwardBlock(Arena& arena, const Sequence& s, const Functions& functions, Range rows,
               const SequenceOutputs& outputs)
      : s_(s),
        rows_(rows),
        outputs_(outputs),
        products_(arena, s, rows, outputs.out),
        scores_(arena.take<PerRow>(tile_keys)),
        strips_(arena.take_span<ForwardStrip>(ceil_div(rows.size(), strip_rows))),
        stage_(arena, s, functions, strips_.size),
        mask_scratch_(arena.take<std::byte>(functions.mask_scratch_bytes)) {}

  [[gnu::noinline]] void attend(Range kv_heads, Range keys) {
    const Range band = s_.keys_in_band(s_.tokens_of(rows_));
    for (Index head = kv_heads.begin; head < kv_heads.end; ++head) {
      load_queries(head);
      for (TileWalk walk(s_, head, rows_, band.within(keys)); walk.more();) {
        const KeyTile tile = walk.take();
        products_.begin_tile(tile, after(tile, walk, band, head + 1 < kv_heads.end));
        for (Index n = 0; n < strips_.size; ++n) attend(n, tile);
      }
      for (Index n = 0; n < strips_.size; ++n) store(n, head);
    }
  }

 private:
  /// One step of online softmax: S = Q Kᵀ, P = e^(S - max), O = shrink · O + P V.
  void attend(Index n, const KeyTile& tile) {
    ForwardStrip& strip = strips_[n];
    const Visibility visible(s_, strip.rows, strip.blocks, tile);
    if (visible.none()) return;
    const Scores scores(scores_, strip.rows, visible);
    products_.score(n, tile, scores);
    stage_.finish(scores, n, strip.rows, tile, visible);
    const auto& values = products_.values_seen(tile, scores, visible);
    const PerRow shrink = strip.softmax.weigh(scores, strip.rows.rows);
    strip.survivors.drop(scores, s_, tile);
    products_.add_weighted(n, values, scores, shrink);
  }

  void load_queries(Index kv_head) {
    for (Index n = 0; n < strips_.size; ++n) {
      ForwardStrip& strip = strips_[n];
      strip.rows.place(s_, kv_head, {rows_.begin + n * strip_rows, rows_.end});
      strip.blocks.prepare(s_, kv_head, strip.rows.tokens(), mask_scratch_);
      strip.survivors.prepare(s_, strip.rows);
      strip.softmax.start(s_, strip.rows);
      stage_.prepare(n, strip.rows);
      products_.load_queries(n, strip.rows, s_.scale * scale_of(s_.k, kv_head));
    }
  }

  void store(Index n, Index kv_head) const {
    const Strip& rows = strips_[n].rows;
    const OnlineSoftmax& softmax = strips_[n].softmax;
    const double scale = s_.dropout.scale * scale_of(s_.v, kv_head);
    products_.store(n, rows, softmax.normaliser(rows.vectors, scale));
    if (outputs_.lse) rows.write(outputs_.lse, softmax.log_sum_exp(rows.rows));
    if (outputs_.statistics) softmax.store(rows, outputs_.statistics);
  }

  /// The next tile, or else the first of the next head, or else that of the next split.
  Upcoming after(const KeyTile& tile, const TileWalk& walk, Range band, bool more_heads) const {
    if (walk.more()) return {tile.kv_head, walk.next(), false};
    if (more_heads) return {tile.kv_head + 1, walk.first(), true};
    const Index next = tile.first + tile_keys;
    return {tile.kv_head, Range{next, next + tile_keys}.within(band), true};
  }

  const Sequence& s_;
  Range rows_;
  const SequenceOutputs& outputs_;
  Products products_;
  PerRow* scores_;
  Span<ForwardStrip> strips_;
  ScoreStage stage_;
  std::byte* mask_scratch_;
};

}  // namespace rapt::cpu::RAPT_ISA
