// Transposes a square of lanes × lanes numbers in registers.
#pragma once

#include <utility>

#include "cpu/kernel/simd/vector.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Lane i of the result is lane from(i) of a followed by b. `from` captures nothing.
template <class From>
[[gnu::always_inline]] inline Vec shuffle(Vec a, Vec b, From /*from*/) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) __attribute__((always_inline)) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, From{}(lane)...);
#else
    constexpr Bits order{From{}(lane)...};
    return __builtin_shuffle(a, b, order);
#endif
  }(std::make_integer_sequence<int, lanes>{});
}

/// Cuts a and b into blocks of `block` lanes, and swaps a's odd blocks with b's even ones.
template <int block>
[[gnu::always_inline]] inline void swap_blocks(Vec& a, Vec& b) {
  const Vec even = shuffle(a, b, [](int i) { return (i & block) != 0 ? lanes + i - block : i; });
  b = shuffle(a, b, [](int i) { return (i & block) != 0 ? lanes + i : i + block; });
  a = even;
}

template <int block>
[[gnu::always_inline]] inline void swap_blocks_down_from(Vec (&square)[lanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < lanes; ++row) {
    if ((row & block) != 0) continue;
    swap_blocks<block>(square[row], square[row | block]);
  }
  if constexpr (block > 1) swap_blocks_down_from<block / 2>(square);
}

/// Moves lane i of rows[r] to number i · count + r of the whole array.
template <int count>
[[gnu::always_inline]] inline void interleave(Vec (&rows)[count]) {
  constexpr auto low = [](int lane) { return lane / 2 + lane % 2 * lanes; };
  constexpr auto high = [](int lane) { return (lanes + lane) / 2 + lane % 2 * lanes; };
  unrolled<__builtin_ctz(count)>([&](int /*round*/) {
    Vec zipped[count];
    unrolled<count / 2>([&](std::ptrdiff_t n) {
      zipped[2 * n] = shuffle(rows[n], rows[n + count / 2], low);
      zipped[2 * n + 1] = shuffle(rows[n], rows[n + count / 2], high);
    });
    unrolled<count>([&](int n) { rows[n] = zipped[n]; });
  });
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
