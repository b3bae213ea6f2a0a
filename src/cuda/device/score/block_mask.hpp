// Lookups in a block mask's saved form, which docs/mask-format.md defines.
#pragma once

#include "cuda/device/layout/sequence.hpp"
#include "cuda/device/score/interval.hpp"

namespace rapt::gpu {

inline constexpr int mask_block = 64;

/// A bit for each of 64 keys.
using KeySet = std::uint64_t;

/// The like blocks around one, along a row or a column of a mask.
class Run {
 public:
  /// `line` counts within the plane, and `block` along the line.
  RAPT_INLINE Run(const Sequence& s, int head, Index line, Index block) : blocks_(s.call.blocks) {
    line += s.number * blocks_.lines_per_sequence + head * blocks_.lines_per_head;
    std::uint32_t end = lesser(blocks_.starts[line + 1], blocks_.run_count);
    // The first run that ends after the block. Past the last, all is hidden.
    for (std::uint32_t begin = blocks_.starts[line]; begin < end;) {
      const std::uint32_t middle = begin + (end - begin) / 2;
      const std::uint32_t* const run = blocks_.runs + 2 * Index{middle};
      if (Index{run[0]} > block) {
        end_ = run[0];
        code_ = run[1];
        end = middle;
      } else {
        begin = middle + 1;
      }
    }
  }

  /// Of all the blocks from that one to `last`.
  RAPT_INLINE Visibility visibility_up_to(Index last) const {
    if (last >= Index{end_}) return Visibility::partial;
    return visibility_of(code_ != hidden_block, code_ == full_block);
  }

  /// These two are for a run along a row. Whether only the mask's function can tell which pairs are
  /// seen.
  RAPT_INLINE bool is_unstored() const { return code_ == unstored_block; }

  RAPT_INLINE KeySet keys_of_row(int row) const {
    if (code_ < first_pattern) return code_ == hidden_block ? 0 : ~KeySet{0};
    const std::uint32_t pattern = code_ - first_pattern;
    return pattern < blocks_.pattern_count ? blocks_.patterns[Index{pattern} * mask_block + row]
                                           : 0;
  }

 private:
  enum : std::uint32_t { hidden_block, full_block, unstored_block, first_pattern };

  const Blocks& blocks_;
  std::uint32_t code_ = hidden_block;
  std::uint32_t end_ = ~std::uint32_t{0};
};

/// What a block mask says of one query's keys.
struct BlockRow {
  KeySet shown;
  KeySet unstored;  ///< Those for which the mask's function has the last word.
};

/// For at most 64 keys, from bit 0 on. A stretch's may straddle two blocks.
RAPT_INLINE BlockRow row_of_blocks(const Sequence& s, int head, int token, Range keys) {
  const Index position = s.first_position + token;
  const int first = s.key_number(keys.begin);
  BlockRow row{};
  RAPT_ROLLED
  for (int done = 0; done < keys.size();) {
    const int skipped = (first + done) % mask_block;
    const Run run(s, head, position / mask_block, (first + done) / mask_block);
    row.shown |= run.keys_of_row(static_cast<int>(position % mask_block)) >> skipped << done;
    if (run.is_unstored()) row.unstored |= ~KeySet{0} >> skipped << done;
    done += mask_block - skipped;
  }
  return row;
}

/// The search runs along the axis that the block walks, where a region may be long.
RAPT_INLINE Visibility visibility_by_blocks(const Sequence& s, Range heads, Range tokens,
                                            Range keys) {
  const Blocks& blocks = s.call.blocks;
  if (blocks.lines_per_head == 0) heads.end = heads.begin + 1;
  const Interval rows{(s.first_position + tokens.begin) / mask_block,
                      (s.first_position + tokens.end - 1) / mask_block};
  // Chosen rows may lie far apart, and to judge those between them would cost more than their own.
  if (variant::has_chosen_rows && rows.high - rows.low > 1) return Visibility::partial;
  const Interval columns{s.key_number(keys.begin) / mask_block,
                         s.key_number(keys.end - 1) / mask_block};
  const bool by_columns = variant::owns_keys && blocks.rows > 1;
  const Interval lines =
      by_columns ? Interval{blocks.rows + columns.low, blocks.rows + columns.high} : rows;
  const Interval along = by_columns ? rows : columns;
  bool sees_some = false;
  bool sees_all = true;
  RAPT_ROLLED
  for (int head = heads.begin; head < heads.end; ++head) {
    RAPT_ROLLED
    for (Index line = lines.low; line <= lines.high; ++line) {
      const Visibility visibility = Run(s, head, line, along.low).visibility_up_to(along.high);
      sees_some = sees_some || visibility != Visibility::hidden;
      sees_all = sees_all && visibility == Visibility::full;
    }
  }
  return visibility_of(sees_some, sees_all);
}

}  // namespace rapt::gpu
