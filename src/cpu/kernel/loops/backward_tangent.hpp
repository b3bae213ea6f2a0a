// The tangent of the backward pass over one cell. core/tangent.hpp has its formulas.
#pragma once

#include "cpu/kernel/loops/backward.hpp"
#include "cpu/kernel/score/tangent_stage.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The tangents of what a BackwardStrip knows of its rows.
struct StripTangents {
  PerRow dot_lse;
  PerRow dot_delta;  ///< dO·Ȯ, over the row's sum as delta is.

  PerRow sink_terms(const BackwardStrip& strip, const Sequence& s, const Slice& dot_sinks) const {
    const PerRow sinks = strip.rows.read(s.sinks);
    PerRow share = dot_sinks ? strip.rows.read(dot_sinks) : PerRow{};
    for (int v = 0; v < strip.rows.vectors; ++v) {
      share[v] = chain(-exp(sinks[v] - strip.offset[v]),
                       multiply_add(share[v] - dot_lse[v], strip.delta[v], dot_delta[v]));
    }
    return share;
  }

  /// Turns Ż into the Ṗ that dropout left, dP into dZ, and dṖ into dŻ. A hidden pair gets zeros by
  /// selection, since all three may be anything.
  [[gnu::noinline]] void through_softmax(const BackwardStrip& strip, const Sequence& s,
                                         const KeyTile& tile, const PerRow* logits,
                                         const Scores& dots, PerRow* grads,
                                         PerRow* dot_grads) const {
    strip.with_dropout(s, tile, [&](const auto kept) {
      dots.update([=, rows = *this, offsets = strip.offset, deltas = strip.delta](int key, int v,
                                                                                  Vec dot_logit) {
        const auto is_kept = kept(key, v);
        const Mask is_hidden = logits[key][v] == -infinity;
        const Vec weight = exp(logits[key][v] - offsets[v]);
        const Vec dot_weight = is_hidden ? Vec{} : weight * (dot_logit - rows.dot_lse[v]);
        const Vec excess = (is_kept ? grads[key][v] : Vec{}) - deltas[v];
        const Vec dot_excess = (is_kept ? dot_grads[key][v] : Vec{}) - rows.dot_delta[v];
        grads[key][v] = is_hidden ? Vec{} : weight * excess;
        dot_grads[key][v] =
            is_hidden ? Vec{} : multiply_add(dot_weight, excess, weight * dot_excess);
        return is_kept ? dot_weight : Vec{};
      });
    });
  }
};

/// It walks its cell as the backward pass does, and the same sums receive the gradients' tangents.
template <class Arithmetic>
class BackwardTangentCell : BackwardCell<Arithmetic> {
  using Base = BackwardCell<Arithmetic>;
  friend Base;

 public:
  BackwardTangentCell(Arena& arena, const Sequence& s, const Functions& functions,
                      const SequenceGradients& g, const SequenceTangents& t, const Cell& cell)
      : Base(arena, s, functions, g, cell),
        t_(t),
        dot_scoring_(arena, scoring_, t, strips_.size),
        dot_v_(arena, t.dot_v, s.sizes.value),
        dot_weights_(arena.take<PerRow>(tile_keys + lanes)),
        dot_grad_scores_(arena.take<PerRow>(tile_keys + lanes)),
        dot_strips_(arena.take<StripTangents>(strips_.size)),
        dot_query_rows_(arena, strips_.size, s.sizes.key),
        dot_stage_(arena, stage_, s, functions, t, strips_.size) {}

  void run(const QueryGradients& query_sums, const KeySums& key_sums) {
    Base::walk(*this, query_sums, key_sums);
  }

