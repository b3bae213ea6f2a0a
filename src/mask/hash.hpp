// The saved form's checksum, which also finds equal patterns. It must never change.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

namespace rapt::mask {

/// Of whole 64-bit words. Every step can be undone, so a change to one word always shows.
inline std::uint64_t hash(std::span<const std::byte> bytes) noexcept {
  const auto mix = [](std::uint64_t state, std::uint64_t word) {
    const std::uint64_t product = (state ^ word) * 0x9e3779b97f4a7c15;
    return product ^ (product >> 32);
  };
  const auto word = [&](std::size_t number) {
    std::uint64_t value = 0;
    std::memcpy(&value, bytes.data() + number * sizeof value, sizeof value);
    return value;
  };
  // Four chains, so that the multiplications overlap.
  std::array<std::uint64_t, 4> chains{1, 2, 3, 4};
  const std::size_t words = bytes.size() / sizeof(std::uint64_t);
  const auto mix_in = [&](std::size_t first, std::size_t count) {
    for (std::size_t n = 0; n < count; ++n) chains[n] = mix(chains[n], word(first + n));
  };
  const std::size_t whole = words - words % chains.size();
  for (std::size_t first = 0; first < whole; first += chains.size()) mix_in(first, chains.size());
  mix_in(whole, words % chains.size());
  std::uint64_t state = words;
  for (const std::uint64_t chain : chains) state = mix(state, chain);
  return state;
}

}  // namespace rapt::mask
