// The inner loop of every product: numbers of one operand, broadcast against vectors of the other.
#pragma once

#include "cpu/kernel/loops/strip.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Products and transposes run past the last channel, to the end of a register tile, an AMX tile
/// or a square. This is room enough for each.
inline int padded(int channels) {
  constexpr int step = 16;
  static_assert(step % lanes == 0 && step % register_rows == 0);
  return round_up(channels, step);
}

inline Vec broadcast(const Real* x) { return splat(*x); }
inline Words broadcast(const std::uint32_t* pair) { return Words{} + *pair; }

/// The sums of register_rows × `vectors` vectors, which stay in registers. The operands are Reals,
/// or pairs of bfloat16 where the instruction set multiplies those.
template <int vectors>
struct RegisterTile {
  Vec sums[register_rows][vectors];

  template <class Visit>
  [[gnu::always_inline]] void for_each(const Visit& visit) {
#pragma GCC unroll 16
    for (int row = 0; row < register_rows; ++row) {
#pragma GCC unroll 16
      for (int v = 0; v < vectors; ++v) visit(row, v, sums[row][v]);
    }
  }

  [[gnu::always_inline]] RegisterTile() {
    for_each([](int /*row*/, int /*v*/, Vec& sum) { sum = Vec{}; });
  }

  /// Adds a[row · row_step] · b to each row.
  template <Index row_step, class Number, class Line>
  [[gnu::always_inline]] void add_product(const Number* a, const Line& b) {
    for_each([&](int row, int v, Vec& sum) {
      sum = multiply_add(broadcast(a + row * row_step), b[v], sum);
    });
  }

  /// Adds `depth` products with consecutive b, in order, with `a` moving on by depth_step. The
  /// loop is unrolled by hand, so that the compiler adds no set-up of its own to short runs.
  template <Index row_step, Index depth_step, class Number, class Line>
  [[gnu::always_inline]] void add_products(const Number* a, const Line* b, int depth) {
    constexpr int unrolled = 4;
#pragma GCC unroll 1
    for (; depth >= unrolled; depth -= unrolled, a += unrolled * depth_step, b += unrolled) {
#pragma GCC unroll 4
      for (int n = 0; n < unrolled; ++n) add_product<row_step>(a + n * depth_step, b[n]);
    }
#pragma GCC unroll 1
    for (; depth > 0; --depth, a += depth_step, ++b) add_product<row_step>(a, *b);
  }
};

/// The work that the products report to a Prefetcher, for `channels` summed over the products.
inline Index steps_for(Index rows, int keys, int channels) {
  return ceil_div(rows, lanes) * keys * channels / register_rows;
}

}  // namespace rapt::cpu::RAPT_ISA