 private:
  /// The ten products: S and dP as in the backward pass, Ṡ = Q̇ Kᵀ + Q K̇ᵀ and dṖ = dO V̇ᵀ, and then
  /// dV̇ += Ṗᵀ dO, dK̇ += dṠᵀ Q + dSᵀ Q̇ and dQ̇ += dṠ K + dS K̇.
  void differentiate(Index n, const KeyTile& tile, const QueryGradients& query_sums,
                     const KeySums& sums) {
    BackwardStrip& strip = strips_[n];
    const Strip& rows = strip.rows;
    const Visibility visible(s_, rows, strip.blocks, tile);
    if (visible.none()) return;
    const Scores logits(weights_, rows, visible);
    const Scores dot_p(dot_weights_, rows, visible);
    const Scores ds(grad_scores_, rows, visible);
    const Scores dot_ds(dot_grad_scores_, rows, visible);

    scoring_.score(arithmetic_, n, tile, logits);
    stage_.finish(logits, n, rows, tile, visible);
    dot_scoring_.score(arithmetic_, n, tile, dot_p);
    dot_stage_.push_forward(dot_p, n, rows, tile, visible);
    if (!are_keys_finite(tile) || !strip.is_grad_out_finite) seen_ = logits.seen_pairs();
    needs_dp() ? arithmetic_.dot(v_.whole(tile), grad_out_, n, ds) : ds.clear();
    needs_dot_dp() ? arithmetic_.dot(dot_v_.whole(tile), grad_out_, n, dot_ds) : dot_ds.clear();
    dot_strips_[n].through_softmax(strip, s_, tile, weights_, dot_p, ds.of_key, dot_ds.of_key);
    if (needs_dot_dv()) Base::add_to_values(n, tile, dot_p, sums.v);
    if (!needs_grad_scores_) return;

    dot_stage_.differentiate(ds, dot_ds, n, rows, tile, visible, cell_.table_sums);
    if (sums.k.wanted()) {
      const TileSums keys = sums.k.for_term(tile);
      arithmetic_.add_over_rows(query_rows_, n, dot_ds, keys);
      if (t_.dot_q) arithmetic_.add_over_rows(dot_query_rows_, n, ds, keys);
    }
    if (!g_.grad_q) return;
    PerRow* const queries = query_sums.for_term(n, rows);
    scoring_.k.add_weighted(arithmetic_, tile, seen_, dot_ds, splat_rows(1), queries);
    if (t_.dot_k)
      dot_scoring_.dot_k.add_weighted(arithmetic_, tile, seen_, ds, splat_rows(1), queries);
  }

  bool needs_dp() const { return needs_grad_scores_ && dot_stage_.moves_weights(); }
  bool needs_dot_dp() const { return needs_grad_scores_ && t_.dot_v; }
  bool needs_dot_dv() const { return g_.grad_v && dot_stage_.moves_weights(); }
  bool has_terms() const { return needs_dp() || needs_dot_dp() || needs_dot_dv(); }

  bool are_keys_finite(const KeyTile& tile) {
    return !g_.grad_q || (scoring_.k.whole(tile).finite() &&
                          (!t_.dot_k || dot_scoring_.dot_k.whole(tile).finite()));
  }

  /// Adds to what the backward pass has loaded of strip `n`.
  void complete_strip(Index n, const PerRow& normaliser) {
    const Strip& rows = strips_[n].rows;
    dot_stage_.prepare(n, rows);
    dot_scoring_.load_queries(n, rows);
    if (g_.grad_k && t_.dot_q) dot_query_rows_.load(n, rows, t_.dot_q, splat_rows(s_.scale));
    const PerRow dots = Base::dot_with_grad_out(n, as_constant(t_.dot_out), normaliser);
    dot_strips_[n] = {.dot_lse = rows.read(as_constant(t_.dot_lse)),
                      .dot_delta = strips_[n].delta_from(s_, {}, normaliser, dots)};
  }

  PerRow sink_terms(Index n) const {
    return dot_strips_[n].sink_terms(strips_[n], s_, t_.dot_sinks);
  }

  void expect_keys(Index kv_head, Range keys) {
    Base::expect_keys(kv_head, keys);
    dot_scoring_.expect(arithmetic_.ahead, kv_head, cell_.rows, keys);
    if (needs_dot_dp()) dot_v_.expect(arithmetic_.ahead, kv_head, keys);
  }

  void expect_rows(Index kv_head, Range rows) {
    Base::expect_rows(kv_head, rows);
    if (t_.dot_q) arithmetic_.ahead.add_group(t_.dot_q, s_, kv_head, rows, s_.sizes.key);
    arithmetic_.ahead.add_group(t_.dot_out, s_, kv_head, rows, s_.sizes.value);
  }

  int multiplied_channels() const {
    return Base::multiplied_channels() + 2 * dot_scoring_.products() * s_.sizes.key +
           (t_.dot_v ? s_.sizes.value : 0);
  }

  using Base::arithmetic_, Base::cell_, Base::g_, Base::grad_out_, Base::grad_scores_,
      Base::needs_grad_scores_, Base::query_rows_, Base::s_, Base::scoring_, Base::seen_,
      Base::stage_, Base::strips_, Base::v_, Base::weights_;

  const SequenceTangents& t_;
  ScoreTangents<Arithmetic> dot_scoring_;
  TileOperand<typename Arithmetic::Tile> dot_v_;
  PerRow* dot_weights_;      ///< Ṡ, then Ż, and then Ṗ.
  PerRow* dot_grad_scores_;  ///< dṖ, then dŻ, and then dṠ.
  StripTangents* dot_strips_;
  typename Arithmetic::Rows dot_query_rows_;
  TangentStage dot_stage_;
};

}  // namespace rapt::cpu::RAPT_ISA
