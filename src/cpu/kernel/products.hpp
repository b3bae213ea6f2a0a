// The matrix products. Each broadcasts numbers of one operand against vectors of the other.
#pragma once

#include "cpu/kernel/panels.hpp"
#include "cpu/kernel/prefetch.hpp"
#include "cpu/kernel/strip.hpp"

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

  /// Adds a[row · row_step + n · depth_step] · b[n] to each row, for each n below `depth`, in
  /// order.
  template <int row_step, int depth_step>
  [[gnu::always_inline]] void add_products(const Real* a, const PerRow* b, int depth) {
#pragma GCC unroll 4
    for (const PerRow* const end = b + depth; b != end; ++b, a += depth_step) {
      for_each([&](int row, int v, Vec& sum) {
        sum = multiply_add(splat(a[row * row_step]), (*b)[v], sum);
      });
    }
  }
};

/// dots[key] = Σ_c tile[key][c] · columns[c], as in Q Kᵀ. A few keys beside the run get junk.
[[gnu::noinline]] inline void dot_with_keys(const Panels& tile, KeyRun keys, const PerRow* columns,
                                            int vectors, PerRow* dots, Prefetcher& ahead) {
  with_width(vectors, [&]<int width>() {
    const int channels = tile.channels();
    for (int key = keys.begin - keys.begin % register_rows; key < keys.end; key += register_rows) {
      RegisterTile<width> sums;
      for (int c = 0; c < channels; c += panel_channels) {
        ahead.step();
        sums.template add_products<panel_channels, 1>(tile.at(key, c), columns + c,
                                                      min(panel_channels, channels - c));
      }
      sums.for_each([to = dots + key](int row, int v, Vec sum) { to[row][v] = sum; });
    }
  });
}

/// totals[c] = totals[c] · shrink + Σ_key weights[key] · tile[key][c], as in P V. Summing each tile
/// from zero keeps the rounding error of a long sequence low. `totals` has room for whole panels.
[[gnu::noinline]] inline void add_weighted_keys(const Panels& tile, KeyRun keys,
                                                const PerRow* weights, int vectors,
                                                const PerRow& shrink, PerRow* totals,
                                                Prefetcher& ahead) {
  with_width(vectors, [&]<int width>() {
    for (int c = 0; c < tile.channels(); c += register_rows) {
      RegisterTile<width> sums;
      for (int key = keys.begin; key < keys.end; key += panel_channels) {
        ahead.step();
        sums.template add_products<1, panel_channels>(tile.at(key, c), weights + key,
                                                      min(panel_channels, keys.end - key));
      }
      sums.for_each([to = totals + c, by = shrink](int row, int v, Vec sum) {
        to[row][v] = multiply_add(to[row][v], by[v], sum);
      });
    }
  });
}

}  // namespace rapt::cpu::RAPT_ISA
