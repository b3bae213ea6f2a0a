// The token scales of an 8-bit cache. The products take the numbers as they are stored, so K's
// scales multiply the scores and V's the weights: once for each pair, and not for each channel.
#pragma once

#include "cpu/kernel/loops/tile_walk.hpp"
#include "cpu/kernel/products/key_rows.hpp"
#include "cpu/kernel/score/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Those of K or of V, a tile at a time.
class TokenScales {
 public:
  explicit TokenScales(const KeySlice& stored) : source_(stored.token_scales) {}

  explicit operator bool() const { return static_cast<bool>(source_); }

  /// Reads those of `tile`, and fetches those of the next.
  [[gnu::noinline]] void turn_to(const KeyTile& tile, const Upcoming& next) {
    load(tile);
    if (!next.keys.empty()) fetch(next.kv_head, next.keys);
  }

  /// Multiplies a group of `rows` that was packed over `run`. The lanes past its end are kept.
  template <int rows>
  void apply(PackedScores& scores, KeyRun run) const {
    Vec* line = scores.lines;  // NOLINT(misc-const-correctness): it is written through.
    for (int key = run.begin; key < run.end; key += lanes / rows) {
      const Vec by = shuffle(from(key), Vec{}, [](int lane) { return lane / rows; });
      const int left = (run.end - key) * rows;
      *line++ *= left >= lanes ? by : lanes_before(left) ? by : splat(1);
    }
  }

  [[gnu::noinline]] void apply(const Scores& scores) const {
    scores.update([of_key = of_key_](int key, int /*v*/, Vec x) { return x * of_key[key]; });
  }

  /// A weight of zero does not stop a NaN, so pairs that are not `seen` are left as they are.
  [[gnu::noinline]] void apply(const Scores& weights, const PairSet& seen) const {
    weights.update(
        [&](int key, int v, Vec x) { return seen.of_key(key, v) != 0 ? x * of_key_[key] : x; });
  }

  bool are_finite(KeyRun run) const {
    Mask faults{};
    for (int key = run.begin; key < run.end; key += lanes) faults |= ~is_finite(from(key));
    return !any(faults);
  }

 private:
  void load(const KeyTile& tile) {
    constexpr RowAccess<DType::f32, true> adjacent{sizeof(float)};
    const Index stride = source_.row_stride;
    for_each_run(source_, tile.kv_head, tile.keys(), [&](Range run, const std::byte* first) {
      Real* const to = of_key_ + (run.begin - tile.first);
      Index n = 0;
      for (; stride == adjacent.column_stride && n + lanes <= run.size(); n += lanes) {
        store_first(to + n, adjacent.load(first + n * stride, lanes), lanes);
      }
      for (; n < run.size(); ++n) to[n] = *reinterpret_cast<const float*>(first + n * stride);
    });
    store_first(of_key_ + tile.count, Vec{}, lanes);
  }

  /// GCC drops a call to a function that only prefetches, so this one is inlined.
  [[gnu::always_inline]] void fetch(Index kv_head, Range keys) const {
    const Index stride = source_.row_stride;
    const Index step = stride == sizeof(float) ? cache_line_bytes / sizeof(float) : 1;
    for_each_run(source_, kv_head, keys,
                 [=](Range run, const std::byte* first) __attribute__((always_inline)) {
                   for (Index n = 0; n < run.size() - 1; n += step)
                     __builtin_prefetch(first + n * stride);
                   __builtin_prefetch(first + (run.size() - 1) * stride);
                 });
  }

  Vec from(int key) const {
    Vec x;
    __builtin_memcpy(&x, of_key_ + key, sizeof x);
    return x;
  }

  const PagedSlice& source_;
  alignas(sizeof(Vec)) Real of_key_[tile_keys + lanes];
};

}  // namespace rapt::cpu::RAPT_ISA
