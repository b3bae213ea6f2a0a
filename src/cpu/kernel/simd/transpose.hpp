// Transposes a square of lanes × lanes numbers in registers.
#pragma once

#include <utility>

#include "cpu/kernel/simd/vector.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Cuts a and b into blocks of `block` lanes, and swaps a's odd blocks with b's even ones.
template <int block, int... lane>
[[gnu::always_inline]] inline void swap_blocks(Vec& a, Vec& b,
                                               std::integer_sequence<int, lane...> /*lanes*/) {
#if defined(__clang__)
  const Vec even = __builtin_shufflevector(a, b, (lane & block ? lanes + lane - block : lane)...);
  b = __builtin_shufflevector(a, b, (lane & block ? lanes + lane : lane + block)...);
#else
  const Vec even = __builtin_shuffle(a, b, Bits{(lane & block ? lanes + lane - block : lane)...});
  b = __builtin_shuffle(a, b, Bits{(lane & block ? lanes + lane : lane + block)...});
#endif
  a = even;
}

/// The first lanes of `x`, each `times` over.
template <int times, int... lane>
[[gnu::always_inline]] inline Vec repeat_lanes(Vec x,
                                               std::integer_sequence<int, lane...> /*lanes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (lane / times)...);
#else
  return __builtin_shuffle(x, Bits{(lane / times)...});
#endif
}

template <int block>
[[gnu::always_inline]] inline void swap_blocks_down_from(Vec (&square)[lanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < lanes; ++row) {
    if ((row & block) != 0) continue;
    swap_blocks<block>(square[row], square[row | block], std::make_integer_sequence<int, lanes>{});
  }
  if constexpr (block > 1) swap_blocks_down_from<block / 2>(square);
}

/// Takes each row i of a square from get(i), and hands each column j to put(j, column).
template <class Get, class Put>
[[gnu::always_inline]] inline void transpose(const Get& get, const Put& put) {
  Vec square[lanes];
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) square[i] = get(i);
  swap_blocks_down_from<lanes / 2>(square);
#pragma GCC unroll 16
  for (int j = 0; j < lanes; ++j) put(j, square[j]);
}

}  // namespace rapt::cpu::RAPT_ISA
