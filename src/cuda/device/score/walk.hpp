// The tiles that a block visits, in order and without the hidden ones.
#pragma once

#include "cuda/device/layout/operands.hpp"
#include "cuda/device/score/visibility.hpp"

namespace rapt::gpu {

struct Tile {
  int first;
  bool is_partial;
};

constexpr Range all_keys() { return {0, max_count}; }

/// Tiles start at fixed multiples within their sequence, so their sums have one order.
///
/// Under a mask, each lane judges one of the next 32 tiles. Every warp does the same, so that they
/// agree with no barrier. Thus a mask needs no list of tiles, and no memory. If all 32 are hidden,
/// the lanes judge stretches that double in length, and the walk leaps the longest hidden one.
class Walk {
 public:
  /// For a block that owns `rows` of a KV head, and visits `keys` or fewer.
  RAPT_INLINE static Walk over_keys(const Sequence& s, Range rows, Range keys) {
    const Range tokens = s.tokens_of(rows);
    return {s, s.heads(), rows, s.keys_in_band(tokens).within(keys), s.keys_seen_by_all(tokens)};
  }

  /// For a block that owns `keys`, and visits the queries of one head.
  RAPT_INLINE static Walk over_queries(const Sequence& s, Range keys, int head) {
    return {s, {head, head + 1}, keys, s.tokens_in_band(keys), s.tokens_that_see_all(keys)};
  }

  /// The columns that the band shows to some row. A tile from their end on is past the last.
  RAPT_INLINE Range columns() const { return columns_; }

  RAPT_INLINE Tile next() {
    if constexpr (variant::has_masks) {
      for (bool is_leap = false; shown_ == 0; is_leap = may_leap && !is_leap) {
        if (unjudged_ >= columns_.end) return {columns_.end, true};
        judge(is_leap);
      }
      const int n = lowest_bit(shown_);
      shown_ &= shown_ - 1;
      return {unjudged_ - (warp_size - n) * tile_columns, (partial_ >> n & 1) != 0};
    } else {
      const int first = unjudged_;
      unjudged_ += tile_columns;
      return {first, !is_full_in_band(first)};
    }
  }

  RAPT_INLINE Span span(const Tile& tile) const { return {tile.first, columns_.end}; }

  RAPT_INLINE Cell cell(const Tile& tile) const {
    // Two comparisons cost less than carrying their answer from one turn of the loop to the next.
    const bool is_partial = variant::has_masks ? tile.is_partial : !is_full_in_band(tile.first);
    return {s_, heads_.begin, variant::owns_keys ? tile.first : own_.begin,
            variant::owns_keys ? own_.begin : tile.first, is_partial};
  }

 private:
  static constexpr int round = warp_size * tile_columns;
  static constexpr bool may_leap = variant::has_blocks || variant::has_mask_function;

  /// A row that does not exist holds zeros and is never stored, so it need not be hidden unless the
  /// score stage reads an array for it.
  static constexpr bool hides_missing_rows = variant::biases > 0 || variant::has_score_function;

  RAPT_INLINE Walk(const Sequence& s, Range heads, Range own, Range columns, Range full)
      : s_(s),
        heads_(heads),
        own_(own),
        columns_(columns),
        full_(hides_missing_rows && own.size() < block_rows ? Range{0, 0} : full.within(columns)),
        unjudged_(columns.empty() ? columns.end : columns.begin / tile_columns * tile_columns) {}

  RAPT_INLINE bool is_full_in_band(int first) const {
    return full_.begin <= first && first <= full_.end - tile_columns;
  }

  /// The nth of the stretches from `unjudged_`. The longest holds any sequence.
  RAPT_INLINE static int stretch(int n) {
    return static_cast<int>(lesser<Index>(Index{round} << n, max_count));
  }

  /// Both kinds of round share one call of the masks, whose code may be long.
  RAPT_INLINE void judge(bool is_leap) {
    const int first = unjudged_ + (is_leap ? 0 : lane() * tile_columns);
    const int size = is_leap ? stretch(lane()) : tile_columns;
    const Visibility visibility =
        first < columns_.end ? visibility_of_columns({first, first + size}) : Visibility::hidden;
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
    const Visibility by_band = visibility_of(true, is_full_in_band(columns.begin));
    columns = columns.within(columns_);
    const Sequence s = s_.read_again();
    const Range own{pinned(own_.begin), pinned(own_.end)};
    const Region region = variant::owns_keys ? Region{heads_, columns, own}
                                             : Region{s.heads(), s.tokens_of(own), columns};
    return lesser(by_band, visibility_by_masks(s, region));
  }

  const Sequence& s_;
  Range heads_;
  Range own_;
  Range columns_;
  Range full_;  ///< The columns that the band shows to every row.
  int unjudged_;
  std::uint32_t shown_ = 0;  ///< Among the 32 tiles before `unjudged_`, and likewise `partial_`.
  std::uint32_t partial_ = 0;
};

}  // namespace rapt::gpu
