// The forward pass's two products, for many rows: each tile is copied once and serves every strip.
#pragma once

#include "cpu/kernel/loops/tile_walk.hpp"
#include "cpu/kernel/products/register_tile.hpp"
#include "cpu/kernel/products/tile_operand.hpp"
#include "cpu/kernel/score/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Queries and outputs are stored column by column, with a strip's rows across the lanes.
template <class Arithmetic>
class TiledProducts {
  using Tile = typename Arithmetic::Tile;

 public:
  TiledProducts(Arena& arena, const Sequence& s, Range rows, const MutableSlice& out)
      : s_(s),
        rows_(rows),
        out_(out),
        k_(arena, s.k, s.sizes.key),
        v_(arena, s.v, s.sizes.value),
        queries_(arena, ceil_div(rows.size(), strip_rows), s.sizes.key),
        outputs_(arena, ceil_div(rows.size(), strip_rows), padded(s.sizes.value)),
        parked_(arena, ceil_div(rows.size(), strip_rows), s.sizes.value),
        parked_softmaxes_(arena.take<ParkedSoftmax>(ceil_div(rows.size(), strip_rows))),
        arithmetic_(arena) {}

  void load_queries(Index n, const Strip& strip, double scale) {
    with_width(strip.vectors, [all = Span<PerRow>{outputs_[n], outputs_.length()}]<int width>() {
      for (PerRow& column : all) unrolled<width>([&](int v) { column[v] = Vec{}; });
    });
    parked_softmaxes_[n].start();
    queries_.load(n, strip, s_.q, splat_rows(scale));
  }

  void begin_tile(const KeyTile& tile, const Upcoming& next) {
    Prefetcher& ahead = arithmetic_.ahead;
    ahead.clear();
    if (next.ends_head) ahead.add_group(out_, s_, tile.kv_head, rows_, s_.sizes.value);
    if (next.kv_head != tile.kv_head && !next.keys.empty()) {
      ahead.add_group(s_.q, s_, next.kv_head, rows_, s_.sizes.key);
    }
    k_.expect(ahead, next.kv_head, next.keys);
    v_.expect(ahead, next.kv_head, next.keys);
    ahead.spread_over(steps_for(rows_.size(), tile.count, s_.sizes.key + s_.sizes.value));
  }

  void score(Index n, const KeyTile& tile, const Scores& scores, const Visibility& /*visible*/) {
    arithmetic_.dot(k_.whole(tile), queries_, n, scores);
  }

  void accumulate(Index n, OnlineSoftmax& softmax, const ForwardStrip& strip, const KeyTile& tile,
                  const Scores& scores, const Visibility& /*visible*/) {
    parked_softmaxes_[n].before_tile(softmax, strip.rows.vectors, sums(n));
    if (!v_.whole(tile).finite()) seen_ = scores.seen_pairs();
    const PerRow shrink = softmax.weigh(scores, strip.rows.rows);
    strip.dropout_mask.drop(scores, s_, tile);
    v_.add_weighted(arithmetic_, tile, seen_, scores, shrink, outputs_[n]);
  }

  void finish_sums(Index n, OnlineSoftmax& softmax, const Strip& strip) const {
    parked_softmaxes_[n].finish(softmax, strip.vectors, sums(n));
  }

  static bool must_redo() { return false; }

  void store(Index n, const Strip& strip, const PerRow& factor) const {
    strip.write_columns(out_, s_.sizes.value, factor, outputs_[n]);
  }

 private:
  OutputSums sums(Index n) const { return {outputs_[n], parked_[n], s_.sizes.value}; }

  const Sequence& s_;
  Range rows_;
  const MutableSlice& out_;
  TileOperand<Tile> k_;
  TileOperand<Tile> v_;
  typename Arithmetic::Columns queries_;
  Table<PerRow> outputs_;
  Table<PerRow> parked_;
  ParkedSoftmax* parked_softmaxes_;
  Arithmetic arithmetic_;
  PairSet seen_{};  ///< Set only for a tile of V that is not finite.
};

}  // namespace rapt::cpu::RAPT_ISA
