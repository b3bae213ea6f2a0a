// The matrix products. Each broadcasts numbers of one operand against vectors of the other.
#pragma once

#include "cpu/kernel/panels.hpp"
#include "cpu/kernel/prefetch.hpp"
#include "cpu/kernel/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The sums of register_rows × `vectors` vectors, which stay in registers.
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
  template <Index row_step>
  [[gnu::always_inline]] void add_product(const Real* a, const PerRow& b) {
    for_each(
        [&](int row, int v, Vec& sum) { sum = multiply_add(splat(a[row * row_step]), b[v], sum); });
  }

  /// The same for each of `depth` consecutive b, in order, with `a` moving on by depth_step. The
  /// loop is unrolled by hand, so that the compiler adds no set-up of its own to short runs.
  template <Index row_step, Index depth_step>
  [[gnu::always_inline]] void add_products(const Real* a, const PerRow* b, int depth) {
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

/// dots[key] = Σ_c tile[key][c] · columns[c], as in Q Kᵀ. A few keys beside the run get junk.
[[gnu::noinline]] inline void dot_with_keys(const Panels& tile, const PerRow* columns, Scores dots,
                                            Prefetcher& ahead) {
  with_width(dots.vectors, [=, &ahead]<int width>() {
    for (int key = dots.keys.begin - dots.keys.begin % register_rows; key < dots.keys.end;
         key += register_rows) {
      ahead.step(Index{width} * tile.channels());
      RegisterTile<width> sums;
      const Panel* panel = tile.begin();
      const PerRow* column = columns;
      for (int left = tile.channels(); left > 0; left -= panel_channels) {
        sums.template add_products<panel_channels, 1>(panel->at(key, 0), column,
                                                      min(panel_channels, left));
        ++panel;
        column += panel_channels;
      }
      sums.for_each([to = dots.of_key + key](int row, int v, Vec sum) { to[row][v] = sum; });
    }
  });
}

/// totals[c] = totals[c] · shrink + Σ_key weights[key] · tile[key][c], as in P V. Summing each tile
/// from zero keeps the rounding error of a long sequence low. `totals` has room for whole panels.
[[gnu::noinline]] inline void add_weighted_keys(const Panels& tile, Scores weights,
                                                const PerRow& shrink, PerRow* totals,
                                                Prefetcher& ahead) {
  with_width(weights.vectors, [=, &shrink, &ahead]<int width>() {
    const int first = weights.keys.begin;
    const int depth = weights.keys.end - first;
    for (int c = 0; c < tile.channels(); c += register_rows) {
      ahead.step(Index{width} * depth);
      RegisterTile<width> sums;
      sums.template add_products<1, panel_channels>(tile.at(first, c), weights.of_key + first,
                                                    depth);
      sums.for_each([to = totals + c, by = shrink](int row, int v, Vec sum) {
        to[row][v] = multiply_add(to[row][v], by[v], sum);
      });
    }
  });
}

}  // namespace rapt::cpu::RAPT_ISA
