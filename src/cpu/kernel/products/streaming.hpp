// The two products for a few rows, as in decoding. Each number of K and V is used only a few times,
// so it is widened in a register as it streams by, with the channels across the lanes.
#pragma once

#include "cpu/kernel/products/key_rows.hpp"
#include "cpu/kernel/score/scores.hpp"
#include "cpu/kernel/simd/lookahead.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Enough to hide the latency of a multiply-add, with registers left for its operands.
inline constexpr int sums_in_flight = 2 * register_rows;
static_assert(sums_in_flight % lanes == 0 && sums_in_flight <= KeyRows::repeats);

/// Returns `x`, of which the compiler then knows nothing.
template <class T>
[[gnu::always_inline]] inline T opaque(T x) {
  asm volatile("" : "+r"(x));
  return x;
}

/// Returns `x` for several rows to use. With AVX, GCC would load it anew in each multiply-add.
template <int rows>
[[gnu::always_inline]] inline Vec shared_by(Vec x) {
#ifdef __AVX2__
  if constexpr (rows > 1) asm("" : "+v"(x));
#endif
  return x;
}

/// The rows of a run of keys. Heads share one list, and differ in their offset.
struct StreamedRows {
  const std::byte* const* of_key;
  Index offset;
  int count;
};

/// Reads the adjacent numbers of a row, as 1 / `factor` of their values. The products apply the
/// factor to their sums, which changes no bit, since it is a power of two.
template <DType dtype>
struct Stream {
  static constexpr bool is_fp8 = dtype == DType::f8_e4m3;
  static constexpr Real factor = is_fp8 ? Format<DType::f8_e4m3>::half_factor : 1;
  static constexpr int vector_bytes = sizeof(typename Format<dtype>::Stored);

  /// Reads `width` numbers, from 1 to `lanes`.
  [[gnu::always_inline]] static Vec load(const std::byte* from, int width) {
    if constexpr (is_fp8) {
      Bytes x;
      width == lanes ? (void)__builtin_memcpy(&x, from, sizeof x) : load_first(x, from, width);
      return from_float16(Format<dtype>::to_halves(extend_sign(x)));
    } else {
      return RowAccess<dtype, true>{vector_bytes / lanes}.load(from, width);
    }
  }

  /// Calls use(v, numbers) for `wide` vectors. Only a single one may have a `width` under `lanes`.
  template <int wide, int rows, class Use>
  [[gnu::always_inline]] static void read(const std::byte* from, int width, const Use& use) {
    if constexpr (is_fp8 && wide > 1) {
      // Halves fill only half a register, so two vectors are decoded for the price of one.
      unrolled<wide / 2>([&](int n) __attribute__((always_inline)) {
        Vector<std::int8_t, 2 * lanes> x;
        __builtin_memcpy(&x, from + n * sizeof x, sizeof x);
        const auto both = Format<dtype>::to_halves(extend_sign(x));
        Halves halves[2];
        __builtin_memcpy(halves, &both, sizeof both);
        use(2 * n, from_float16(halves[0]));
        use(2 * n + 1, from_float16(halves[1]));
      });
    } else {
      unrolled<wide>([&](int v) __attribute__((always_inline)) {
        use(v, shared_by<rows>(load(from + Index{v} * vector_bytes, width)));
      });
    }
  }
};

/// Calls body<wide>(first, width) for steps of `wide` vectors, at most `most`, that cover the
/// channels in order. Only the last vector's width can be under `lanes`.
template <int most, class Body>
[[gnu::always_inline]] inline void for_each_step(int channels, const Body& body, Index first = 0) {
  for (; (first + most) * lanes <= channels; first += most) {
    body.template operator()<most>(first, lanes);
  }
  if constexpr (most > 1) {
    for_each_step<most / 2>(channels, body, first);
  } else if (channels % lanes != 0) {
    body.template operator()<1>(first, channels % lanes);
  }
}

