// The score stage: from q·k to the logit that softmax sees, dropout, and the way back.
#pragma once

#include "cuda/device/score/gradient_sums.hpp"
#include "cuda/device/score/softcap.hpp"
#include "cuda/device/score/softmax.hpp"
#include "cuda/device/score/visibility.hpp"
#include "portable/dropout.hpp"

namespace rapt::gpu {

class ScoreStage {
 public:
  /// Whether a score may come out as -inf, which hides a pair even in a full tile.
  static constexpr bool scores_may_hide = variant::biases > 0 || variant::has_score_function;

  /// What the way back needs.
  struct Tape {
    PairSet seen;
    PairSet dropped;
    Scores factors;   ///< What dP - delta is multiplied by: the weights before dropout.
    Scores squashed;  ///< The tanh of the cap.
    Scores function_inputs;
  };

  RAPT_INLINE explicit ScoreStage(const Sequence& s)
      : s_(s),
        call_(s.call),
        scale_(static_cast<Real>(call_.scale * scale_of(call_.k_scale, s.kv_head))),
        unit_(defers_factor && is_ordinary(factor()) ? factor() : 1),
        seed_(variant::has_dropout ? seed_of(call_) : 0) {}

  /// What q·k is multiplied by.
  RAPT_INLINE Real scale() const { return scale_; }

  /// What finished scores are still to be multiplied by. It is positive, so they have the order of
  /// their logits.
  RAPT_INLINE Real unit() const { return defers_factor ? unit_ : 1; }

  /// Whether `finish` leaves a full tile as it is.
  RAPT_INLINE bool passes_full_tiles() const {
    return defers_factor && !variant::has_softcap && unit_ == factor();
  }

  /// Reads what the heads of this cell's queries need. They are those of all the block's cells, or
  /// of all with one head.
  RAPT_INLINE void start(const Cell& cell) {
    RAPT_UNROLLED
    for (int q = 0; q < held_heads; ++q) {
      const int head = cell.query(q).head;
      if (variant::has_alibi && s_.health == Health::sound) {
        slopes_[q] = read_float(s_.element(call_.alibi, head), call_.alibi.type);
      }
      head_hashes_[q] = head_hash(seed_, s_.number, head);
    }
  }

  /// Turns products into logits, but for `unit`. Returns the pairs that are seen.
  RAPT_INLINE PairSet finish(Scores& scores, const Cell& cell) {
    Tape unused;
    return finish(scores, cell, unused);
  }

  /// The scale of the weights that are kept is left to the output.
  RAPT_INLINE void drop(Scores& weights, const Cell& cell) const {
    for_each_pair([&](Pair pair) {
      if (!is_kept(cell, pair)) pair.in(weights) = 0;
    });
  }

  /// Turns products into the weights that dropout keeps. The others are 0 even in a row of NaN.
  template <class ExponentAt>
  RAPT_INLINE PairSet weigh(Scores& scores, const Cell& cell, const ExponentAt& exponent_at) {
    const PairSet seen = finish(scores, cell);
    exponentiate<1>(&scores, unit(), exponent_at, any_huge(exponent_at));
    if (may_hide(cell)) hide(scores, seen, 0);
    drop(scores, cell);
    return seen;
  }

  /// Turns Q·Kᵀ into the weights that dropout keeps. `has_huge` is as any_huge would find it.
  template <class TermsAt>
  RAPT_INLINE Tape recompute(Scores& weights, const Cell& cell, const TermsAt& terms_at,
                             bool has_huge) {
    Tape tape;
    tape.seen = finish(weights, cell, tape);
    exponentiate<1>(&weights, unit(), [&](int q) { return terms_at(q).exponent; }, has_huge);
    if (may_hide(cell)) hide(weights, tape.seen, 0);
    for_each_pair([&](Pair pair) {
      pair.in(tape.factors) = pair.in(weights);
      if (folds_softcap) pair.in(tape.factors) *= slope_of_cap(pair.in(tape.squashed));
      const bool is_dropped = !is_kept(cell, pair);
      tape.dropped.add(pair, is_dropped);
      if (is_dropped) pair.in(weights) = 0;
    });
    return tape;
  }

