// The forward pass's two products, for many rows: each tile is copied once and serves every strip.
#pragma once

#include "cpu/kernel/loops/tile_walk.hpp"
#include "cpu/kernel/products/key_rows.hpp"
#include "cpu/kernel/products/register_tile.hpp"
#include "cpu/kernel/products/token_scales.hpp"
#include "cpu/kernel/score/scores.hpp"
#include "cpu/kernel/score/softmax.hpp"
#include "cpu/kernel/simd/prefetch.hpp"

namespace rapt::cpu::RAPT_ISA {

/// K or V, a tile at a time. A tile is copied when first asked for, so one that no strip
/// sees is never read.
template <class Copy>
class TileOperand {
 public:
  TileOperand(Arena& arena, const KeySlice& source, int channels)
      : source_(source), copy_(arena, channels) {}

  const Copy& whole(const KeyTile& tile) {
    if (tile.kv_head != loaded_head_ || tile.first != loaded_first_) copy_.load(source_, tile);
    loaded_head_ = tile.kv_head;
    loaded_first_ = tile.first;
    return copy_;
  }

  /// The arithmetic's add_weighted, on this tile. `seen` is read only if the tile is not finite.
  template <class Arithmetic>
  void add_weighted(Arithmetic& arithmetic, const KeyTile& tile, const PairSet& seen,
                    const Scores& weights, const PerRow& shrink, PerRow* totals) {
    // A weight of zero does not stop a NaN, so the product leaves such numbers out.
    const KeySet faulty = whole(tile).finite() ? 0 : set_aside_non_finite(tile);
    arithmetic.add_weighted(copy_, weights, shrink, totals);
    if (faulty != 0) add_non_finite(tile, faulty, seen, weights, totals);
  }

  void expect(Prefetcher& ahead, Index kv_head, Range keys) const {
    if (keys.empty()) return;
    for_each_run(source_, kv_head, keys, [&](Range run, const std::byte* first) {
      Slice page = source_;
      page.data = first;
      ahead.add(page, 0, {0, run.size()}, copy_.channels());
    });
  }

 private:
  static constexpr Index nothing = -1;

  [[gnu::noinline]] KeySet set_aside_non_finite(const KeyTile& tile) {
    loaded_first_ = nothing;
    return copy_.zero_non_finite(tile.count);
  }

  /// Adds the numbers of `keys` that the product left out, to just the rows that see them.
  [[gnu::noinline]] void add_non_finite(const KeyTile& tile, KeySet keys, const PairSet& seen,
                                        const Scores& weights, PerRow* totals) {
    for (; keys != 0; keys &= keys - 1) {
      const int key = __builtin_ctzll(keys);
      for (int v = 0; v < weights.vectors; ++v) {
        const Mask sees = seen.of_key(key, v) != 0;
        if (!any(sees)) continue;
        const Copy& numbers = whole(tile);
        const Vec weight = weights.of_key[key][v];
        for (int c = 0; c < numbers.channels(); ++c) {
          const Real x = numbers.number(key, c);
          if (x * 0 != 0) totals[c][v] = sees ? totals[c][v] + weight * x : totals[c][v];
        }
      }
    }
  }

  const KeySlice& source_;
  Copy copy_;
  Index loaded_head_ = nothing;
  Index loaded_first_ = nothing;
};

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
        k_scales_(s.k),
        v_scales_(s.v),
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
    if (k_scales_) k_scales_.turn_to(tile, next);
    if (v_scales_) v_scales_.turn_to(tile, next);
    for (const Slice& bias : Span<const Slice>{s_.biases, s_.bias_count}) {
      ahead.add_pairs(bias, s_, next.kv_head, rows_, next.keys);
    }
    ahead.spread_over(steps_for(rows_.size(), tile.count, s_.sizes.key + s_.sizes.value));
  }

  void score(Index n, const KeyTile& tile, const Scores& scores, const Visibility& /*visible*/) {
    arithmetic_.dot(k_.whole(tile), queries_, n, scores);
    if (k_scales_) k_scales_.apply(scores);
  }

  void accumulate(Index n, OnlineSoftmax& softmax, const ForwardStrip& strip, const KeyTile& tile,
                  const Scores& scores, const Visibility& /*visible*/) {
    parked_softmaxes_[n].before_tile(softmax, strip.rows.vectors, sums(n));
    const bool has_wild_scales = v_scales_ && !v_scales_.are_finite(scores.keys);
    if (!v_.whole(tile).finite() || has_wild_scales) seen_ = scores.seen_pairs();
    const PerRow shrink = softmax.weigh(scores, strip.rows.rows);
    strip.dropout_mask.drop(scores, s_, tile);
    if (v_scales_) has_wild_scales ? v_scales_.apply(scores, seen_) : v_scales_.apply(scores);
    v_.add_weighted(arithmetic_, tile, seen_, scores, shrink, outputs_[n]);
  }

  void finish_sums(Index n, OnlineSoftmax& softmax, const Strip& strip) const {
    parked_softmaxes_[n].finish(softmax, strip.vectors, sums(n));
  }

  static bool needs_stage() { return true; }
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
  TokenScales k_scales_;
  TokenScales v_scales_;
  typename Arithmetic::Columns queries_;
  Table<PerRow> outputs_;
  Table<PerRow> parked_;
  ParkedSoftmax* parked_softmaxes_;
  Arithmetic arithmetic_;
  PairSet seen_{};  ///< Set only for a tile of V that is not finite.
};

}  // namespace rapt::cpu::RAPT_ISA
