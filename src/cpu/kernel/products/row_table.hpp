// Small matrices that lie row by row, with the channels across the lanes, and their products.
#pragma once

#include "cpu/kernel/loops/strip.hpp"
#include "cpu/kernel/products/streaming.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Where some rows of an array begin.
template <class Byte>
struct RowsOf {
  const BasicSlice<Byte>& array;
  int count;
  Byte* first[tile_keys];

  RowsOf(const BasicSlice<Byte>& slice, const Strip& strip) : array(slice), count(strip.rows) {
    for (int r = 0; r < count; ++r) first[r] = slice.at(strip.head[r], strip.token[r]);
  }

  RowsOf(const BasicSlice<Byte>& slice, Index kv_head, Range keys)
      : array(slice), count(static_cast<int>(keys.size())) {
    for (int r = 0; r < count; ++r) first[r] = slice.at(kv_head, keys.begin + r);
  }
};

/// Weight (i, j) lies at numbers[i · i_step + j · j_step].
struct Weights {
  const Real* numbers;
  int i_step;
  int j_step;
};

/// Up to a tile of rows. The lanes past the last channel are zero.
class RowTable {
 public:
  RowTable(Arena& arena, int most_rows, int channels)
      : rows_(arena, most_rows, ceil_div(channels, lanes)), channels_(channels) {}

  Span<Vec> vectors(int rows) const { return {rows_[0], Index{rows} * rows_.length()}; }

  void clear(int rows) const { rows_.cleared(0, rows); }

  /// Returns whether every number is finite.
  [[gnu::noinline]] bool load(const RowsOf<const std::byte>& from) const {
    Bits faults{};
    for_each_vector(from, [&](auto access, const std::byte* at, int width, Vec& x) {
      x = access.load(at, width);
      faults |= Bits(x * 0);
    });
    return !any(Vec(faults) != 0);
  }

  [[gnu::noinline]] void store(const RowsOf<std::byte>& to) const {
    for_each_vector(
        to, [](auto access, std::byte* at, int width, Vec x) { access.store(at, x, width); });
  }

  /// A factor of 0 leaves zeros, whatever its row held. Returns whether every product is finite.
  bool scale(int rows, const PerRow& factors) const {
    Bits faults{};
    for (int r = 0; r < rows; ++r) {
      const Real by = factors.numbers()[r];
      for (Vec& x : Span<Vec>{rows_[r], rows_.length()}) {
        x = by == 0 ? Vec{} : x * by;
        faults |= Bits(x * 0);
      }
    }
    return !any(Vec(faults) != 0);
  }

  /// dots[n] = this[i] · other[j] for the n-th of `count` pairs, which next() gives as {i, j}. Each
  /// is summed in the same order. `dots` has room for whole vectors.
  template <class Next>
  [[gnu::always_inline]] void dot(const RowTable& other, int count, Next next, Real* dots) const {
    const int length = rows_.length();
    for (int first = 0; first < count; first += lanes) {
      Vec products[lanes];
      unrolled<lanes>([&](int n) __attribute__((always_inline)) {
        products[n] = Vec{};
        if (first + n >= count) return;
        const auto [i, j] = next();
        const Vec* const a = rows_[i];
        const Vec* const b = other.rows_[j];
#pragma GCC unroll 1
        for (int v = 0; v < length; ++v) products[n] = multiply_add(a[v], b[v], products[n]);
      });
      const Vec sums = sum_each(products);
      __builtin_memcpy(dots + first, &sums, sizeof sums);
    }
  }

  /// this[i] = Σ_j weights(i, j) · other[j], or with `adds` +=, over the j for which takes(i, j).
  template <bool adds, class Takes>
  [[gnu::always_inline]] void combine(int rows, Weights weights, const RowTable& other, int depth,
                                      const Takes& takes) const {
    constexpr int most_width = 4;
    const int length = rows_.length();
    for (int first = 0; first < length; first += most_width) {
      with_width<most_width>(
          length - first, [&, to = rows_[0] + first, from = other.rows_[0] + first]<int width>() {
            for (int i = 0; i < rows; ++i) {
              Vec sums[width] = {};
              for (int j = 0; j < depth; ++j) {
                if (!takes(i, j)) continue;
                const Vec by = splat(weights.numbers[i * weights.i_step + j * weights.j_step]);
                unrolled<width>(
                    [&](int v) { sums[v] = multiply_add(from[j * length + v], by, sums[v]); });
              }
              unrolled<width>([&, row = to + Index{i} * length](int v) {
                row[v] = adds ? row[v] + sums[v] : sums[v];
              });
            }
          });
    }
  }

 private:
  /// Asks meanwhile for as many rows again, which are those of the next tile or the next head.
  template <class Byte, class Visit>
  [[gnu::always_inline]] void for_each_vector(const RowsOf<Byte>& rows, const Visit& visit) const {
    const Index ahead = rows.count * rows.array.row_stride;
    with_access(rows.array, [&, channels = channels_,
                             count = rows.count](const auto access) __attribute__((always_inline)) {
      Vec* x = rows_[0];
      for (int r = 0; r < count; ++r) {
        Byte* at = rows.first[r];
        for (int left = channels; left > 0; left -= lanes, at += lanes * access.column_stride) {
          // NOLINTNEXTLINE(performance-no-int-to-ptr)
          __builtin_prefetch(
              reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(at) + ahead), 0, 2);
          visit(access, at, min(lanes, left), *x++);
        }
      }
    });
  }

  Table<Vec> rows_;
  int channels_;
};

}  // namespace rapt::cpu::RAPT_ISA
