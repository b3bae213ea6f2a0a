// The matrix products on pairs of bfloat16, with sums in float32. plain_arithmetic.hpp has the same
// names, and says what they do.
#pragma once

#include "cpu/kernel/products/gradient_sums.hpp"
#include "cpu/kernel/products/pair_engines.hpp"
#include "cpu/kernel/score/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Only weights are rounded. So a row takes just the power of two in its factor, which is exact and
/// keeps its sums in range, and the rest is left for those sums.
class PairedColumns {
 public:
  PairedColumns(Arena& arena, Index strips, int channels)
      : channels_(channels),
        pairs_(arena, strips, ceil_div(channels, paired_lanes) * lanes),
        factors_(arena.take<PerRow>(strips)) {}

  [[gnu::noinline]] void load(Index n, const Strip& strip, const Slice from, const PerRow& factor) {
    for (int v = 0; v < strip.vectors; ++v) {
      constexpr std::uint32_t exponent = 0x7f800000;
      const Vec power = Vec(Words(factor[v]) & exponent);
      factors_[n][v] = Vec((Words(factor[v]) & ~exponent) | Words(splat(1)));
      const std::byte* rows[lanes];
      strip.find_rows(from, v, rows);
      for (int panel = 0; panel * paired_lanes < channels_; ++panel) {
        Words loaded[lanes];
        for (int r = 0; r < lanes; ++r) loaded[r] = read_pairs(from, rows[r], panel, channels_);
        transpose([&](int r) { return Vec(loaded[r]); },
                  [to = pairs_[n] + Index{panel} * lanes, v, power](int i, Vec x) {
                    to[i][v] = Words(first_of(Words(x)) * power) >> 16 |
                               (Words(second_of(Words(x)) * power) & second_half);
                  });
      }
    }
  }

  Vec void_and_dot(Index n, int v, Mask is_void, const PerRow* other) {
    PairLine* const own = pairs_[n];
    Vec sum{};
    for (int c = 0; c < channels_; c += 2) {
      const Words pair = own[c / 2][v] = is_void ? Words{} : own[c / 2][v];
      sum = multiply_add(other[c + 1][v], second_of(pair), sum);
      sum = multiply_add(other[c][v], first_of(pair), sum);
    }
    return sum * factors_[n][v];
  }

  const PairLine* operator[](Index n) const { return pairs_[n]; }
  const PerRow& factor(Index n) const { return factors_[n]; }

 private:
  int channels_;
  Table<PairLine> pairs_;
  PerRow* factors_;
};

/// Q or dO of each strip, row by row. The rows' factors are applied to the weights instead.
class PairedRows {
 public:
  PairedRows(Arena& arena, Index strips, int channels)
      : channels_(channels),
        chunks_(arena, strips, Chunks(channels).count),
        factors_(arena.take<PerRow>(strips)) {}

  void load(Index n, const Strip& strip, const Slice& from, const PerRow& factor) {
    factors_[n] = factor;
    const auto put = [to = chunks_.cleared(n)](int chunk, int r, int v, Vec x) {
      x = is_finite(x) ? x : Vec{};
      to[chunk].lines[r / 2][v] |= r % 2 == 0 ? pair_lanes(x, Vec{}) : pair_lanes(Vec{}, x);
    };
    read_rows(strip, from, channels_, put);
  }

  const PairLine* of(Index n, int chunk) const { return chunks_[n][chunk].lines; }
  const PerRow& factor(Index n) const { return factors_[n]; }

 private:
  struct Chunk {
    PairLine lines[round_up(strip_rows / 2, lanes)];
  };

  int channels_;
  Table<Chunk> chunks_;
  PerRow* factors_;
};

template <class Engine>
class PairedArithmetic {
 public:
  using Tile = PairPanels;
  using Session = typename Engine::Session;
  using Columns = PairedColumns;
  using Rows = PairedRows;

  Prefetcher ahead;

  explicit PairedArithmetic(Arena& arena)
      : over_keys_(arena.take<PairLine>(tile_keys / 2)), over_rows_(arena, tile_keys, strip_rows) {}

  template <bool adds = false>
  [[gnu::noinline]] void dot(const Tile& tile, const Columns& columns, Index n, Scores dots) {
    const KeyRun pairs{0, ceil_div(tile.channels(), 2)};
    Engine::multiply({tile.by_key(), columns[n], dots.keys, pairs, dots.vectors}, ahead,
                     [to = dots.of_key, by = columns.factor(n)](int key, int v, Vec sum) {
                       to[key][v] = adds ? multiply_add(sum, by[v], to[key][v]) : sum * by[v];
                     });
  }

  [[gnu::noinline]] void add_weighted(const Tile& tile, Scores weights, const PerRow& shrink,
                                      PerRow* totals) {
    const KeyRun pairs = pair_keys(weights);
    Engine::multiply({tile.by_channel(), over_keys_, {0, tile.channels()}, pairs, weights.vectors},
                     ahead, [totals, by = shrink](int c, int v, Vec sum) {
                       totals[c][v] = multiply_add(totals[c][v], by[v], sum);
                     });
  }

  [[gnu::noinline]] void add_over_rows(const Rows& rows, Index n, Scores weights,
                                       const TileSums& totals) {
    pair_rows(weights, rows.factor(n));
    for (int chunk = 0; chunk < totals.chunks.count; ++chunk) {
      Engine::multiply({over_rows_,
                        rows.of(n, chunk),
                        weights.keys,
                        {0, ceil_div(weights.rows, 2)},
                        totals.chunks.width(chunk)},
                       ahead, totals.adder(chunk, weights.keys));
    }
  }

 private:
  /// Fills `over_keys_`, and returns the pairs that hold the run.
  KeyRun pair_keys(const Scores weights) const {
    constexpr int step = 2 * Engine::step;
    const KeyRun run = weights.keys;
    const KeyRun whole{run.begin - run.begin % step, round_up(run.end, step)};
    with_width(weights.vectors, [=, to = over_keys_]<int width>() {
      for (int key = whole.begin; key < whole.end; key += 2) {
        const auto weight = [=](int n, int v) {
          return n >= run.begin && n < run.end ? weights.of_key[n][v] : Vec{};
        };
        unrolled<width>(
            [=](int v) { to[key / 2][v] = pair_lanes(weight(key, v), weight(key + 1, v)); });
      }
    });
    return {whole.begin / 2, whole.end / 2};
  }

  /// Fills the run's keys in `over_rows_`. The spare lanes may hold any weight, even NaN.
  void pair_rows(const Scores weights, const PerRow factor) const {
    const Mask is_row = weights.rows_in_last_vector();
    with_width(weights.vectors, [=, to = over_rows_]<int width>() {
      for (int key = weights.keys.begin; key < weights.keys.end; ++key) {
        const auto weight = [=](int v) {
          if (v >= width) return Vec{};
          const Vec x = weights.of_key[key][v] * factor[v];
          return v < width - 1 ? x : is_row ? x : Vec{};
        };
        unrolled<ceil_div(width, 2)>([=](int panel) {
          to.at(key, panel) = pair_neighbours(weight(2 * panel), weight(2 * panel + 1));
        });
      }
    });
  }

  PairLine* over_keys_;   ///< The weights, where they are summed over the keys.
  PairMatrix over_rows_;  ///< The weights, where they are summed over the rows.
};

}  // namespace rapt::cpu::RAPT_ISA