/// Lane i of the result is the sum of the lanes of vectors[i], added in an order that is the same
/// for every i.
template <int block = lanes / 2>
[[gnu::always_inline]] inline Vec sum_each(Vec (&vectors)[lanes]) {
  // Half of the lanes stay where they are, and a blend is cheaper than a shuffle.
  constexpr auto stay = [](int lane) { return (lane & block) != 0 ? lanes + lane : lane; };
  constexpr auto move = [](int lane) {
    return (lane & block) != 0 ? lanes + lane - block : lane + block;
  };
  unrolled<block>([&](int n) __attribute__((always_inline)) {
    const Vec a = vectors[n];
    const Vec b = vectors[n + block];
    vectors[n] = shuffle(a, b, stay) + shuffle(a, b, move);
  });
  if constexpr (block > 1) return sum_each<block / 2>(vectors);
  return vectors[0];
}

/// scores[key][r] = queries[r] · keys[key].
template <DType dtype, int rows>
[[gnu::noinline]] void stream_dots(const StreamedRows& keys, int channels, const Vec* queries,
                                   PackedScores& scores, Lookahead& lookahead) {
  using From = Stream<dtype>;
  constexpr int pitch = packed_pitch(rows);
  constexpr int step = sums_in_flight / pitch;
  constexpr int most_wide = rows == 1 ? 4 : rows == 2 || From::is_fp8 ? 2 : 1;
  const Index vectors = ceil_div(channels, lanes);
  Lookahead::Cursor ahead = lookahead.cursor;
  Vec* line = scores.lines;  // NOLINT(misc-const-correctness): a lambda writes through it.
  const Index offset = keys.offset;
  for (auto *first = keys.of_key, *end = first + keys.count; first < end; first += step) {
    Vec sums[sums_in_flight / lanes][lanes] = {};
    const auto add = [&]<int wide>(Index v, int width) __attribute__((always_inline)) {
      constexpr int bytes = wide * From::vector_bytes;
      constexpr int per_advance = min(ceil_div(2 * cache_line_bytes, bytes), step);
      // Many addresses would be spilled if the compiler kept them from one step to the next.
      const std::byte* const* const row = step > 4 ? opaque(first) : first;
      const Index at = offset + v * From::vector_bytes;
      unrolled<step>([&](int i) __attribute__((always_inline)) {
        if (i % per_advance == 0) ahead.advance<per_advance * bytes>();
        From::template read<wide, rows>(
            row[i] + at, width, [&](int n, Vec k) __attribute__((always_inline)) {
              unrolled<rows>([&](int r) __attribute__((always_inline)) {
                Vec& sum = sums[(i * pitch + r) / lanes][(i * pitch + r) % lanes];
                sum = multiply_add(k, queries[r * vectors + v + n], sum);
              });
            });
      });
    };
    for_each_step<most_wide>(channels, add);
    unrolled<sums_in_flight / lanes>(
        [&](int n) __attribute__((always_inline)) { *line++ = sum_each(sums[n]) * From::factor; });
  }
  scores.end_at(keys.count * pitch);
  lookahead.cursor = ahead;
}

/// stream_dots for a lone row of a large head. A lone row outruns its prefetches, and then only
/// reads in plain order get the hardware's help, so this takes one key at a time.
template <DType dtype>
[[gnu::noinline]] void stream_lone_dots(const StreamedRows& keys, int channels, const Vec* query,
                                        PackedScores& scores, Lookahead& lookahead) {
  using From = Stream<dtype>;
  const std::byte* const* const row = keys.of_key;
  const Index offset = keys.offset;
  Lookahead::Cursor ahead = lookahead.cursor;
  for (Index line = 0, lines = ceil_div(keys.count, lanes); line < lines; ++line) {
    Vec sums[lanes];
#pragma GCC unroll 1
    for (int i = 0; i < lanes; ++i) {
      const std::byte* const key = row[line * lanes + i] + offset;
      Vec sum{};
      for_each_step<4>(channels, [&]<int wide>(Index v, int width) __attribute__((always_inline)) {
        ahead.advance<wide * From::vector_bytes>();
        From::template read<wide, 1>(key + v * From::vector_bytes, width, [&](int n, Vec k) {
          sum = multiply_add(k, query[v + n], sum);
        });
      });
      sums[i] = sum;
    }
    scores.lines[line] = sum_each(sums) * From::factor;
  }
  scores.end_at(keys.count);
  lookahead.cursor = ahead;
}

