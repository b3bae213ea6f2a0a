// Lookups in a block mask's saved form, which docs/mask-format.md defines. Only its rows are read.
#pragma once

#include "cuda/kernels/interval.hpp"
#include "cuda/kernels/sequence.hpp"

namespace rapt::gpu {

inline constexpr int mask_block = 64;

/// A bit for each of 64 keys.
using KeySet = std::uint64_t;

/// What one block of a mask holds.
class Content {
 public:
  RAPT_INLINE Content(const Sequence& s, int head, Index row, int column) : blocks_(s.call.blocks) {
    const Index line = s.number * blocks_.lines_per_sequence + head * blocks_.lines_per_head + row;
    std::uint32_t end = lesser(blocks_.starts[line + 1], blocks_.run_count);
    // The first run that ends after the column. Past the last, all is hidden.
    for (std::uint32_t begin = blocks_.starts[line]; begin < end;) {
      const std::uint32_t middle = begin + (end - begin) / 2;
      const std::uint32_t* const run = blocks_.runs + 2 * Index{middle};
      if (Index{run[0]} > column) {
        code_ = run[1];
        end = middle;
      } else {
        begin = middle + 1;
      }
    }
  }

  RAPT_INLINE Sight sight() const {
    return code_ == hidden_block ? Sight::hidden
           : code_ == full_block ? Sight::full
                                 : Sight::partial;
  }

  /// Whether only the mask's function can tell which pairs are seen.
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
};

/// `key` stands for its column of blocks.
RAPT_INLINE Sight sight_of_blocks(const Sequence& s, Range heads, Range tokens, int key) {
  if (s.call.blocks.lines_per_head == 0) heads.end = heads.begin + 1;
  const Index first = (s.first_position + tokens.begin) / mask_block;
  const Index last = (s.first_position + tokens.end - 1) / mask_block;
  bool sees_some = false;
  bool sees_all = true;
  RAPT_ROLLED
  for (int head = heads.begin; head < heads.end; ++head) {
    RAPT_ROLLED
    for (Index row = first; row <= last; ++row) {
      const Sight sight = Content(s, head, row, key / mask_block).sight();
      sees_some = sees_some || sight != Sight::hidden;
      sees_all = sees_all && sight == Sight::full;
    }
  }
  return sight_of(sees_some, sees_all);
}

}  // namespace rapt::gpu
