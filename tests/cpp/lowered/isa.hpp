// Stands for src/cpu/isa/avx512.hpp on any processor: the same lanes and register tile, in vectors
// that the compiler lowers to its baseline, and models of the bfloat16 instructions. The models
// follow the pseudocode in Intel's manual.
#pragma once

#include <cstdint>

#include "cpu/isa/vector_type.hpp"

#define RAPT_MULTIPLIES_PAIRS

namespace rapt::cpu::avx512 {

using Real = float;
inline constexpr int lanes = 16;
inline constexpr int register_rows = 8;
inline constexpr int register_vectors = 3;

using Vec = Vector<Real, lanes>;
using Words = Vector<std::uint32_t, lanes>;

inline Vec low_half(Words pairs) { return Vec(pairs << 16); }
inline Vec high_half(Words pairs) { return Vec(pairs & 0xffff0000); }

/// The products are exact, so it makes no difference that nothing is fused.
inline Vec multiply_add(Words a, Words b, Vec c) {
  return low_half(a) * low_half(b) + (high_half(a) * high_half(b) + c);
}

inline std::uint32_t to_bfloat16(float x) {
  const auto bits = __builtin_bit_cast(std::uint32_t, x);
  if ((bits & 0x7f800000) == 0) return bits >> 16 & 0x8000;
  if ((bits & 0x7fffffff) > 0x7f800000) return bits >> 16 | 0x40;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline Words pair_neighbours(Vec first, Vec second) {
  Words pairs{};
  for (int n = 0; n < 2 * lanes; ++n) {
    pairs[n / 2] |= to_bfloat16(n < lanes ? first[n] : second[n - lanes]) << n % 2 * 16;
  }
  return pairs;
}

inline Words pair_lanes(Vec first, Vec second) {
  Words pairs{};
  for (int n = 0; n < lanes; ++n) pairs[n] = to_bfloat16(first[n]) | to_bfloat16(second[n]) << 16;
  return pairs;
}

inline Words load_pairs(const void* from, int count) {
  Words pairs{};
  __builtin_memcpy(&pairs, from, count * sizeof(std::uint16_t));
  return pairs;
}

namespace amx {

struct Registers {
  bool is_configured;
  Words tiles[8][16];
};

inline thread_local Registers registers{};

class Configured {
 public:
  Configured() : was_configured_(registers.is_configured) { registers = {true, {}}; }
  Configured(const Configured&) = delete;
  Configured& operator=(const Configured&) = delete;
  ~Configured() { registers = {was_configured_, {}}; }

 private:
  bool was_configured_;
};

/// The processor traps likewise.
template <int tile>
Words* lines_of() {
  static_assert(tile >= 0 && tile < 8);
  if (!registers.is_configured) __builtin_trap();
  return registers.tiles[tile];
}

template <int tile>
void clear() {
  __builtin_memset(lines_of<tile>(), 0, sizeof registers.tiles[0]);
}

template <int tile>
void load(const void* from, std::int64_t stride_bytes) {
  for (int n = 0; n < 16; ++n) {
    __builtin_memcpy(lines_of<tile>() + n, static_cast<const char*>(from) + n * stride_bytes, 64);
  }
}

template <int tile>
void store(void* to, std::int64_t stride_bytes) {
  for (int n = 0; n < 16; ++n) {
    __builtin_memcpy(static_cast<char*>(to) + n * stride_bytes, lines_of<tile>() + n, 64);
  }
}

/// The first and the second numbers of the pairs are summed apart.
template <int c, int a, int b>
void multiply_add() {
  static_assert(c != a && c != b && a != b);
  for (int m = 0; m < 16; ++m) {
    Vec firsts{};
    Vec seconds{};
    for (int k = 0; k < 16; ++k) {
      firsts += low_half(lines_of<a>()[m])[k] * low_half(lines_of<b>()[k]);
      seconds += high_half(lines_of<a>()[m])[k] * high_half(lines_of<b>()[k]);
    }
    lines_of<c>()[m] = Words(Vec(lines_of<c>()[m]) + (firsts + seconds));
  }
}

}  // namespace amx
}  // namespace rapt::cpu::avx512
