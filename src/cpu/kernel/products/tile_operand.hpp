#pragma once

#include "cpu/kernel/products/key_rows.hpp"
#include "cpu/kernel/score/scores.hpp"
#include "cpu/kernel/simd/prefetch.hpp"

namespace rapt::cpu::RAPT_ISA {

/// K or V, a tile at a time. A tile is copied when first asked for, so one that no strip
/// sees is never read.
template <class Copy>
class TileOperand {
 public:
  TileOperand(Arena& arena, const KeySlice& source, int channels)
      : source_(source), copy_(arena, channels) {}

  const Copy& whole(const KeyTile& tile) {
    if (tile.kv_head != loaded_head_ || tile.first != loaded_first_) copy_.load(source_, tile);
    loaded_head_ = tile.kv_head;
    loaded_first_ = tile.first;
    return copy_;
  }

  /// The arithmetic's add_weighted, on this tile. `seen` is read only if the tile is not finite.
  template <class Arithmetic>
  void add_weighted(Arithmetic& arithmetic, const KeyTile& tile, const PairSet& seen,
                    const Scores& weights, const PerRow& shrink, PerRow* totals) {
    // A weight of zero does not stop a NaN, so the product leaves such numbers out.
    const KeySet faulty = whole(tile).finite() ? 0 : set_aside_non_finite(tile);
    arithmetic.add_weighted(copy_, weights, shrink, totals);
    if (faulty != 0) add_non_finite(tile, faulty, seen, weights, totals);
  }

  void expect(Prefetcher& ahead, Index kv_head, Range keys) const {
    if (keys.empty()) return;
    for_each_run(source_, kv_head, keys, [&](Range run, const std::byte* first) {
      Slice page = source_;
      page.data = first;
      ahead.add(page, 0, {0, run.size()}, copy_.channels());
    });
  }

 private:
  static constexpr Index nothing = -1;

  [[gnu::noinline]] KeySet set_aside_non_finite(const KeyTile& tile) {
    loaded_first_ = nothing;
    return copy_.zero_non_finite(tile.count);
  }

  /// Adds the numbers of `keys` that the product left out, to just the rows that see them.
  [[gnu::noinline]] void add_non_finite(const KeyTile& tile, KeySet keys, const PairSet& seen,
                                        const Scores& weights, PerRow* totals) {
    for (; keys != 0; keys &= keys - 1) {
      const int key = __builtin_ctzll(keys);
      for (int v = 0; v < weights.vectors; ++v) {
        const Mask sees = seen.of_key(key, v) != 0;
        if (!any(sees)) continue;
        const Copy& numbers = whole(tile);
        const Vec weight = weights.of_key[key][v];
        for (int c = 0; c < numbers.channels(); ++c) {
          const Real x = numbers.number(key, c);
          if (x * 0 != 0) totals[c][v] = sees ? totals[c][v] + weight * x : totals[c][v];
        }
      }
    }
  }

  const KeySlice& source_;
  Copy copy_;
  Index loaded_head_ = nothing;
  Index loaded_first_ = nothing;
};

}  // namespace rapt::cpu::RAPT_ISA
