// The score stage on dual numbers. core/tangent.hpp has the formulas.
//
// The values take the stage's own steps. Its way back is linear in the gradient, so the gradient's
// tangent takes the same steps, and gains a term wherever the slope of one moves.
#pragma once

#include "cuda/device/tangent/dual.hpp"

namespace rapt::gpu {

class TangentStage : public ScoreStage {
 public:
  struct Tape : ScoreStage::Tape {
    Scores rates;  ///< Ż - l̇se, which is Ṗ / P. It is 0 for a hidden pair.
    Scores bends;  ///< The tangent of the cap's slope, over that slope.
    Scores dot_function_inputs;
  };

  RAPT_INLINE explicit TangentStage(const Sequence& s) : ScoreStage(s) {}

  /// Turns Q·Kᵀ into the weights that dropout keeps.
  template <class TermsAt>
  RAPT_INLINE Tape recompute(Dual<Scores>& weights, const Cell& cell, const TermsAt& terms_at,
                             bool has_huge) {
    Tape tape{
        ScoreStage::recompute(weights.value, cell, terms_at, has_huge), weights.tangent, {}, {}};
    push_forward(tape.rates, cell, tape);
    Real dot_lse = 0;
    for_each_pair([&](Pair pair) {
      if (pair.k == 0) dot_lse = terms_at(pair.q).dot_lse;
      pair.in(tape.rates) -= dot_lse;
    });
    // A hidden pair has a weight of 0, which would not stop a NaN of its row or its key.
    if (may_hide(cell)) hide(tape.rates, tape.seen, 0);
    for_each_pair([&](Pair pair) {
      pair.in(weights.tangent) = pair.in(weights.value) * pair.in(tape.rates);
    });
    return tape;
  }

  /// Turns dO·Vᵀ into the gradient of scale · Q·Kᵀ. The blocks that are `in_charge` also add to the
  /// tangents of the gradients of biases and tables.
  template <class TermsAt>
  RAPT_INLINE void differentiate(Dual<Scores>& d_scores, const Cell& cell, const TermsAt& terms_at,
                                 Tape& tape, bool in_charge) {
    through_softmax(d_scores.value, cell, [&](int q) { return terms_at(q).delta; }, tape);
    through_softmax(d_scores.tangent, cell, [&](int q) { return terms_at(q).dot_delta; }, tape);
    for_each_pair([&](Pair pair) {
      Real& gradient = pair.in(d_scores.value);
      Real& tangent = pair.in(d_scores.tangent);
      tangent = fma(gradient, pair.in(tape.rates), tangent);

      if constexpr (variant::has_score_function) {
        tangent = through_function(tangent, cell, pair, tape, in_charge);
        tangent += through_linearisation(gradient, cell, pair, tape, in_charge);
        gradient = through_function(gradient, cell, pair, tape, false);
      }
      if (in_charge && tape.seen.has(pair)) add_to_biases(call_, tangent, cell, pair);

      if (variant::has_softcap && moves_products) {
        tangent += arithmetic::chain(gradient, pair.in(tape.bends));
      }
      tangent = through_cap(tangent, pair, tape);
      gradient = through_cap(gradient, pair, tape);
    });
  }

 private:
  static constexpr bool moves_products = variant::moves_queries || variant::moves_keys;
  static constexpr bool moves_function_inputs = moves_products || variant::moving_biases != 0;

  /// Turns the tangents of the products into those of the logits. ALiBi does not move.
  RAPT_INLINE void push_forward(Scores& tangents, const Cell& cell, Tape& tape) const {
    if constexpr (moves_products) {
      for_each_pair([&](Pair pair) {
        Real& tangent = pair.in(tangents);
        tangent *= scale_;
        if constexpr (variant::has_softcap) {
          const Real squashed = pair.in(tape.squashed);
          pair.in(tape.bends) = -2 * value_of(call_.inverse_softcap) * squashed * tangent;
          tangent *= slope_of_cap(squashed);
        }
      });
    }
    RAPT_UNROLLED
    for (int n = 0; n < variant::biases; ++n) {
      if ((variant::moving_biases >> n & 1) == 0) continue;
      Scores bias = read_bias(tangents_of(call_).biases[n], cell, n, tape.seen);
      for_each_pair([&](Pair pair) { pair.in(tangents) += pair.in(bias); });
    }
    if constexpr (variant::has_score_function) {
      for_each_pair([&](Pair pair) {
        const Point at = cell.point(pair);
        const Real input = pair.in(tape.function_inputs);
        // What a bias has hidden stays at -inf, even if the function shows it again.
        const Real moved = moves_function_inputs && input != hidden() ? pair.in(tangents) : 0;
        pair.in(tape.dot_function_inputs) = moved;
        pair.in(tangents) =
            arithmetic::chain(moved, slope::score_function(call_.arguments, at, input).value);
        if constexpr (variant::has_drift) {
          pair.in(tangents) += drift::score_function(call_.arguments, at, input).value;
        }
      });
    }
  }

  /// Takes the logit's gradient back through the logit's tangent, to the function's input and its
  /// tables. As second derivatives commute, that is how their gradients move while it stands still.
  RAPT_INLINE Real through_linearisation(Real gradient, const Cell& cell, Pair pair, Tape& tape,
                                         bool in_charge) {
    const Point at = cell.point(pair);
    const Real input = pair.in(tape.function_inputs);
    Real tangent = 0;
    if constexpr (moves_function_inputs) {
      const Real of_slope = arithmetic::chain(gradient, pair.in(tape.dot_function_inputs));
      tangent =
          slope::score_derivative(call_.arguments, at, input, of_slope, in_charge, table_sums_);
    }
    if constexpr (variant::has_drift) {
      tangent +=
          drift::score_derivative(call_.arguments, at, input, gradient, in_charge, table_sums_);
    }
    return tangent;
  }
};

}  // namespace rapt::gpu
