// The tangent pass through the forward tile loop. core/tangent.hpp has its formulas.
#pragma once

#include "cpu/kernel/loops/forward.hpp"
#include "cpu/kernel/products/rescoring.hpp"
#include "cpu/kernel/score/tangent_stage.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Turns logits into weights, and their tangents into weights times those, whose sum is added to
/// `sums`. A hidden pair gets zeros by selection, since its tangent may be anything.
[[gnu::noinline]] inline void weigh_tangents(const Scores& logits, const Scores& dots,
                                             const PerRow& offset, PerRow& sums) {
  with_width(logits.vectors, [&]<int width>() {
    const PerRow offsets = offset;
    PerRow* const of_key = logits.of_key;
    PerRow* const dot_of_key = dots.of_key;
    PerRow added{};
    for (int key = logits.keys.begin, end = logits.keys.end; key < end; ++key) {
      unrolled<width>([&](int v) __attribute__((always_inline)) {
        const Vec logit = of_key[key][v];
        const Vec weight = exp(logit - offsets[v]);
        const Vec moved = logit == -infinity ? Vec{} : weight * dot_of_key[key][v];
        of_key[key][v] = weight;
        dot_of_key[key][v] = moved;
        added[v] += moved;
      });
    }
    unrolled<width>([&](int v) { sums[v] += added[v]; });
  });
}

struct TangentTarget {
  const Functions& functions;
  const SequenceTangents& tangents;
};

/// The forward pass has found each row's maximum, so no sum is ever rescaled. Weights are left as
/// e^(score - max) until the end.
template <class Arithmetic>
class TangentPass {
 public:
  using Target = TangentTarget;

  TangentPass(Arena& arena, const Sequence& s, Range rows, const Target& target)
      : s_(s),
        t_(target.tangents),
        rows_(rows),
        sums_(arena.take_span<RowSums>(ceil_div(rows.size(), strip_rows))),
        scoring_(arena, s, sums_.size),
        dot_scoring_(arena, scoring_, t_, sums_.size),
        v_(arena, s.v, s.sizes.value),
        dot_v_(arena, t_.dot_v, s.sizes.value),
        dots_(arena.take<PerRow>(tile_keys + lanes)),
        dot_outputs_(arena, sums_.size, padded(s.sizes.value)),
        parked_(arena, sums_.size, s.sizes.value),
        outputs_(arena.take<PerRow>(padded(s.sizes.value))),
        arithmetic_(arena),
        stage_(arena, s, target.functions, sums_.size, nullptr),
        dot_stage_(arena, stage_, s, target.functions, t_, sums_.size) {}

  Range tokens() const { return s_.tokens_of(rows_); }

  /// The pass runs a stage of its own, which keeps what the tangents need.
  static bool needs_stage() { return false; }
  static bool must_redo() { return false; }

  void start(Index n, Strip& strip, Index kv_head, Range wanted) {
    strip.place(s_, kv_head, wanted);
    RowSums& sums = sums_[n];
    sums.saved = OnlineSoftmax::load(strip, t_.statistics);
    sums.moved = {};
    sums.parked.start();
    for (int v = 0; v < strip.vectors; ++v) sums.moved.max[v] = offset_for(sums.saved.max[v]);
    if (t_.dot_sinks) {
      const PerRow sinks = strip.read(s_.sinks);
      const PerRow dots = strip.read(t_.dot_sinks);
      for (int v = 0; v < strip.vectors; ++v) {
        sums.moved.sum[v] = chain(exp(sinks[v] - sums.moved.max[v]), dots[v]);
      }
    }
    dot_outputs_.cleared(n);
    scoring_.load_queries(n, strip);
    dot_scoring_.load_queries(n, strip);
    stage_.prepare(n, strip);
    dot_stage_.prepare(n, strip);
  }

  void begin_tile(const KeyTile& tile, const Upcoming& next) {
    if (!needs_weights()) return;
    Prefetcher& ahead = arithmetic_.ahead;
    ahead.clear();
    if (next.ends_head) {
      ahead.add_group(t_.out, s_, tile.kv_head, rows_, s_.sizes.value);
      ahead.add_group(t_.dot_out, s_, tile.kv_head, rows_, s_.sizes.value);
    }
    if (next.kv_head != tile.kv_head && !next.keys.empty()) {
      ahead.add_group(t_.statistics, s_, next.kv_head, rows_, 2);
      ahead.add_group(s_.q, s_, next.kv_head, rows_, s_.sizes.key);
      if (t_.dot_q) ahead.add_group(t_.dot_q, s_, next.kv_head, rows_, s_.sizes.key);
    }
    scoring_.k.expect(ahead, next.kv_head, next.keys);
    dot_scoring_.expect(ahead, next.kv_head, rows_, next.keys);
    if (dot_stage_.moves_logits()) v_.expect(ahead, next.kv_head, next.keys);
    if (t_.dot_v) dot_v_.expect(ahead, next.kv_head, next.keys);
    for (const Slice& bias : Span<const Slice>{s_.biases, s_.bias_count}) {
      ahead.add_pairs(bias, s_, next.kv_head, rows_, next.keys);
    }
    const int with_values = (dot_stage_.moves_logits() ? 1 : 0) + (t_.dot_v ? 1 : 0);
    ahead.spread_over(
        steps_for(rows_.size(), tile.count,
                  (1 + dot_scoring_.products()) * s_.sizes.key + with_values * s_.sizes.value));
  }

