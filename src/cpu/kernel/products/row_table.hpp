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

struct Weights {
  const Real* numbers;
  Index i_step;
  Index j_step;

  Real at(int i, int j) const { return numbers[i * i_step + j * j_step]; }
};

/// Up to a tile of rows. The lanes past the last channel are zero. `dot` reads past the rows in
/// use, so its tables hold a whole tile and `few_rows`.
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

  /// dots[i][j] = this[i] · other[j], for `count` of these rows and `rows` of the others. Each is
  /// summed in the same order. Spare lanes get junk.
  [[gnu::noinline]] void dot(int count, const RowTable& other, int rows, PerRow* dots) const {
    for (int i = 0; i < count; ++i) {
      unrolled<ceil_div(few_rows, lanes)>([&](int v) { dots[i][v] = Vec{}; });
    }
    if (rows == 1) {
      dot_by<1>(count, other, 0, dots);
    } else {
      for (int first = 0; first < rows; first += block) dot_by<block>(count, other, first, dots);
    }
  }

  /// this[i] = Σ_j weights(i, j) · other[j], or with `adds` +=, over the j for which takes(i, j).
  /// Two rows share each load.
  template <bool adds, class Takes>
  [[gnu::always_inline]] void combine(int rows, Weights weights, const RowTable& other, int depth,
                                      const Takes takes) const {
    constexpr int most_width = 4;
    const Index length = rows_.length();
    for (int first = 0; first < length; first += most_width) {
      const auto by_pairs = [=, to = rows_[0] + first, from = other.rows_[0] + first]<int width>() {
        for (int i = 0; i < rows; i += 2) {
          const int pair[] = {i, min(i + 1, rows - 1)};
          Vec sums[2][width] = {};
          for (int j = 0; j < depth; ++j) {
            unrolled<2>([&](int n) __attribute__((always_inline)) {
              if (!takes(pair[n], j)) return;
              const Vec by = splat(weights.at(pair[n], j));
              unrolled<width>(
                  [&](int v) { sums[n][v] = multiply_add(from[j * length + v], by, sums[n][v]); });
            });
          }
          unrolled<2>([&](int n) __attribute__((always_inline)) {
            if (i + n == rows) return;
            Vec* const row = to + (i + n) * length;
            unrolled<width>([&](int v) { row[v] = adds ? row[v] + sums[n][v] : sums[n][v]; });
          });
        }
      };
      with_width<most_width>(static_cast<int>(length - first), by_pairs);
    }
  }

 private:
  static constexpr int block = min(4, lanes);

  /// Takes `group` of the other's rows, and enough of these to have a product for each lane.
  template <int group>
  [[gnu::always_inline]] void dot_by(int count, const RowTable& other, int first,
                                     PerRow* dots) const {
    constexpr int step = lanes / group;
    const Index length = rows_.length();
    const Vec* const b = other.rows_[first];
    for (int i = 0; i < count; i += step) {
      const Vec* const a = rows_[i];
      Vec products[lanes] = {};
#pragma GCC unroll 1
      for (Index v = 0; v < length; ++v) {
        unrolled<lanes>([&](int n) __attribute__((always_inline)) {
          products[n] =
              multiply_add(a[n / group * length + v], b[n % group * length + v], products[n]);
        });
      }
      const PerRow sums{sum_each(products)};
      for (Index n = 0; n < min(step, count - i); ++n) {
        __builtin_memcpy(dots[i + n].numbers() + first, sums.numbers() + n * group,
                         group * sizeof(Real));
      }
    }
  }

  /// Asks meanwhile for as many rows again, which are those of the next tile or the next head.
  template <class Byte, class Visit>
  [[gnu::always_inline]] void for_each_vector(const RowsOf<Byte>& rows, const Visit& visit) const {
    const Index ahead = rows.count * rows.array.row_stride;
    with_access(rows.array, [&, channels = channels_,
                             count = rows.count](const auto access) __attribute__((always_inline)) {
      Vec* x = rows_[0];  // NOLINT(misc-const-correctness): some visitors write.
      for (int r = 0; r < count; ++r) {
        Byte* at = rows.first[r];
        for (int left = channels; left > 0; left -= lanes, at += lanes * access.column_stride) {
          const std::uintptr_t next = reinterpret_cast<std::uintptr_t>(at) + ahead;
          // NOLINTNEXTLINE(performance-no-int-to-ptr)
          __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
          visit(access, at, min(lanes, left), *x++);
        }
      }
    });
  }

  Table<Vec> rows_;
  int channels_;
};

}  // namespace rapt::cpu::RAPT_ISA
