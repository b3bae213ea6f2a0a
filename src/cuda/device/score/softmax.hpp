// From logits to weights: with each row's exponent at hand, or online as the keys arrive.
#pragma once

#include "cuda/device/layout/pairs.hpp"
#include "cuda/device/score/exponent.hpp"
#include "cuda/device/score/state.hpp"

namespace rapt::gpu {

/// `scores` times `unit` are the logits. exponent_at(q) gives that of a thread's qth query.
template <class ExponentAt>
RAPT_INLINE void exponentiate(Scores& scores, Real unit, const ExponentAt& exponent_at) {
  if constexpr (variant::fuses_exponent) {
    const auto is_huge = [&](int q) { return fabs(exponent_at(q).offset) >= huge_offset; };
    Real shifts[held_queries];
    bool has_huge = false;
    RAPT_UNROLLED
    for (int q = 0; q < held_queries; ++q) {
      shifts[q] = fma(-exponent_at(q).offset, Real{log2_e}, exponent_at(q).factor);
      has_huge |= is_huge(q);
    }
    if (rarely(any_lane(has_huge))) {
      const Real inverse = fast_reciprocal(unit);
      for_each_pair([&](Pair pair) {
        if (!is_huge(pair.q)) return;
        Real& x = pair.in(scores);
        x = (x * unit - offset_for(exponent_at(pair.q).offset)) * inverse;
        shifts[pair.q] = exponent_at(pair.q).factor;
      });
    }
    for_each_pair([&](Pair pair) {
      pair.in(scores) = fast_exp2(fma(pair.in(scores), unit * log2_e, shifts[pair.q]));
    });
  } else {
    Exponent<Real> row{};
    for_each_pair([&](Pair pair) {
      if (pair.k == 0) row = exponent_at(pair.q);
      pair.in(scores) = exponential(pair.in(scores) * unit - offset_for(row.offset)) * row.factor;
    });
  }
}

/// Softmax over keys that arrive tile by tile. Weights are relative to a reference for each row,
/// which is a maximum that the row has had. The threads of a row agree on the reference, and keep
/// their own highest score and sum, so a tile needs no exchange between them.
class OnlineSoftmax {
 public:
  RAPT_INLINE explicit OnlineSoftmax(Real unit) : unit_(unit) {
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) highest_[r] = reference_[r] = hidden();
  }

  /// Turns scores into weights, and shrinks `out` as all earlier weights have shrunk.
  template <int channels>
  RAPT_INLINE void weigh(Scores& scores, Fragment<channels>& out) {
    Scores::for_each([&](int r, int c) { highest_[r] = fmax(highest_[r], scores.at(r, c)); });
    bool has_risen = false;
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) has_risen |= outgrows(highest_[r] * unit_, r);
    if (rarely(any_lane(has_risen))) raise_references(out);
    exponentiate(scores, unit_, [&](int r) { return exponent_of(reference_[r]); });
    Scores::for_each([&](int r, int c) { sum_[r] += scores.at(r, c); });
  }

  /// What makes a row's weights, and its sums of values, relative to its maximum.
  RAPT_INLINE Real correction(int r) const { return shrinkage(r, max(r)); }
  RAPT_INLINE RowWeight weight(int r) const {
    return {max(r), sum_over_row(sum_[r]) * correction(r)};
  }

 private:
  /// A logit may pass the reference by this much. After a row's first tile it seldom does.
  static constexpr Real headroom = variant::fuses_exponent ? 2 : 0;

  RAPT_INLINE Real max(int r) const { return max_over_row(highest_[r]) * unit_; }
  RAPT_INLINE bool outgrows(Real logit, int r) const { return logit - reference_[r] > headroom; }
  RAPT_INLINE Real shrinkage(int r, Real to) const {
    return to == reference_[r] ? 1 : exponential(reference_[r] - to);
  }

  template <int channels>
  RAPT_INLINE void raise_references(Fragment<channels>& out) {
    Real shrink[held_rows];
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      const Real highest = max(r);
      const Real raised = outgrows(highest, r) ? highest : reference_[r];
      shrink[r] = shrinkage(r, raised);
      sum_[r] *= shrink[r];
      reference_[r] = raised;
    }
    Fragment<channels>::for_each([&](int r, int c) { out.at(r, c) *= shrink[r]; });
  }

  Real unit_;
  Real highest_[held_rows];
  Real reference_[held_rows];
  Real sum_[held_rows] = {};
};

}  // namespace rapt::gpu
