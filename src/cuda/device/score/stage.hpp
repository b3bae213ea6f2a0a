// The score stage: from q·k to the logit that softmax sees, dropout, and the way back.
#pragma once

#include "cuda/device/score/gradient_sums.hpp"
#include "cuda/device/score/visibility.hpp"
#include "portable/dropout.hpp"

namespace rapt::gpu {

/// Whether a product with values may meet a column within the band that is hidden from every row.
inline constexpr bool may_hide_columns =
    has_values && (variant::has_masks || variant::biases > 0 || variant::has_score_function);

class ScoreStage {
 public:
  RAPT_INLINE explicit ScoreStage(const Sequence& s)
      : s_(s),
        call_(s.call),
        scale_(static_cast<Real>(call_.scale * scale_of(call_.k_scale, s.kv_head))),
        seed_(variant::has_dropout ? seed_of(call_) : 0) {}

  /// What q·k is multiplied by.
  RAPT_INLINE Real scale() const { return scale_; }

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

  /// Turns products into logits. Returns the columns that some row of the warp sees.
  RAPT_INLINE ColumnSet finish(Scores& scores, const Cell& cell) {
    VisiblePairs pairs = visible_pairs(cell);
    PairSet faulty;
    for_each_pair([&](Pair pair) {
      Real& x = scores.at(pair.row(), pair.column());
      x = logit(before_function(x, cell, pair, pairs).score, cell, pair, pairs, faulty);
    });
    if (cell.is_partial) {
      for_each_pair([&](Pair pair) {
        if (!pairs.seen.has(pair)) scores.at(pair.row(), pair.column()) = hidden();
      });
    }
    report_faults(cell, pairs.faulty, faulty);
    ColumnSet seen = 0;
    for_each_pair([&](Pair pair) {
      seen |= ColumnSet{scores.at(pair.row(), pair.column()) != hidden()} << pair.column();
    });
    return may_hide_columns ? union_over_rows(seen) : all_columns;
  }

  /// The survivors' scale is left to the output.
  RAPT_INLINE void drop(Scores& weights, const Cell& cell) const {
    for_each_pair([&](Pair pair) {
      if (!survives(cell, pair)) weights.at(pair.row(), pair.column()) = 0;
    });
  }

  /// Turns products into the weights that survive. The others are 0 even in a row of NaN.
  template <class TermsOf>
  RAPT_INLINE void weigh(Scores& scores, const Cell& cell, const TermsOf& terms_of) {
    finish(scores, cell);
    RowTerms<Real> row{};
    for_each_pair([&](Pair pair) {
      if (pair.k == 0) row = terms_of(pair.q);
      Real& x = scores.at(pair.row(), pair.column());
      const Real weight = exponential(x - row.offset) * row.normaliser;
      x = x != hidden() && survives(cell, pair) ? weight : 0;
    });
  }

  /// Turns Q·Kᵀ into the weights that survive, and dO·Vᵀ into the gradient of scale · Q·Kᵀ. The
  /// blocks that are `in_charge` also add to the gradients of biases and tables.
  template <class TermsOf>
  RAPT_INLINE ColumnSet differentiate(Scores& weights, Scores& d_scores, const Cell& cell,
                                      const TermsOf& terms_of, bool in_charge) {
    const VisiblePairs pairs = visible_pairs(cell);
    PairSet faulty;
    ColumnSet seen = 0;
    RowTerms<Real> row{};
    for_each_pair([&](Pair pair) {
      if (pair.k == 0) row = terms_of(pair.q);
      Real& score = weights.at(pair.row(), pair.column());
      Real& gradient = d_scores.at(pair.row(), pair.column());
      const Plain plain = before_function(score, cell, pair, pairs);
      const Real x = logit(plain.score, cell, pair, pairs, faulty);
      const bool is_seen = pairs.seen.has(pair) && x != hidden();
      const bool is_kept = survives(cell, pair);

      const Real weight = exponential(x - row.offset) * row.normaliser;
      if (variant::has_dropout) gradient *= is_kept ? value_of(call_.dropout_scale) : 0;
      gradient = is_seen ? weight * (gradient - row.delta) : 0;
      if constexpr (variant::has_score_function) {
        gradient = score_derivative(call_.words, cell.point(pair), plain.score, gradient, in_charge,
                                    table_sums_);
      }
      if (in_charge && is_seen) add_to_biases(call_, gradient, cell, pair);
      // A hidden key's slope may be NaN.
      if (variant::has_softcap && gradient != 0) gradient *= plain.slope;
      score = is_seen && is_kept ? weight : 0;
      seen |= ColumnSet{is_seen} << pair.column();
    });
    report_faults(cell, pairs.faulty, faulty);
    return may_hide_columns ? union_over_rows(seen) : all_columns;
  }

