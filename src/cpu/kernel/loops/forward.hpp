// The forward tile loop over one block of query rows, and attention's pass through it.
#pragma once

#include "cpu/kernel/loops/tile_walk.hpp"
#include "cpu/kernel/products/key_rows.hpp"
#include "cpu/kernel/score/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The same block of rows in each of some KV heads. `together` heads at a time take turns at each
/// tile, so a cache that keeps a token's heads side by side is read in its own order. `Pass` says
/// which queries the rows are, forms Q Kᵀ, and consumes the finished scores: it is AttentionPass,
/// WeightsPass or TangentPass.
template <class Pass>
class ForwardBlock {
 public:
  ForwardBlock(Arena& arena, const Sequence& s, const Functions& functions, Range rows,
               const typename Pass::Target& target, Index together = 1)
      : s_(s),
        rows_(rows),
        together_(together),
        pass_(arena, s, rows, target),
        scores_(arena.take<PerRow>(tile_keys + lanes)),
        strips_(arena.take_span<ForwardStrip>(together * ceil_div(rows.size(), strip_rows))),
        stage_(arena, s, functions, strips_.size),
        mask_scratch_(arena.take<std::byte>(functions.mask_scratch_bytes)) {}

  [[gnu::noinline]] void run(Range kv_heads, Range keys) {
    const Range tokens = pass_.tokens();
    const Range band = s_.keys_in_band(tokens);
    for (Index first = kv_heads.begin; first < kv_heads.end; first += together_) {
      const Range heads{first, min(first + together_, kv_heads.end)};
      for (bool is_wanted = true; is_wanted; is_wanted = pass_.must_redo()) {
        load_strips(heads);
        for (TileWalk walk(s_, first, strips_, tokens, band.within(keys)); walk.more();) {
          KeyTile tile = walk.take();
          pass_.begin_tile(tile, after(tile, walk, band, heads, kv_heads.end));
          for (Index n = 0; n < strips_.size; ++n) step(n, tile);
        }
      }
      for (Index n = 0; n < strips_.size; ++n) pass_.finish(n, strips_[n].rows, strips_[n].kv_head);
    }
  }

 private:
  void step(Index n, KeyTile& tile) {
    ForwardStrip& strip = strips_[n];
    tile.kv_head = strip.kv_head;
    const Visibility visible(s_, strip.rows, strip.blocks, tile);
    if (visible.none()) return;
    const Scores scores(scores_, strip.rows, visible);
    pass_.score(n, tile, scores, visible);
    if (pass_.needs_stage()) stage_.finish(scores, n, strip.rows, tile, visible);
    pass_.consume(n, strip, tile, scores, visible);
  }

  void load_strips(Range kv_heads) {
    Index n = 0;
    for (Index head = kv_heads.begin; head < kv_heads.end; ++head) {
      for (Index row = rows_.begin; row < rows_.end; row += strip_rows, ++n) {
        ForwardStrip& strip = strips_[n];
        strip.kv_head = head;
        pass_.start(n, strip.rows, head, {row, rows_.end});
        strip.blocks.prepare(s_, strip.rows, mask_scratch_);
        strip.dropout_mask.prepare(s_, strip.rows);
        if (pass_.needs_stage()) stage_.prepare(n, strip.rows);
      }
    }
    strips_.size = n;
  }

  /// The next tile, or else the first of the next heads, or else that of the next split.
  Upcoming after(const KeyTile& tile, const TileWalk& walk, Range band, Range heads,
                 Index end_of_heads) const {
    if (walk.more()) return {heads.begin, walk.next(), false, heads.size()};
    const Index left = end_of_heads - heads.end;
    if (left > 0) return {heads.end, walk.first(), true, min(left, together_)};
    const Index next = tile.first + tile_keys;
    return {heads.begin, Range{next, next + tile_keys}.within(band), true, heads.size()};
  }

  const Sequence& s_;
  Range rows_;
  Index together_;
  Pass pass_;
  PerRow* scores_;  ///< With room for a whole square from any key on.
  Span<ForwardStrip> strips_;
  ScoreStage stage_;
  std::byte* mask_scratch_;
};

/// `Products` is TiledProducts, or for decoding StreamedProducts. It keeps the scaled queries, and
/// the outputs that are not yet divided by the softmax's sum.
template <class Products>
class AttentionPass : public Products {
 public:
  using Target = SequenceOutputs;

  AttentionPass(Arena& arena, const Sequence& s, Range rows, const SequenceOutputs& outputs)
      : Products(arena, s, rows, outputs.out),
        s_(s),
        rows_(rows),
        outputs_(outputs),
        softmaxes_(arena.take<OnlineSoftmax>(
            max<Index>(ceil_div(rows.size(), strip_rows), most_heads_together))) {}

  Range tokens() const { return s_.tokens_of(rows_); }

  void start(Index n, Strip& strip, Index kv_head, Range wanted) {
    strip.place(s_, kv_head, wanted);
    softmaxes_[n].start(s_, strip);
    Products::load_queries(n, strip, s_.scale * scale_of(s_.k, kv_head));
  }

  /// One step of online softmax: P = e^(S - max), O = shrink · O + P V.
  void consume(Index n, const ForwardStrip& strip, const KeyTile& tile, const Scores& scores,
               const Visibility& visible) {
    Products::accumulate(n, softmaxes_[n], strip, tile, scores, visible);
  }

  void finish(Index n, const Strip& strip, Index kv_head) const {
    Products::finish_sums(n, softmaxes_[n], strip);
    const OnlineSoftmax& softmax = softmaxes_[n];
    const double scale = s_.dropout.scale * scale_of(s_.v, kv_head);
    Products::store(n, strip, softmax.normaliser(strip.vectors, scale));
    if (outputs_.lse) strip.write(outputs_.lse, softmax.log_sum_exp(strip.rows));
    if (outputs_.statistics) softmax.store(strip, outputs_.statistics);
  }

 private:
  const Sequence& s_;
  Range rows_;
  const SequenceOutputs& outputs_;
  OnlineSoftmax* softmaxes_;
};

}  // namespace rapt::cpu::RAPT_ISA
