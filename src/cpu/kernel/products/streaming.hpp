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

  /// A list of runs, the last of which is endless.
  using Runs = const Run*;

  explicit Lookahead(Runs runs) : run_(runs), at_(runs->begin), end_(runs->end) {}

  template <int bytes>
  [[gnu::always_inline]] void advance() {
#pragma GCC unroll 4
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

/// scores[key][r] = queries[r] · keys[key], for the keys of `run`. A step takes `wide` vectors of
/// channels, which divides their count.
template <DType dtype, int rows, int wide>
[[gnu::noinline]] void stream_dots_by(const KeyRows& keys, KeyRun run, int channels,
                                      const Vec* queries, PackedScores& scores,
                                      Lookahead::Runs next) {
  constexpr RowAccess<dtype, true> access{RowAccess<dtype, true>::element_bytes};
  constexpr Index vector_bytes = lanes * access.column_stride;
  Lookahead ahead(next);
  // A lone row outruns its prefetches, and then only reads in plain order get the hardware's help.
  constexpr int step = rows == 1 ? 1 : min(sums_in_flight / rows, most_keys_per_step);
  const Index vectors = ceil_div(channels, lanes);
  const Index whole = channels / lanes;
  const int rest = wide == 1 ? channels % lanes : 0;

  // Each line of scores has a lane for each of `lanes` products, which may take several steps.
  constexpr int per_step = step * rows;
  constexpr int steps = ceil_div(lanes, per_step);
  Vec products[steps * per_step];
  unrolled<steps * per_step>([&](int n) { products[n] = Vec{}; });
  Index line = 0;
  for (int first = run.begin; first < run.end; first += steps * step) {
    const int needed = steps == 1 ? 1 : min(steps, ceil_div(run.end - first, step));
    for (int n = 0; n < needed; ++n) {
      const std::byte* const* const row = keys.of_key + first + Index{n} * step;
      Vec sums[per_step] = {};
      const auto add = [&](Index v, int width) __attribute__((always_inline)) {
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
      const auto add_wide = [&](Index v) __attribute__((always_inline)) {
        ahead.advance<vector_bytes * wide * step>();
        unrolled<wide>([&](int i) __attribute__((always_inline)) { add(v + i, lanes); });
      };
      // The first step stands outside the loop, which short heads then never enter.
      if (wide > 1) add_wide(0);
      for (Index v = wide > 1 ? wide : 0; v < whole; v += wide) add_wide(v);
      if (rest != 0) {
        ahead.advance<step * vector_bytes>();
        add(whole, rest);
      }
      unrolled<per_step>([&](int i) { products[n * per_step + i] = sums[i]; });
    }
    unrolled<steps * per_step / lanes>([&](int n) __attribute__((always_inline)) {
      Vec group[lanes];
      unrolled<lanes>([&](int i) { group[i] = products[n * lanes + i]; });
      scores.lines[line++] = sum_each(group);
    });
  }
  if (const int used = run.size() * rows; used % lanes != 0) {
    Vec& last = scores.lines[used / lanes];
    last = lanes_before(used % lanes) ? last : splat(-infinity);
  }
}

/// A lone row has one multiply-add for each vector, which is less work than a turn of the loop.
template <DType dtype, int rows>
void stream_dots(const KeyRows& keys, KeyRun run, int channels, const Vec* queries,
                 PackedScores& scores, Lookahead::Runs next) {
  auto* by = stream_dots_by<dtype, rows, 1>;
  if constexpr (rows == 1) {
    if (channels % (2 * lanes) == 0) by = stream_dots_by<dtype, rows, 2>;
    if (channels % (4 * lanes) == 0) by = stream_dots_by<dtype, rows, 4>;
  }
  by(keys, run, channels, queries, scores, next);
}

/// The weights of a group of rows, and the values that they are to be applied to.
struct Weighing {
  Vec shrink;  ///< The factors of the rows' totals, in the first lanes.
  const KeyRows& values;
  KeySet keys;
  const PackedScores& weights;
  int first_key;           ///< The key at which `weights` begins.
  unsigned of_rows = ~0U;  ///< Bit r tells whether row r is to be added to.
};

/// Does the work of stream_sums for `wide` vectors from `first` on, each of `width` channels. A
/// row of `totals` has `vectors`.
template <DType dtype, int rows, int wide>
[[gnu::always_inline]] inline void stream_some_sums(const Weighing& by, Index first, int width,
                                                    Vec* totals, Index vectors, Lookahead& ahead) {
  constexpr RowAccess<dtype, true> access{RowAccess<dtype, true>::element_bytes};
  constexpr Index vector_bytes = lanes * access.column_stride;
  const std::byte* const* const values = by.values.of_key + by.first_key;
  const Real* const weights = by.weights.numbers();
  const KeySet keys = by.keys >> by.first_key;

  // Too few sums would each wait for their own last term, so even and odd keys are summed apart.
  constexpr int chains = rows * wide <= 4 ? 2 : 1;
  constexpr KeySet of_chain = chains == 1 ? ~KeySet{0} : 0x5555555555555555;
  Vec sums[chains][rows][wide] = {};
  const auto add_next = [&](KeySet& rest, int chain) __attribute__((always_inline)) {
    const Index key = __builtin_ctzll(rest);
    rest &= rest - 1;
    ahead.advance<wide * vector_bytes>();
    unrolled<wide>([&](int v) __attribute__((always_inline)) {
      const Vec x = access.load(values[key] + (first + v) * vector_bytes, width);
      unrolled<rows>([&](int r) {
        sums[chain][r][v] = multiply_add(splat(weights[key * rows + r]), x, sums[chain][r][v]);
      });
    });
  };
  for (KeySet even = keys & of_chain, odd = keys & ~of_chain; (even | odd) != 0;) {
    if (even != 0) [[likely]]
      add_next(even, 0);
    if (chains > 1 && odd != 0) [[likely]]
      add_next(odd, chains - 1);
  }
  unrolled<rows>([&](int r) __attribute__((always_inline)) {
    if (!contains(by.of_rows, r)) return;
    unrolled<wide>([&](int v) {
      Vec& total = totals[r * vectors + first + v];
      total = multiply_add(total, splat(by.shrink[r]),
                           chains == 1 ? sums[0][r][v] : sums[0][r][v] + sums[chains - 1][r][v]);
    });
  });
}

/// totals[r] = totals[r] · shrink[r] + Σ_key weights[key][r] · values[key], summed from zero.
template <DType dtype, int rows>
[[gnu::noinline]] void stream_sums(const Weighing& by, int channels, Vec* totals,
                                   Lookahead::Runs next) {
  Lookahead ahead(next);
  const Index vectors = ceil_div(channels, lanes);
  Index v = 0;
  const auto add_by = [&]<int wide>() __attribute__((always_inline)) {
    if constexpr (rows * wide <= sums_in_flight) {
      for (; (v + wide) * lanes <= channels; v += wide) {
        stream_some_sums<dtype, rows, wide>(by, v, lanes, totals, vectors, ahead);
      }
    }
  };
  add_by.template operator()<8>();
  add_by.template operator()<4>();
  add_by.template operator()<2>();
  for (; v < vectors; ++v) {
    const int width = min<int>(lanes, static_cast<int>(channels - v * lanes));
    stream_some_sums<dtype, rows, 1>(by, v, width, totals, vectors, ahead);
  }
}

/// Calls body<count>(first) for groups of rows that cover `rows`. The last may overhang.
template <class Body>
[[gnu::always_inline]] inline void for_each_row_group(int rows, const Body& body) {
  for (int first = 0; first < rows; first += most_packed_rows) {
    if (rows - first == 1) return body.template operator()<1>(first);
    if (rows - first == 2) return body.template operator()<2>(first);
    body.template operator()<most_packed_rows>(first);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
