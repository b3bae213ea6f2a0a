// The products of the tangent passes for a KV head of so few rows that most lanes would be idle.
#pragma once

#include "cpu/kernel/products/plain_arithmetic.hpp"
#include "cpu/kernel/products/streaming.hpp"

namespace rapt::cpu::RAPT_ISA {

/// With more rows than this, to fill some of the lanes costs less than to sum across them all.
inline constexpr int most_narrow_rows = min(4, lanes / 2);

/// It takes one row at a time, with the channels across the lanes, and leaves its results where
/// PlainArithmetic would. Spare lanes keep whatever they held.
class NarrowArithmetic : PlainArithmetic {
 public:
  using PlainArithmetic::add_over_rows;
  using PlainArithmetic::ahead;
  using PlainArithmetic::PlainArithmetic;
  using PlainArithmetic::Rows;
  using PlainArithmetic::Session;
  using PlainArithmetic::Tile;

  /// The columns of the one strip, and the same numbers row by row.
  class Columns {
   public:
    Columns(Arena& arena, Index /*strips*/, int channels)
        : channels_(channels),
          columns_(arena, 1, channels),
          rows_(arena, most_narrow_rows, ceil_div(channels, lanes)) {}

    void load(Index /*n*/, const Strip& strip, const Slice& from, const PerRow& factor) {
      columns_.load(0, strip, from, factor);
      transpose_rows();
    }

    Vec void_and_dot(Index /*n*/, int v, Mask is_void, const PerRow* other) {
      const Vec sums = columns_.void_and_dot(0, v, is_void, other);
      transpose_rows();
      return sums;
    }

    const Vec* row(int r) const { return rows_[r]; }

   private:
    [[gnu::noinline]] void transpose_rows() const {
      for (int r = 0; r < most_narrow_rows; ++r) {
        Real* const row = reinterpret_cast<Real*>(rows_.cleared(r));
        for (int c = 0; c < channels_; ++c) row[c] = columns_[0][c].numbers()[r];
      }
    }

    int channels_;
    PlainArithmetic::Columns columns_;
    Table<Vec> rows_;
  };

  template <bool adds = false>
  void dot(const Tile& tile, const Columns& columns, Index /*n*/, Scores dots) {
    dot_by_rows(tile, columns, dots, adds);
  }

  [[gnu::noinline]] void add_weighted(const Tile& tile, Scores weights, const PerRow& shrink,
                                      PerRow* totals) {
    constexpr int most_width = 4;
    const KeyRun run = weights.keys;
    for (int first = 0; first < tile.channels(); first += most_width * lanes) {
      const int count = min(most_width * lanes, tile.channels() - first);
      ahead.step(Index{run.size()} * count / register_rows);
      for (int r = 0; r < weights.rows; ++r) {
        Real numbers[most_width * lanes];
        with_width<most_width>(ceil_div(count, lanes), [&]<int width>() {
          Vec sums[width] = {};
          for (int key = run.begin; key < run.end; ++key) {
            const Vec by = splat(weights.of_key[key].numbers()[r]);
            unrolled<width>([&](int v) {
              sums[v] = multiply_add(tile.vector(key, first + v * lanes), by, sums[v]);
            });
          }
          __builtin_memcpy(numbers, sums, sizeof sums);
        });
        const Real by = shrink.numbers()[r];
        for (int c = 0; c < count; ++c) {
          Real& total = totals[first + c].numbers()[r];
          total = total * by + numbers[c];
        }
      }
    }
  }

 private:
  /// Takes a key for each lane, so that one sum across the lanes finishes them all.
  [[gnu::noinline]] void dot_by_rows(const Tile& tile, const Columns& columns, Scores dots,
                                     bool adds) {
    const KeyRun run = dots.keys;
    for (int first = run.begin - run.begin % lanes; first < run.end; first += lanes) {
      ahead.step(Index{lanes} * tile.channels() / register_rows);
      for (int r = 0; r < dots.rows; ++r) {
        Vec products[lanes] = {};
#pragma GCC unroll 1
        for (int c = 0; c < tile.channels(); c += lanes) {
          const Vec x = columns.row(r)[c / lanes];
          unrolled<lanes>([&](int n) __attribute__((always_inline)) {
            products[n] = multiply_add(tile.vector(first + n, c), x, products[n]);
          });
        }
        const PerRow sums{sum_each(products)};
        for (int n = 0; n < lanes; ++n) {
          Real& to = dots.of_key[first + n].numbers()[r];
          to = adds ? to + sums.numbers()[n] : sums.numbers()[n];
        }
      }
    }
  }
};

}  // namespace rapt::cpu::RAPT_ISA
