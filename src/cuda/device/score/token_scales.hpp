// The token scales of an 8-bit cache. The products take the numbers as they are stored, so K's
// scales multiply the scores and V's the weights. A variant that has none runs nothing of this
// file.
#pragma once

#include "cuda/device/layout/operands.hpp"
#include "cuda/device/score/softmax.hpp"

namespace rapt::gpu {

inline constexpr bool has_token_scales = variant::scales_keys || variant::scales_values;

/// Those of a warp's columns of one tile. Each lane reads a column's, and tells those that hold it.
class TileScales {
 public:
  /// Columns past the span's end get the scales of its last key.
  RAPT_INLINE static TileScales of(const Sequence& s, const Span& span) {
    TileScales scales;
    if constexpr (has_token_scales) {
      const Array arrays[2] = {array_at(s.call, s.call.token_scales, 0),
                               array_at(s.call, s.call.token_scales, 1)};
      const KeyRows k(s, arrays[0], s.call.key_size, s.kv_head, s.key_slot);
      const KeyRows v(s, arrays[1], s.call.value_size, s.kv_head, s.key_slot);
      RAPT_UNROLLED
      for (int n = 0; n < turns; ++n) {
        const int column = first_column_of_warp() + (n * warp_size + lane()) % warp_columns;
        // NOLINTNEXTLINE(readability-static-accessed-through-instance): only pages need it.
        const auto at = k.locate(span.row(column));
        if (variant::scales_keys) scales.of_keys_[n] = load<float>(k[at]);
        if (variant::scales_values) scales.of_values_[n] = load<float>(v[at]);
      }
    }
    return scales;
  }

  RAPT_INLINE void scale_scores(Scores& scores) const {
    if constexpr (variant::scales_keys) {
      for_each_pair_with(of_keys_, [&](Pair pair, float scale) { pair.in(scores) *= scale; });
    }
  }

  /// A weight of 0 does not stop a NaN, so pairs that are not `seen` are left as they are.
  RAPT_INLINE void scale_weights(Scores& weights, PairSet seen) const {
    if constexpr (variant::scales_values) {
      for_each_pair_with(of_values_, [&](Pair pair, float scale) {
        if (seen.has(pair)) pair.in(weights) *= scale;
      });
    }
  }

 private:
  static constexpr int turns = (warp_columns + warp_size - 1) / warp_size;

  template <class Visit>
  RAPT_INLINE static void for_each_pair_with(const float (&scales)[turns], const Visit& visit) {
    RAPT_UNROLLED
    for (int k = 0; k < held_keys; ++k) {
      const float scale =
          from_lane(scales[column_step(k) / warp_size], channel_offset(k) % warp_size);
      RAPT_UNROLLED
      for (int q = 0; q < held_queries; ++q) visit(Pair{q, k}, scale);
    }
  }

  float of_keys_[turns] = {};
  float of_values_[turns] = {};
};

/// Weights that V's scales have multiplied may have any size, but tensor cores take them as
/// float16. So each row's weights and sums of values are held in a unit of its own, which follows
/// its largest weight as softmax's reference follows the highest score.
///
/// Each `shrink` is called as OnlineSoftmax calls its own, and at most once for a tile.
class ValueUnits {
 public:
  /// For when softmax shrinks the earlier weights.
  template <class Shrink>
  RAPT_INLINE void follow(const Shrinkage& shrinkage, const Shrink& shrink) {
    if constexpr (is_needed) {
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) units_[r] *= shrinkage.of_row[r];
    } else {
      shrink(shrinkage);
    }
  }

  /// Divides the weights of `count` tiles by their units.
  template <int count, class Shrink>
  RAPT_INLINE void normalise(Scores* tiles, const Shrink& shrink) {
    if constexpr (is_needed) {
      Real largest[held_rows] = {};
      for_each_weight<count>(tiles, [&](int r, Real x) { largest[r] = fmax(largest[r], fabs(x)); });
      bool has_risen = false;
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) has_risen |= outgrows(largest[r], r);
      if (rarely(any_lane(has_risen))) shrink(raise(largest));
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) largest[r] = fast_reciprocal(units_[r]);
      for_each_weight<count>(tiles, [&](int r, Real& x) { x *= largest[r]; });
    }
  }

  /// Turns sums of values back into plain numbers.
  template <int channels>
  RAPT_INLINE void restore(Fragment<channels>& out) const {
    if constexpr (is_needed) {
      Fragment<channels>::for_each([&](int r, int c) { out.at(r, c) *= units_[r]; });
    }
  }

 private:
  static constexpr bool is_needed = variant::scales_values && variant::packs_halves;

  /// A unit that is at least this has a finite reciprocal.
  static constexpr float least = 0x1p-126F;

  /// A weight may pass its unit by this factor.
  static constexpr float headroom = 64;

  template <int count, class Visit>
  RAPT_INLINE static void for_each_weight(Scores* tiles, const Visit& visit) {
    RAPT_UNROLLED
    for (int n = 0; n < count; ++n)
      Scores::for_each([&](int r, int c) { visit(r, tiles[n].at(r, c)); });
  }

  RAPT_INLINE bool outgrows(Real weight, int r) const {
    return weight > units_[r] * headroom || units_[r] < least;
  }

  RAPT_INLINE Shrinkage raise(const Real (&largest)[held_rows]) {
    Shrinkage shrink;
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      const Real of_row = max_over_row(largest[r]);
      const Real raised = outgrows(of_row, r) ? fmax(of_row, Real{least}) : units_[r];
      shrink.of_row[r] = raised == units_[r] ? 1 : units_[r] / raised;
      units_[r] = raised;
    }
    return shrink;
  }

  Real units_[held_rows] = {};
};

}  // namespace rapt::gpu