  void score(Index n, const KeyTile& tile, const Scores& scores, const Visibility& /*visible*/) {
    if (needs_weights()) scoring_.score(arithmetic_, n, tile, scores);
  }

  /// After Q Kᵀ, the other four products: Ż from Q̇ Kᵀ + Q K̇ᵀ, and Ȯ += (P Ż) V + P V̇.
  void consume(Index n, const ForwardStrip& strip, const KeyTile& tile, const Scores& p,
               const Visibility& visible) {
    if (!needs_weights()) return;
    const Scores dots(dots_, strip.rows, visible);
    stage_.finish(p, n, strip.rows, tile, visible);
    dot_scoring_.score(arithmetic_, n, tile, dots);
    dot_stage_.push_forward(dots, n, strip.rows, tile, visible);

    const bool takes_values = dot_stage_.moves_logits();
    if ((takes_values && !v_.whole(tile).finite()) || (t_.dot_v && !dot_v_.whole(tile).finite())) {
      seen_ = p.seen_pairs();
    }
    RowSums& sums = sums_[n];
    sums.parked.before_tile(sums.moved, strip.rows.vectors, output_sums(n));
    weigh_tangents(p, dots, sums.moved.max, sums.moved.sum);
    const auto add = [&](TileOperand<Tile>& values, const Scores& weights) {
      strip.dropout_mask.drop(weights, s_, tile);
      values.add_weighted(arithmetic_, tile, seen_, weights, splat_rows(1), dot_outputs_[n]);
    };
    if (takes_values) add(v_, dots);
    if (t_.dot_v) add(dot_v_, p);
  }

  /// Divides by the softmax's sum, and subtracts l̇se O. An empty row gets zeros.
  void finish(Index n, const Strip& strip, Index /*kv_head*/) const {
    RowSums& sums = sums_[n];
    sums.parked.finish(sums.moved, strip.vectors, output_sums(n));
    PerRow dot_lse = sums.saved.normaliser(strip.vectors, 1);
    for (int v = 0; v < strip.vectors; ++v) dot_lse[v] = chain(dot_lse[v], sums.moved.sum[v]);
    strip.write(t_.dot_lse, dot_lse);

    PerRow factor = sums.saved.normaliser(strip.vectors, s_.dropout.scale);
    PerRow* const totals = dot_outputs_[n];
    if (dot_stage_.moves_weights()) {
      strip.read_columns(t_.out, 0, s_.sizes.value, dot_lse, outputs_);
      for (int v = 0; v < strip.vectors; ++v) {
        const Vec by = factor[v];
        for (int c = 0; c < s_.sizes.value; ++c) {
          totals[c][v] = multiply_add(totals[c][v], by, -outputs_[c][v]);
        }
        factor[v] = by == 0 ? Vec{} : splat(1);
      }
    }
    strip.write_columns(t_.dot_out, s_.sizes.value, factor, totals);
  }

 private:
  using Tile = typename Arithmetic::Tile;

  struct RowSums {
    OnlineSoftmax saved;
    OnlineSoftmax moved;  ///< What the forward pass subtracted, and Σ e^(score - max) Ż.
    ParkedSoftmax parked;
  };

  bool needs_weights() const { return dot_stage_.moves_logits() || t_.dot_v; }
  OutputSums output_sums(Index n) const { return {dot_outputs_[n], parked_[n], s_.sizes.value}; }

  const Sequence& s_;
  const SequenceTangents& t_;
  Range rows_;
  Span<RowSums> sums_;
  Rescoring<Arithmetic> scoring_;
  ScoreTangents<Arithmetic> dot_scoring_;
  TileOperand<Tile> v_;
  TileOperand<Tile> dot_v_;
  PerRow* dots_;  ///< Ṡ, then Ż, and then P Ż.
  Table<PerRow> dot_outputs_;
  Table<PerRow> parked_;
  PerRow* outputs_;  ///< The columns of l̇se O, for one strip.
  Arithmetic arithmetic_;
  ScoreStage stage_;
  TangentStage dot_stage_;
  PairSet seen_{};  ///< Set only where V or its tangent is not finite.
};

}  // namespace rapt::cpu::RAPT_ISA
