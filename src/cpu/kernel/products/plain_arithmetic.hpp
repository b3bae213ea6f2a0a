// The matrix products in Real, for operands of any type. paired_arithmetic.hpp has the same names.
#pragma once

#include "cpu/kernel/products/key_gradients.hpp"
#include "cpu/kernel/products/panels.hpp"
#include "cpu/kernel/products/register_tile.hpp"
#include "cpu/kernel/score/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// An operand's rows each have a factor. Here it is folded in as they are copied.
class PlainArithmetic {
 public:
  using Tile = Panels;

  /// What a thread must hold while it multiplies.
  struct Session {};

  /// Q or dO of each strip, column by column.
  class Columns {
   public:
    Columns(Arena& arena, Index strips, int channels)
        : channels_(channels), columns_(arena, strips, padded(channels)) {}

    void load(Index n, const Strip& strip, const Slice& from, const PerRow& factor) {
      strip.read_columns(from, 0, channels_, factor, columns_[n]);
    }

    /// Each row's sum of products with `other`, in the order of `dot`. Rows that are `is_void`
    /// first become zeros, whatever they held.
    Vec void_and_dot(Index n, int v, Mask is_void, const PerRow* other) {
      PerRow* const own = columns_[n];
      Vec sum{};
      for (int c = 0; c < channels_; ++c) {
        own[c][v] = is_void ? Vec{} : own[c][v];
        sum = multiply_add(other[c][v], own[c][v], sum);
      }
      return sum;
    }

    const PerRow* operator[](Index n) const { return columns_[n]; }

   private:
    int channels_;
    Table<PerRow> columns_;
  };

  /// Q or dO of each strip, row by row.
  class Rows {
   public:
    Rows(Arena& arena, Index strips, int channels)
        : channels_(channels), chunks_(arena, strips, Chunks(channels).count) {}

    /// Numbers that are not finite become zeros, since a weight of zero would not stop them.
    void load(Index n, const Strip& strip, const Slice& from, const PerRow& factor) {
      const auto put = [to = chunks_[n], by = factor.numbers()](int chunk, int r, int v, Vec x) {
        const Vec scaled = x * by[r];
        to[chunk].rows[r][v] = is_finite(scaled) ? scaled : Vec{};
      };
      read_rows(strip, from, channels_, put);
    }

    const PerRow* of(Index n, int chunk) const { return chunks_[n][chunk].rows; }

   private:
    /// Each row's part of a chunk fills the front of one PerRow.
    struct Chunk {
      PerRow rows[strip_rows];
    };

    int channels_;
    Table<Chunk> chunks_;
  };

  Prefetcher ahead;

  explicit PlainArithmetic(Arena& /*arena*/) {}

  /// dots[key] = Σ_c tile[key][c] · columns[c], as in Q Kᵀ. A few keys beside the run get junk.
  [[gnu::noinline]] void dot(const Tile& tile, const Columns& columns, Index n, Scores dots) {
    dots.for_each_part([=, this, all = columns[n]]<int width>(int part, KeyRun run) {
      const PerRow* const first = from_vector(all, part);
      for (int key = run.begin - run.begin % register_rows; key < run.end; key += register_rows) {
        ahead.step(Index{width} * tile.channels());
        RegisterTile<width> sums;
        const Panel* panel = tile.begin();
        const PerRow* column = first;
        for (int left = tile.channels(); left > 0; left -= panel_channels) {
          sums.template add_products<panel_channels, 1>(panel->at(key, 0), column,
                                                        min(panel_channels, left));
          ++panel;
          column += panel_channels;
        }
        sums.for_each([to = from_vector(dots.of_key + key, part)](int row, int v, Vec sum) {
          to[row][v] = sum;
        });
      }
    });
  }

  /// totals[c] = totals[c] · shrink + Σ_key weights[key] · tile[key][c], as in P V. Summing each
  /// tile from zero keeps the rounding error of a long sequence low. `totals` is `padded`.
  [[gnu::noinline]] void add_weighted(const Tile& tile, Scores weights, const PerRow& shrink,
                                      PerRow* totals) {
    weights.for_each_part([=, this, &shrink]<int width>(int part, KeyRun run) {
      const PerRow* const first = from_vector(weights.of_key + run.begin, part);
      const Vec* const by = &shrink[part];
      for (int c = 0; c < tile.channels(); c += register_rows) {
        ahead.step(Index{width} * run.size());
        RegisterTile<width> sums;
        sums.template add_products<1, panel_channels>(tile.at(run.begin, c), first, run.size());
        sums.for_each([by, to = from_vector(totals + c, part)](int row, int v, Vec sum) {
          to[row][v] = multiply_add(to[row][v], by[v], sum);
        });
      }
    });
  }

  /// totals[key] += Σ_row weights[key][row] · rows[row], over `depth` rows, as in Pᵀ dO and dSᵀ Q.
  [[gnu::noinline]] void add_over_rows(const Rows& rows, Index n, int depth, Scores weights,
                                       const TileSums& totals) {
    const KeyRun run = weights.keys;
    for (int chunk = 0; chunk < totals.chunks.count; ++chunk) {
      with_width(totals.chunks.width(chunk), [=, this, lines = rows.of(n, chunk),
                                              add = totals.adder(chunk, run)]<int width>() {
        for (int key = run.begin - run.begin % register_rows; key < run.end; key += register_rows) {
          const KeyRun seeing = weights.rows_that_see({key, key + register_rows}, depth);
          ahead.step(Index{width} * seeing.size());
          RegisterTile<width> sums;
          sums.template add_products<strip_rows, 1>(weights.of_key[key].numbers() + seeing.begin,
                                                    lines + seeing.begin, seeing.size());
          sums.for_each([=](int row, int v, Vec sum) { add(key + row, v, sum); });
        }
      });
    }
  }
};

}  // namespace rapt::cpu::RAPT_ISA