/// stream_dots for a lone row and `count` keys that are adjacent, as in a K that is stored
/// transposed. Each of its lanes is a vector here, so the sums have its order and its bits.
template <DType dtype>
[[gnu::noinline]] void stream_transposed_dots(const std::byte* keys, Index channel_stride,
                                              int count, int channels, const Real* query,
                                              PackedScores& scores, Lookahead& lookahead) {
  using From = Stream<dtype>;
  constexpr int per_advance = min(lanes, 4);
  Lookahead::Cursor ahead = lookahead.cursor;
  for (int first = 0; first < count; first += lanes, keys += From::vector_bytes) {
    const int width = min(lanes, count - first);
    Vec sums[lanes] = {};
    for (int c = 0; c < channels; c += lanes) {
      unrolled<lanes>([&](int n) __attribute__((always_inline)) {
        if (c + n >= channels) return;
        if (n % per_advance == 0) ahead.advance<per_advance * From::vector_bytes>();
        const Vec k = From::load(keys + (c + n) * channel_stride, width);
        sums[n] = multiply_add(k, splat(query[c + n]), sums[n]);
      });
    }
    unrolled<lanes - 1>([&](int n) {
      const int from = lanes - 1 - n;  // Each half of the vectors is added to the half before it.
      sums[from - (1 << (31 - __builtin_clz(from)))] += sums[from];
    });
    scores.lines[first / lanes] = sums[0] * From::factor;
  }
  scores.end_at(count);
  lookahead.cursor = ahead;
}

/// The weights of a group of rows, and what is to be done with their sums.
struct Weighing {
  Vec shrink;  ///< The factors of the rows' totals, in the first lanes.
  const PackedScores& weights;
  unsigned of_rows = ~0U;  ///< Bit r tells whether row r is to be added to.
};

/// totals[r] = totals[r] · shrink[r] + Σ_key weights[key][r] · values[key], summed from zero.
template <DType dtype, int rows>
[[gnu::noinline]] void stream_sums(const StreamedRows& values, int channels, const Weighing& by,
                                   Vec* totals, Lookahead& lookahead) {
  using From = Stream<dtype>;
  constexpr int pitch = packed_pitch(rows);
  const Index vectors = ceil_div(channels, lanes);
  const std::byte* const* const row = values.of_key;
  const Index count = values.count;
  const Real* const weights = by.weights.numbers();
  Lookahead::Cursor ahead = lookahead.cursor;
  const auto add = [&]<int wide>(Index first, int width) __attribute__((always_inline)) {
    // Too few sums would each wait for their own last term, so the keys take turns at several.
    constexpr int chains = max(min(8 / (pitch * wide), 4), 1);
    constexpr int bytes = wide * From::vector_bytes;
    constexpr int per_advance = min(ceil_div(2 * cache_line_bytes, bytes), chains);
    Vec sums[chains][rows][wide] = {};
    const Index at = values.offset + first * From::vector_bytes;
    const auto add_key = [&](Index key, int chain) __attribute__((always_inline)) {
      From::template read<wide, rows>(
          row[key] + at, width, [&](int v, Vec x) __attribute__((always_inline)) {
            unrolled<rows>([&](int r) __attribute__((always_inline)) {
              sums[chain][r][v] =
                  multiply_add(splat(weights[key * pitch + r]), x, sums[chain][r][v]);
            });
          });
    };
    Index key = 0;
    for (; key + chains <= count; key += chains) {
      unrolled<chains>([&](int chain) __attribute__((always_inline)) {
        if (chain % per_advance == 0) ahead.advance<per_advance * bytes>();
        add_key(key + chain, chain);
      });
    }
    for (; chains > 1 && key < count; ++key) add_key(key, 0);
    unrolled<rows * wide>([&](int n) __attribute__((always_inline)) {
      const int r = n / wide;
      Vec sum = sums[0][r][n % wide];
      unrolled<chains - 1>([&](int chain) { sum += sums[chain + 1][r][n % wide]; });
      Vec& total = totals[r * vectors + first + n % wide];
      if (!contains(by.of_rows, r)) return;
      total = multiply_add(total, splat(by.shrink[r]), sum * From::factor);
    });
  };
  for_each_step<min(sums_in_flight / pitch, 8)>(channels, add);
  lookahead.cursor = ahead;
}

}  // namespace rapt::cpu::RAPT_ISA
