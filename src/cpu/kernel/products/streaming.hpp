// The two products for a few rows, as in decoding. Each number of K and V is used only a few times,
// so it is widened in a register as it streams by, with the channels across the lanes.
#pragma once

#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernel/products/key_rows.hpp"
#include "cpu/kernel/score/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Up to this many rows stream. More fill enough of the lanes to repay copying the tile.
inline constexpr int few_rows = min(8, strip_rows);

/// Enough to hide the latency of a multiply-add, with registers left for its operands.
inline constexpr int sums_in_flight = 2 * register_rows;

/// Fetches the memory that is needed next, in order, at the pace at which other memory is used.
/// It stops at the L2 cache, which can wait for several times as many lines as the L1.
class Lookahead {
 public:
  /// Addresses are numbers here, since the pace may carry them past an array's end.
  struct Run {
    std::uintptr_t begin;
    std::uintptr_t end;
  };
  static constexpr std::uintptr_t endless = ~std::uintptr_t{0};

  /// The last run is endless.
  explicit Lookahead(const Run* runs) : run_(runs), at_(runs->begin), end_(runs->end) {}

  template <int bytes>
  [[gnu::always_inline]] void advance() {
#pragma GCC unroll 1
    for (int done = 0; done < bytes; done += cache_line_bytes) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(at_ + done), 0, 2);
    }
    at_ += bytes;
    if (at_ < end_) [[likely]]
      return;
    *this = Lookahead(run_ + 1);
  }

 private:
  const Run* run_;
  std::uintptr_t at_;
  std::uintptr_t end_;
};

/// Lane i of the result is the sum of the lanes of vectors[i], added in an order that is the same
/// for every i.
template <int block = lanes / 2>
[[gnu::always_inline]] inline Vec sum_each(Vec (&vectors)[lanes]) {
  unrolled<block>([&](int n) {
    swap_blocks<block>(vectors[n], vectors[n + block], std::make_integer_sequence<int, lanes>{});
    vectors[n] += vectors[n + block];
  });
  if constexpr (block > 1) return sum_each<block / 2>(vectors);
  return vectors[0];
}

/// scores[key][first_row + r] = queries[r] · keys[key]. Later rows get junk.
template <DType dtype, int rows>
[[gnu::noinline]] void stream_dots(const KeyRows& keys, int channels, const Vec* queries,
                                   const Scores scores, int first_row, Lookahead ahead) {
  constexpr RowAccess<dtype, true> access{RowAccess<dtype, true>::element_bytes};
  constexpr Index vector_bytes = lanes * access.column_stride;
  // A lone row outruns its prefetches, and then only reads in plain order get the hardware's help.
  constexpr int step = rows == 1 ? 1 : min(sums_in_flight / rows, most_keys_per_step);
  const Index vectors = ceil_div(channels, lanes);
  const int count = scores.keys.end - scores.keys.begin;

  // Each vector of `dots` has a lane for each of `lanes` products, which may take several steps.
  constexpr int per_step = step * rows;
  constexpr int steps = ceil_div(lanes, per_step);
  Vec dots[ceil_div(tile_keys * rows, lanes) + per_step + 1];
  Vec* next = dots;
  for (int first = 0; first < count; first += steps * step) {
    Vec products[steps * per_step];
    for (int n = 0; n < steps; ++n) {
      const std::byte* const* const row =
          keys.of_key + scores.keys.begin + min(first + n * step, count - 1);
      Vec sums[per_step] = {};
      const auto add = [&](Index v, int width) __attribute__((always_inline)) {
        ahead.advance<step * vector_bytes>();
        Vec k[step];
        unrolled<step>([&](int i) __attribute__((always_inline)) {
          k[i] = access.load(row[i] + v * vector_bytes, width);
        });
        unrolled<rows>([&](int r) {
          const Vec q = queries[r * vectors + v];
          unrolled<step>(
              [&](int i) { sums[i * rows + r] = multiply_add(k[i], q, sums[i * rows + r]); });
        });
      };
      for (Index v = 0; v < channels / lanes; ++v) add(v, lanes);
      if (channels % lanes != 0) add(channels / lanes, channels % lanes);
      unrolled<per_step>([&](int i) { products[n * per_step + i] = sums[i]; });
    }
    unrolled<steps * per_step / lanes>([&](int n) __attribute__((always_inline)) {
      Vec group[lanes];
      unrolled<lanes>([&](int i) { group[i] = products[n * lanes + i]; });
      *next++ = sum_each(group);
    });
  }
  *next = Vec{};
  for (int n = 0; n < count; ++n) {
    __builtin_memcpy(scores.of_key[scores.keys.begin + n].numbers() + first_row,
                     reinterpret_cast<const Real*>(dots) + Index{n} * rows,
                     max(rows, lanes) * sizeof(Real));
  }
}

/// Some rows' weights, and the keys that they are to be applied to.
struct Weighing {
  const KeyRows& values;
  KeySet keys;
  const PerRow* weights;
  const PerRow& shrink;
  int first_row;
};

/// totals[r] = totals[r] · shrink[r] + Σ_key weights[key][r] · values[key], summed from zero.
template <DType dtype, int rows>
[[gnu::noinline]] void stream_sums(const Weighing by, int channels, Vec* totals, Lookahead ahead) {
  constexpr RowAccess<dtype, true> access{RowAccess<dtype, true>::element_bytes};
  constexpr Index vector_bytes = lanes * access.column_stride;
  const Index vectors = ceil_div(channels, lanes);

  const auto add = [&]<int wide>(Index first, int width) __attribute__((always_inline)) {
    Vec sums[rows * wide] = {};
    for (KeySet rest = by.keys; rest != 0; rest &= rest - 1) {
      const int key = __builtin_ctzll(rest);
      const Real* const weights = by.weights[key].numbers() + by.first_row;
      ahead.advance<wide * vector_bytes>();
      unrolled<wide>([&](int v) __attribute__((always_inline)) {
        const Vec x = access.load(by.values.of_key[key] + (first + v) * vector_bytes, width);
        unrolled<rows>([&](int r) {
          sums[r * wide + v] = multiply_add(splat(weights[r]), x, sums[r * wide + v]);
        });
      });
    }
    unrolled<rows * wide>([&](int n) {
      Vec& total = totals[n / wide * vectors + first + n % wide];
      total = multiply_add(total, splat(by.shrink.of_row(by.first_row + n / wide)), sums[n]);
    });
  };

  constexpr int wide = min(sums_in_flight / rows, 8);
  Index v = 0;
  for (; (v + wide) * lanes <= channels; v += wide) add.template operator()<wide>(v, lanes);
  if constexpr (wide >= 4) {
    if ((v + wide / 2) * lanes <= channels) {
      add.template operator()<wide / 2>(v, lanes);
      v += wide / 2;
    }
  }
  for (; v < vectors; ++v) {
    add.template operator()<1>(v, min<int>(lanes, static_cast<int>(channels - v * lanes)));
  }
}

/// Calls body<dtype, count>(first) for groups of rows that cover `rows`. The last may overhang.
template <class Body>
[[gnu::always_inline]] inline void for_each_row_group(DType stored, int rows, const Body& body) {
  with_stored_type(stored, [&]<DType dtype>() {
    for (int first = 0; first < rows; first += 4) {
      if (rows - first == 1) return body.template operator()<dtype, 1>(first);
      if (rows - first == 2) return body.template operator()<dtype, 2>(first);
      body.template operator()<dtype, 4>(first);
    }
  });
}

}  // namespace rapt::cpu::RAPT_ISA