  /// Turns dO·Vᵀ into the gradient of scale · Q·Kᵀ. The blocks that are `in_charge` also add to the
  /// gradients of biases and tables.
  template <class TermsAt>
  RAPT_INLINE void differentiate(Scores& d_scores, const Cell& cell, const TermsAt& terms_at,
                                 Tape& tape, bool in_charge) {
    through_softmax(d_scores, cell, [&](int q) { return terms_at(q).delta; }, tape);
    for_each_pair([&](Pair pair) {
      Real& gradient = pair.in(d_scores);
      gradient = through_function(gradient, cell, pair, tape, in_charge);
      if (in_charge && tape.seen.has(pair)) add_to_biases(call_, gradient, cell, pair);
      gradient = through_cap(gradient, pair, tape);
    });
  }

  /// Ends the work of a block that was in charge.
  RAPT_INLINE void flush_gradients() const { table_sums_.flush(); }

 private:
  /// Its derivative in forward mode is made of the same steps.
  friend class TangentStage;

  /// Turns dO·Vᵀ into the gradient of the logits.
  template <class DeltaAt>
  RAPT_INLINE void through_softmax(Scores& d_scores, const Cell& cell, const DeltaAt& delta_at,
                                   Tape& tape) const {
    Real delta = 0;
    for_each_pair([&](Pair pair) {
      if (pair.k == 0) delta = delta_at(pair.q);
      Real& gradient = pair.in(d_scores);
      if (variant::has_dropout)
        gradient *= tape.dropped.has(pair) ? 0 : value_of(call_.dropout_scale);
      gradient = (gradient - delta) * pair.in(tape.factors);
    });
    // A hidden pair has a weight of 0, which would not stop a NaN of its row or its value.
    if (may_hide(cell)) hide(d_scores, tape.seen, 0);
  }

  RAPT_INLINE Real through_function(Real gradient, const Cell& cell, Pair pair, Tape& tape,
                                    bool in_charge) {
    if constexpr (!variant::has_score_function) return gradient;
    return score_derivative(call_.arguments, cell.point(pair), pair.in(tape.function_inputs),
                            gradient, in_charge, table_sums_);
  }

  RAPT_INLINE static Real through_cap(Real gradient, Pair pair, Tape& tape) {
    // The tanh of a hidden key may be NaN.
    if (variant::has_softcap && !folds_softcap && gradient != 0) {
      gradient *= slope_of_cap(pair.in(tape.squashed));
    }
    return gradient;
  }

  static constexpr int held_heads =
      variant::owns_keys || variant::has_chosen_rows ? 1 : held_queries;

  /// If nothing is added to the scores, a fused exponent multiplies them at no cost.
  static constexpr bool defers_factor =
      variant::fuses_exponent && !variant::has_alibi && !scores_may_hide;

  /// If nothing comes between the cap and softmax, the cap's slope goes into the tape's factors,
  /// and the tanh needs no registers while dP does.
  static constexpr bool folds_softcap =
      variant::has_softcap && !scores_may_hide && !variant::has_tangents;

  RAPT_INLINE static Real slope_of_cap(Real squashed) { return fma(-squashed, squashed, Real{1}); }

  /// Whether it is positive, and far from where the fused exponent would overflow or underflow.
  RAPT_INLINE static bool is_ordinary(Real factor) { return factor > 0x1p-40F && factor < 0x1p40F; }

  /// What the products, or else their tanh, are multiplied by.
  RAPT_INLINE Real factor() const {
    return variant::has_softcap ? value_of(call_.softcap) : scale_;
  }

  RAPT_INLINE static bool may_hide(const Cell& cell) {
    return scores_may_hide || rarely(cell.is_partial);
  }

  RAPT_INLINE static void hide(Scores& scores, PairSet seen, Real blank) {
    for_each_pair([&](Pair pair) {
      if (!seen.has(pair)) pair.in(scores) = blank;
    });
  }

  RAPT_INLINE static std::uint64_t seed_of(const Call& call) {
    const Array& array = call.seed_array;
    if (array.data == nullptr) return call.seed;
    return read_integer(array.data, array.type == Element::u64 ? Element::i64 : array.type);
  }

