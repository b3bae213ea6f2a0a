// The forward-mode derivative of the score stage, in both of its directions.
#pragma once

#include "cpu/kernel/score/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// It works at the point where `stage` last finished some scores. Its results at hidden pairs may
/// be anything, unless they follow from a gradient, which is zero there.
class TangentStage {
 public:
  TangentStage(Arena& arena, ScoreStage& stage, const Sequence& s, const Functions& functions,
               const SequenceTangents& t, Index strips)
      : stage_(stage),
        s_(s),
        t_(t),
        slope_(arena, s, functions.slope, strips),
        drift_(arena, s, functions.drift, strips),
        slope_derivative_(arena, s, functions.slope_derivative, strips),
        drift_derivative_(arena, s, functions.drift_derivative, strips),
        cap_bends_(arena.take<PerRow>(tile_keys)),
        dot_inputs_(arena.take<PerRow>(tile_keys)),
        slopes_(arena.take<PerRow>(tile_keys)),
        terms_(arena.take<PerRow>(tile_keys + lanes)),
        moves_logits_(t.dot_q || t.dot_k || drift_) {
    for (int n = 0; n < s.bias_count; ++n) moves_logits_ |= static_cast<bool>(t.dot_biases[n]);
  }

  bool moves_logits() const { return moves_logits_; }
  bool moves_weights() const { return moves_logits_ || t_.dot_sinks; }

  [[gnu::noinline]] void prepare(Index n, const Strip& strip) {
    slope_.prepare(n, strip);
    drift_.prepare(n, strip);
    slope_derivative_.prepare(n, strip);
    drift_derivative_.prepare(n, strip);
  }

  /// Turns the tangents of scale · q·k into those of the logits.
  [[gnu::noinline]] void push_forward(const Scores& dots, Index n, const Strip& strip,
                                      const KeyTile& tile, const Visibility& visible) {
    if (!moves_logits_) return;
    if (s_.softcap != 0) {
      const auto by = static_cast<Real>(-2 / s_.softcap);
      dots.update([by, squashed = stage_.squashed(), bends = cap_bends_](int key, int v, Vec x) {
        bends[key][v] = x * squashed[key][v] * by;
        return x * cap_slope(squashed[key][v]);
      });
    }
    for (const Slice& bias : Span<const Slice>{t_.dot_biases, s_.bias_count}) {
      if (!bias) continue;
      strip.read_columns(bias, tile.first + dots.keys.begin, dots.keys.size(), splat_rows(1),
                         terms_ + dots.keys.begin);
      add_terms_to(dots);
    }
    if (!slope_) return;

    slope_.run(n, {strip, tile, visible, stage_.inputs(), slopes_, nullptr});
    dots.update([slopes = slopes_, kept = dot_inputs_](int key, int v, Vec x) {
      kept[key][v] = x;
      return slopes[key][v] == 0 ? Vec{} : chain(x, slopes[key][v]);
    });
    if (!drift_) return;
    drift_.run(n, {strip, tile, visible, stage_.inputs(), terms_, nullptr});
    add_terms_to(dots);
  }

  /// The tangent of ScoreStage::differentiate, after `push_forward`. The tables and the biases
  /// receive their gradients' tangents. `grads` is used only if the logits move.
  [[gnu::noinline]] void differentiate(const Scores& grads, const Scores& dot_grads, Index n,
                                       const Strip& strip, const KeyTile& tile,
                                       const Visibility& visible, double* table_sums) {
    if (!moves_logits_) {
      stage_.differentiate(dot_grads, n, strip, tile, visible, table_sums);
      return;
    }
    if (slope_) {
      stage_.back_through_function(dot_grads, n, strip, tile, visible, table_sums);
      // The logit's tangent is slope · (the input's tangent) + drift. Partial derivatives commute,
      // so what is still missing is the gradient of that, weighted with `grads`.
      const Pairs pairs{strip, tile, visible, stage_.inputs(), terms_, table_sums};
      if (slope_derivative_) {
        grads.update([terms = terms_, dots = dot_inputs_](int key, int v, Vec g) {
          terms[key][v] = chain(g, dots[key][v]);
          return g;
        });
        slope_derivative_.run(n, pairs);
        add_terms_to(dot_grads);
      }
      if (drift_derivative_) {
        grads.copy_to(terms_);
        drift_derivative_.run(n, pairs);
        add_terms_to(dot_grads);
      }
      grads.update([slopes = slopes_](int key, int v, Vec g) { return chain(g, slopes[key][v]); });
    }
    stage_.give_to_biases(dot_grads, strip, tile);
    if (s_.softcap == 0) return;
    dot_grads.update([of_key = grads.of_key, bends = cap_bends_](int key, int v, Vec x) {
      return x + chain(of_key[key][v], bends[key][v]);
    });
    stage_.back_through_cap(dot_grads);
    stage_.back_through_cap(grads);
  }

 private:
  [[gnu::noinline]] void add_terms_to(const Scores& sums) const {
    sums.update([terms = terms_](int key, int v, Vec x) { return x + terms[key][v]; });
  }

  ScoreStage& stage_;
  const Sequence& s_;
  const SequenceTangents& t_;
  Interpreter slope_;
  Interpreter drift_;
  Interpreter slope_derivative_;
  Interpreter drift_derivative_;
  PerRow* cap_bends_;   ///< The tangents of the softcap's slopes, as shares of those.
  PerRow* dot_inputs_;  ///< The tangents of the scores that the function was given.
  PerRow* slopes_;      ///< The function's.
  PerRow* terms_;       ///< With room for a whole square from any key on.
  bool moves_logits_;
};

}  // namespace rapt::cpu::RAPT_ISA