  /// Ends the work of a block that was in charge.
  RAPT_INLINE void flush_gradients() const { table_sums_.flush(); }

 private:
  static constexpr int held_heads =
      variant::owns_keys || variant::has_chosen_rows ? 1 : held_queries;

  /// What a score function is given.
  struct Plain {
    Real score;
    Real slope;  ///< Of the cap.
  };

  RAPT_INLINE static std::uint64_t seed_of(const Call& call) {
    const Array& array = call.seed_array;
    if (array.data == nullptr) return call.seed;
    return read_integer(array.data, array.type == Element::u64 ? Element::i64 : array.type);
  }

  RAPT_INLINE Plain before_function(Real product, const Cell& cell, Pair pair,
                                    const VisiblePairs& pairs) const {
    Plain plain{product * scale_, 1};
    Real& x = plain.score;
    if constexpr (variant::has_softcap) {
      const Real squashed = tanh(x * value_of(call_.inverse_softcap));
      x = value_of(call_.softcap) * squashed;
      plain.slope = fma(-squashed, squashed, Real{1});
    }
    if constexpr (variant::has_alibi) {
      const Index lead = s_.diagonal(cell.query(pair.q).token) - cell.first_key;
      const Real distance = static_cast<Real>(lead) - static_cast<Real>(Cell::key_offset(pair.k));
      x = fma(-slopes_[pair.q % held_heads], fabs(distance), x);
    }
    // A bias of -inf hides as a mask does, so it too leaves no NaN behind.
    RAPT_UNROLLED
    for (int n = 0; n < variant::biases; ++n) {
      const char* const entry = cell.element(call_.biases[n], pair);
      const Real bias =
          pairs.seen.has(pair) ? read_float(entry, type_in(variant::bias_types, n)) : 0;
      x = bias == hidden() || x == hidden() ? hidden() : x + bias;
    }
    return plain;
  }

  /// A function's fault makes it NaN.
  RAPT_INLINE Real logit(Real score, const Cell& cell, Pair pair, const VisiblePairs& pairs,
                         PairSet& faulty) const {
    if constexpr (variant::has_score_function) {
      const Answer<Real> answer = score_function(call_.words, cell.point(pair), score);
      faulty.add(pair, answer.is_faulty && pairs.seen.has(pair));
      score = answer.is_faulty ? not_a_number() : answer.value;
    }
    return variant::mask_may_fault && pairs.faulty.has(pair) ? not_a_number() : score;
  }

  RAPT_INLINE bool survives(const Cell& cell, Pair pair) const {
    if (!variant::has_dropout) return true;
    const Index position = s_.first_position + cell.query(pair.q).token;
    const std::uint64_t row = absorb(head_hashes_[pair.q % held_heads], position);
    return draw(static_cast<std::uint32_t>(row), static_cast<std::uint32_t>(row >> 32),
                key_hash(seed_, s_.key_number(cell.key(pair.k)))) >= call_.dropout_threshold;
  }

  /// A thread reports once, since the record lies across the bus.
  RAPT_INLINE void report_faults(const Cell& cell, PairSet of_mask, PairSet of_score) {
    const bool is_mask = variant::mask_may_fault && !of_mask.empty();
    if ((!is_mask && of_score.empty()) || has_reported_) return;
    const Point at = cell.point((is_mask ? of_mask : of_score).first());
    report(call_, is_mask ? FaultKind::mask_function : FaultKind::score_function, at.b, at.h, at.p,
           at.j, Index{is_mask ? variant::mask_reads_tables : variant::score_reads_tables});
    has_reported_ = true;
  }

  const Sequence& s_;
  const Call& call_;
  Real scale_;
  std::uint64_t seed_;
  Real slopes_[held_heads] = {};
  std::uint64_t head_hashes_[held_heads] = {};
  TableSums table_sums_{call_};
  bool has_reported_ = false;
};

}  // namespace rapt::gpu
