// Dropout keeps a pair by a hash of (seed, b, h, p, j), so any pass on any back end can replay it.
//
// The row and the key are each hashed once, in 64 bits. Only the last mixing is done for every
// pair, in 32 bits, which every vector unit can multiply. Like core/sequence.hpp, this header is
// shared between instruction sets, so its functions are always inlined. CUDA kernels include it
// too.
#pragma once

#include <cstdint>

namespace rapt {

struct Dropout {
  std::uint64_t seed;
  std::uint32_t threshold;  ///< Pairs whose draw is lower are dropped.
  double scale;             ///< What the survivors are multiplied by.
};

/// The output function of SplitMix64, on `state` advanced by `steps`.
[[gnu::always_inline]] inline std::uint64_t absorb(std::uint64_t state, std::int64_t steps) {
  std::uint64_t x = state + (static_cast<std::uint64_t>(steps) + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

[[gnu::always_inline]] inline std::uint64_t head_hash(std::uint64_t seed, std::int64_t b,
                                                      std::int64_t h) {
  return absorb(absorb(absorb(seed, 0), b), h);
}

[[gnu::always_inline]] inline std::uint64_t row_hash(std::uint64_t seed, std::int64_t b,
                                                     std::int64_t h, std::int64_t p) {
  return absorb(head_hash(seed, b, h), p);
}

[[gnu::always_inline]] inline std::uint32_t key_hash(std::uint64_t seed, std::int64_t j) {
  return static_cast<std::uint32_t>(absorb(~seed, j));
}

/// A uniform 32-bit draw from the two halves of a row's hash and a key's. `Word` is an integer or
/// a vector of them. Only its top bits decide anything, so it ends on a multiplication.
template <class Word>
[[gnu::always_inline]] inline Word draw(Word row_low, Word row_high, std::uint32_t key) {
  const Word x = (row_low ^ key) * 0x85ebca6bU;
  return (x ^ (x >> 15) ^ row_high) * 0xc2b2ae35U;
}

}  // namespace rapt
