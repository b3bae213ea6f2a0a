// Blocks of 64 positions by 64 keys, and runs of equal ones.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "base/index.hpp"

namespace rapt::mask {

/// A bit for each key of a block.
using Word = std::uint64_t;

inline constexpr Index block_size = 64;

/// Up to 64 positions by 64 keys.
struct Block {
  Index batch;
  Index head;
  Range positions;
  Index first_key;
};

/// The keys that each row of a block sees.
using Pattern = std::array<Word, block_size>;

/// What a block holds: one of these three, or `first_pattern` plus the number of its pattern.
using Content = std::uint32_t;
inline constexpr Content hidden_block = 0;
inline constexpr Content full_block = 1;
inline constexpr Content unstored_block = 2;  ///< Partial, and found by evaluating the function.
inline constexpr Content first_pattern = 3;

/// Blocks with one content, from the end of the run before.
struct Run {
  std::uint32_t end;
  Content content;
};

/// A line is a row or a column of blocks. Its runs start at block 0, and after them all is hidden.
struct Lines {
  std::span<const std::uint32_t> starts;  ///< Each line's first run, and then the number of runs.
  std::span<const Run> runs;
  std::span<const Pattern> patterns;
  bool some_unstored = false;
};

constexpr Index blocks_in(Index length, Index size = block_size) {
  return length == 0 ? 0 : (length - 1) / size + 1;
}

/// The first `count` bits: none if it is negative, and all if it is past 64.
constexpr Word first_bits(Index count) {
  return count >= block_size ? ~Word{0} : (Word{1} << std::max<Index>(count, 0)) - 1;
}

constexpr Word all_bits_if(bool condition) { return Word{0} - Word{condition}; }

}  // namespace rapt::mask
