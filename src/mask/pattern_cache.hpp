#pragma once

#include <cstddef>
#include <vector>

#include "mask/block.hpp"

namespace rapt::mask {

/// The patterns of partial blocks, each once, in the order in which they were met.
class PatternCache {
 public:
  explicit PatternCache(std::size_t bytes) noexcept : capacity_(bytes / sizeof(Pattern)) {}

  /// Gives `unstored_block` for a new pattern once it is full.
  Content add(const Pattern& pattern);

  std::vector<Pattern> take() && noexcept { return std::move(patterns_); }

 private:
  struct Slot {
    std::uint32_t hash = 0;
    Content content = hidden_block;  ///< `hidden_block` marks a free slot.
  };

  void grow();

  std::size_t capacity_;
  std::vector<Pattern> patterns_;
  std::vector<Slot> slots_;  ///< Open addressing: a power of two, and at most half in use.
};

}  // namespace rapt::mask
