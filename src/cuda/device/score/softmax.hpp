// From logits to weights: with each row's exponent at hand, or online as the keys arrive.
#pragma once

#include "cuda/device/layout/pairs.hpp"
#include "cuda/device/score/exponent.hpp"
#include "cuda/device/score/state.hpp"

namespace rapt::gpu {

/// Whether any of the warp's queries has an offset that the fused exponent cannot take.
template <class ExponentAt>
RAPT_INLINE bool any_huge(const ExponentAt& exponent_at) {
  if constexpr (variant::fuses_exponent) {
    bool has_huge = false;
    RAPT_UNROLLED
    for (int q = 0; q < held_queries; ++q) has_huge |= is_huge(exponent_at(q).offset);
    return any_lane(has_huge);
  } else {
    return false;
  }
}

/// Tells whether any offset is huge in a block that owns keys. The lanes share out the tile's
/// queries, so that none holds the offsets of all its own.
template <class TermsOfColumn>
RAPT_INLINE bool any_huge_in_tile(const TermsOfColumn& terms_of) {
  bool has_huge = false;
  RAPT_UNROLLED
  for (int first = 0; first < tile_columns && variant::fuses_exponent; first += warp_size) {
    has_huge |= is_huge(terms_of(first + lane() % tile_columns).exponent.offset);
  }
  return variant::fuses_exponent && any_lane(has_huge);
}

/// `tiles` times `unit` are the logits. exponent_at(q) gives that of a thread's qth query.
template <int count, class ExponentAt>
RAPT_INLINE void exponentiate(Scores* tiles, Real unit, const ExponentAt& exponent_at,
                              bool has_huge) {
  const auto for_each_score = [&](const auto& visit) {
    RAPT_UNROLLED
    for (int n = 0; n < count; ++n)
      for_each_pair([&](Pair pair) { visit(pair, pair.in(tiles[n])); });
  };
  if constexpr (variant::fuses_exponent) {
    if (rarely(has_huge)) {
      const Real inverse = fast_reciprocal(unit);
      for_each_score([&](Pair pair, Real& x) {
        const Real offset = exponent_at(pair.q).offset;
        if (is_huge(offset)) x = (x * unit - offset_for(offset)) * inverse;
      });
    }
    for_each_score([&](Pair pair, Real& x) {
      x = fast_exp2(fma(x, unit * log2_e, exponent_at(pair.q).factor));
    });
  } else {
    Exponent<Real> row{};
    for_each_score([&](Pair pair, Real& x) {
      if (pair.k == 0) row = exponent_at(pair.q);
      x = exponential(x * unit - offset_for(row.offset)) * row.factor;
    });
  }
}

/// What each row's earlier weights are multiplied by, when its reference rises.
struct Shrinkage {
  Real of_row[held_rows];

  template <int channels>
  RAPT_INLINE void apply(Fragment<channels>& out) const {
    Fragment<channels>::for_each([&](int r, int c) { out.at(r, c) *= of_row[r]; });
  }
};

/// Softmax over keys that arrive tile by tile. Weights are relative to a reference for each row,
/// which is a maximum that the row has had. The threads of a row agree on the reference, and keep
/// their own highest score and sum, so a tile needs no exchange between them.
class OnlineSoftmax {
 public:
  RAPT_INLINE explicit OnlineSoftmax(Real unit) : unit_(unit) {
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) highest_[r] = reference_[r] = hidden();
  }

  /// Turns the scores of `count` tiles into weights. If earlier weights have shrunk, it first calls
  /// shrink(shrinkage), which must see to their sums of values.
  template <int count, class Shrink>
  RAPT_INLINE void weigh(Scores* tiles, const Shrink& shrink) {
    RAPT_UNROLLED
    for (int n = 0; n < count; ++n) {
      Scores::for_each([&](int r, int c) { highest_[r] = fmax(highest_[r], tiles[n].at(r, c)); });
    }
    bool has_risen = false;
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) has_risen |= outgrows(highest_[r] * unit_, r);
    if (rarely(any_lane(has_risen))) shrink(raise_references());
    Exponent<Real> exponents[held_rows];
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) exponents[r] = ordinary_exponent_of(reference_[r]);
    const auto exponent_at = [&](int r) { return exponents[r]; };
    const bool has_huge = any_huge(exponent_at);
    // Outside a branch, ptxas would repeat this choice for every score.
    if (rarely(has_huge)) {
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) exponents[r] = exponent_of(reference_[r]);
    }
    exponentiate<count>(tiles, unit_, exponent_at, has_huge);
    RAPT_UNROLLED
    for (int n = 0; n < count; ++n) {
      Scores::for_each([&](int r, int c) { sum_[r] += tiles[n].at(r, c); });
    }
  }

  /// For one tile, whose earlier sums are at hand.
  template <int channels>
  RAPT_INLINE void weigh(Scores& scores, Fragment<channels>& out) {
    weigh<1>(&scores, [&](const Shrinkage& shrinkage) { shrinkage.apply(out); });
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

  RAPT_INLINE Shrinkage raise_references() {
    Shrinkage shrink;
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      const Real highest = max(r);
      const Real raised = outgrows(highest, r) ? highest : reference_[r];
      shrink.of_row[r] = shrinkage(r, raised);
      sum_[r] *= shrink.of_row[r];
      reference_[r] = raised;
    }
    return shrink;
  }

  Real unit_;
  Real highest_[held_rows];
  Real reference_[held_rows];
  Real sum_[held_rows] = {};
};

}  // namespace rapt::gpu
