// The tiles that a block meets, in order and without the hidden ones.
#pragma once

#include "cuda/device/layout/operands.hpp"
#include "cuda/device/score/visibility.hpp"

namespace rapt::gpu {

struct Tile {
  int first = -1;
  bool is_partial = false;

  constexpr explicit operator bool() const { return first >= 0; }
};

constexpr Range all_keys() { return {0, max_count}; }

/// Tiles start at fixed multiples within their sequence, so their sums have one order.
///
/// Under a mask, each lane judges one of the next 32 tiles. Every warp does the same, so that they
/// agree with no barrier. Thus a mask needs no list of tiles, and no memory. If all 32 are hidden,
/// the lanes judge stretches that double in length, and the walk leaps the longest hidden one.
class Walk {
 public:
  /// For a block that owns `rows` of a KV head, and meets its share of the keys.
  RAPT_INLINE static Walk over_keys(const Sequence& s, Range rows, Range keys) {
    return {s, s.heads(), rows, s.keys_in_band(s.tokens_of(rows)).within(keys)};
  }

  /// For a block that owns `keys`, and meets the queries of one head.
  RAPT_INLINE static Walk over_queries(const Sequence& s, Range keys, int head) {
    return {s, {head, head + 1}, keys, s.tokens_in_band(keys)};
  }

  RAPT_INLINE Tile next() {
    if constexpr (variant::has_masks) {
      for (bool is_leap = false; shown_ == 0; is_leap = may_leap && !is_leap) {
        if (unjudged_ >= met_.end) return {};
        judge(is_leap);
      }
      const int n = lowest_bit(shown_);
      shown_ &= shown_ - 1;
      return {unjudged_ - (warp_size - n) * tile_columns, (partial_ >> n & 1) != 0};
    } else {
      const int first = unjudged_;
      if (first >= met_.end) return {};
      unjudged_ += tile_columns;
      return {first, visibility_of_columns({first, unjudged_}) == Visibility::partial};
    }
  }

  RAPT_INLINE Span span(const Tile& tile) const { return {tile.first, met_}; }

  RAPT_INLINE Cell cell(const Tile& tile) const {
    return {s_, heads_.begin, variant::owns_keys ? tile.first : own_.begin,
            variant::owns_keys ? own_.begin : tile.first, tile.is_partial};
  }

 private:
  static constexpr int round = warp_size * tile_columns;
  static constexpr bool may_leap = variant::has_blocks || variant::has_mask_function;

  RAPT_INLINE Walk(const Sequence& s, Range heads, Range own, Range met)
      : s_(s),
        heads_(heads),
        own_(own),
        met_(met),
        unjudged_(met.empty() ? met.end : met.begin / tile_columns * tile_columns) {}

  /// The nth of the stretches from `unjudged_`. The longest holds any sequence.
  RAPT_INLINE static int stretch(int n) {
    return static_cast<int>(lesser<Index>(Index{round} << n, max_count));
  }

  /// Both kinds of round share one call of the masks, whose code may be long.
  RAPT_INLINE void judge(bool is_leap) {
    const int first = unjudged_ + (is_leap ? 0 : lane() * tile_columns);
    const int size = is_leap ? stretch(lane()) : tile_columns;
    const Visibility visibility =
        first < met_.end ? visibility_of_columns({first, first + size}) : Visibility::hidden;
    const std::uint32_t shown = ballot(visibility != Visibility::hidden);
    if (is_leap) {
      const int hidden = shown == 0 ? warp_size : lowest_bit(shown);
      if (hidden > 0) unjudged_ += stretch(hidden - 1);
    } else {
      shown_ = shown;
      partial_ = ballot(visibility == Visibility::partial);
      unjudged_ += round;
    }
  }

  RAPT_INLINE Visibility visibility_of_columns(Range columns) const {
    columns = columns.within(met_);
    const bool is_whole = columns.size() == tile_columns && own_.size() == block_rows;
    const Region region = variant::owns_keys ? Region{heads_, columns, own_}
                                             : Region{heads_, s_.tokens_of(own_), columns};
    return lesser(visibility_of(s_, region), visibility_of(true, is_whole));
  }

  const Sequence& s_;
  Range heads_;
  Range own_;
  Range met_;
  int unjudged_;
  std::uint32_t shown_ = 0;  ///< Among the 32 tiles before `unjudged_`, and likewise `partial_`.
  std::uint32_t partial_ = 0;
};

}  // namespace rapt::gpu