  /// A full tile of plain scores passes through untouched.
  RAPT_INLINE PairSet finish(Scores& scores, const Cell& cell, Tape& tape) {
    if constexpr (variant::has_softcap) {
      squash(scores, scale_ * value_of(call_.inverse_softcap));
      tape.squashed = scores;
    }
    if (!defers_factor || rarely(unit_ != factor())) {
      for_each_pair([&](Pair pair) { pair.in(scores) *= factor(); });
    }
    // Only the terms that read arrays must know beforehand which pairs are seen.
    VisiblePairs pairs{PairSet::all(), {}};
    if (scores_may_hide && rarely(cell.is_partial)) pairs = visible_pairs(cell);
    if constexpr (variant::has_alibi) add_alibi(scores, cell);
    RAPT_UNROLLED
    for (int n = 0; n < variant::biases; ++n) add_bias(scores, cell, n, pairs.seen);

    PairSet faulty;
    if constexpr (variant::has_score_function) {
      tape.function_inputs = scores;
      for_each_pair([&](Pair pair) {
        const Answer<Real> answer =
            score_function(call_.arguments, cell.point(pair), pair.in(scores));
        faulty.add(pair, answer.is_faulty && pairs.seen.has(pair));
        pair.in(scores) = answer.is_faulty ? not_a_number() : answer.value;
      });
      report_fault(FaultKind::score_function, cell, faulty, variant::score_reads_tables);
    }
    if (rarely(cell.is_partial)) {
      if (!scores_may_hide) pairs = visible_pairs(cell);
      hide(scores, pairs.seen, hidden());
      if (variant::mask_may_fault && !pairs.faulty.empty()) {
        for_each_pair([&](Pair pair) {
          if (pairs.faulty.has(pair)) pair.in(scores) = not_a_number();
        });
        report_fault(FaultKind::mask_function, cell, pairs.faulty, variant::mask_reads_tables);
      }
    }
    if constexpr (scores_may_hide) {
      for_each_pair([&](Pair pair) { pairs.seen.remove(pair, pair.in(scores) == hidden()); });
    }
    return pairs.seen;
  }

  RAPT_INLINE void add_alibi(Scores& scores, const Cell& cell) const {
    for_each_pair([&](Pair pair) {
      const Index lead = s_.diagonal(cell.query(pair.q).token) - cell.first_key;
      const Real distance = static_cast<Real>(lead) - static_cast<Real>(Cell::key_offset(pair.k));
      pair.in(scores) = fma(-slopes_[pair.q % held_heads], fabs(distance), pair.in(scores));
    });
  }

  /// The cell's part of the nth bias, or of an array like it. Only what is `seen` need exist.
  RAPT_INLINE static Scores read_bias(const Array& array, const Cell& cell, int n, PairSet seen) {
    const Element type = type_in(variant::bias_types, n);
    Scores bias;
    if (cell.is_partial || array.column_stride != size_of(type)) {
      for_each_pair([&](Pair pair) {
        pair.in(bias) = seen.has(pair) ? read_float(cell.element(array, pair), type) : 0;
      });
    } else {
      // One address serves all of a query's keys.
      const char* const corner = cell.element(array, {0, 0});
      for_each_pair([&](Pair pair) {
        const char* const first = variant::owns_keys
                                      ? corner + column_step(pair.q) * array.row_stride
                                      : cell.element(array, {pair.q, 0});
        pair.in(bias) = read_float(first + Index{Cell::key_step(pair.k)} * size_of(type), type);
      });
    }
    return bias;
  }

  RAPT_INLINE void add_bias(Scores& scores, const Cell& cell, int n, PairSet seen) const {
    Scores bias = read_bias(call_.biases[n], cell, n, seen);
    // A bias of -inf hides as a mask does, so it too leaves no NaN behind.
    for_each_pair([&](Pair pair) {
      Real& x = pair.in(scores);
      x = pair.in(bias) == hidden() || x == hidden() ? hidden() : x + pair.in(bias);
    });
  }

  RAPT_INLINE bool is_kept(const Cell& cell, Pair pair) const {
    if (!variant::has_dropout) return true;
    const Index position = s_.first_position + cell.query(pair.q).token;
    const std::uint64_t row = absorb(head_hashes_[pair.q % held_heads], position);
    return draw(static_cast<std::uint32_t>(row), static_cast<std::uint32_t>(row >> 32),
                key_hash(seed_, s_.key_number(cell.key(pair.k)))) >= call_.dropout_threshold;
  }

  /// A thread reports once, since the record lies across the bus.
  RAPT_INLINE void report_fault(FaultKind kind, const Cell& cell, PairSet faulty,
                                bool reads_tables) {
    if (faulty.empty() || has_reported_) return;
    const Point at = cell.point(faulty.first());
    report(call_, kind, at.b, at.h, at.p, at.j, Index{reads_tables});
    has_reported_ = true;
  }

  const Sequence& s_;
  const Call& call_;
  Real scale_;
  Real unit_;
  std::uint64_t seed_;
  Real slopes_[held_heads] = {};
  std::uint64_t head_hashes_[held_heads] = {};
  TableSums table_sums_{call_};
  bool has_reported_ = false;
};

}  // namespace rapt::gpu
