#include "mask/pattern_cache.hpp"

#include <utility>

#include "mask/hash.hpp"

namespace rapt::mask {

Content PatternCache::add(const Pattern& pattern) {
  if (2 * patterns_.size() >= slots_.size()) grow();
  const auto key = static_cast<std::uint32_t>(hash(std::as_bytes(std::span(pattern))));
  for (std::size_t probe = key;; ++probe) {
    Slot& slot = slots_[probe & (slots_.size() - 1)];
    if (slot.content == hidden_block) {
      if (patterns_.size() == capacity_) return unstored_block;
      patterns_.push_back(pattern);
      slot = {key, static_cast<Content>(first_pattern + patterns_.size() - 1)};
      return slot.content;
    }
    if (slot.hash == key && patterns_[slot.content - first_pattern] == pattern) return slot.content;
  }
}

void PatternCache::grow() {
  const std::size_t size = std::max<std::size_t>(2 * slots_.size(), 32);
  for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(size))) {
    if (slot.content == hidden_block) continue;
    std::size_t probe = slot.hash;
    while (slots_[probe & (size - 1)].content != hidden_block) ++probe;
    slots_[probe & (size - 1)] = slot;
  }
}

}  // namespace rapt::mask
