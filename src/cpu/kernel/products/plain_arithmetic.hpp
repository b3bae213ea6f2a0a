// The matrix products in Real, for operands of any type. paired_arithmetic.hpp has the same names.
#pragma once

#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernel/products/gradient_sums.hpp"
#include "cpu/kernel/products/key_rows.hpp"
#include "cpu/kernel/products/register_tile.hpp"
#include "cpu/kernel/score/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr int panel_channels = 16;
static_assert(panel_channels % lanes == 0 && panel_channels % register_rows == 0);

/// A few channels of every key. The spare row keeps panels out of each other's cache sets.
struct Panel {
  Vec rows[tile_keys + 1][panel_channels / lanes];

  const Real* at(int key, int channel) const {
    return reinterpret_cast<const Real*>(rows) + (key * panel_channels + channel);
  }
};

/// A tile of K or V, copied once for all the strips of a block. The copy settles type and strides,
/// so the multiplies know theirs at compile time, and rows a power of two apart do not collide.
class Panels {
 public:
  Panels(Arena& arena, int channels)
      : panels_(arena.take<Panel>(ceil_div(channels, panel_channels))), channels_(channels) {}

  int channels() const { return channels_; }
  const Panel* begin() const { return panels_; }
  const Real* at(int key, unsigned channel) const {
    return panels_[channel / panel_channels].at(key, static_cast<int>(channel % panel_channels));
  }

  /// `channel` is the first of a vector.
  Vec vector(int key, unsigned channel) const { return vector_at(panels_, key, channel / lanes); }

  /// Whether every number that was loaded last is finite.
  bool finite() const { return finite_; }

  [[gnu::noinline]] void load(const KeySlice& from, const KeyTile& tile) {
    KeyRows rows;
    rows.locate(from, tile.kv_head, tile.keys());
    // Copies, since the compiler must assume that a store through Vec& changes anything else.
    const auto copy_all = [&rows, tile, this](const auto access) {
      const int channels = channels_;
      const int whole = channels / lanes;
      Panel* const panels = panels_;
      Bits faults{};
      for (int key = 0; key < tile.count; key += most_keys_per_step) {
        const std::byte* row[most_keys_per_step];
        unrolled<most_keys_per_step>([&](int n) { row[n] = rows.of_key[key + n]; });
        const auto copy = [&](int v, int width) __attribute__((always_inline)) {
          unrolled<most_keys_per_step>([&](int n) __attribute__((always_inline)) {
            const Vec x = access.load(row[n] + v * lanes * access.column_stride, width);
            faults |= Bits(x * 0);
            vector_at(panels, key + n, v) = x;
          });
        };
        for (int v = 0; v < whole; ++v) copy(v, lanes);
        if (channels % lanes != 0) copy(whole, channels % lanes);
      }
      finite_ = !any(Vec(faults) != 0);
    };
    with_stored_type(from.dtype,
                     [&]<DType dtype>() { with_access_as<dtype>(from.column_stride, copy_all); });
  }

  Real number(int key, int channel) const { return *at(key, channel); }

  /// Zeroes the numbers that are not finite in a tile of `count` keys, and returns their keys.
  KeySet zero_non_finite(int count) {
    KeySet faulty = 0;
    for (int key = 0; key < count; ++key) {
      Mask faults{};
      for (int v = 0; v < ceil_div(channels_, lanes); ++v) {
        Vec& x = vector_at(panels_, key, v);
        faults |= ~is_finite(x);
        x = is_finite(x) ? x : Vec{};
      }
      faulty |= KeySet{any(faults)} << key;
    }
    return faulty;
  }

 private:
  static Vec& vector_at(Panel* panels, int key, unsigned v) {
    constexpr unsigned per_panel = panel_channels / lanes;
    return panels[v / per_panel].rows[key][v % per_panel];
  }

  Panel* panels_;
  int channels_;
  bool finite_ = true;
};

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

  /// dots[key] = Σ_c tile[key][c] · columns[c], as in Q Kᵀ, or with `adds` +=. A few keys beside
  /// the run get junk.
  template <bool adds = false>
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
          to[row][v] = adds ? to[row][v] + sum : sum;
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

  /// totals[key] += Σ_row weights[key][row] · rows[row], as in Pᵀ dO and dSᵀ Q.
  [[gnu::noinline]] void add_over_rows(const Rows& rows, Index n, Scores weights,
                                       const TileSums& totals) {
    const KeyRun run = weights.keys;
    for (int chunk = 0; chunk < totals.chunks.count; ++chunk) {
      with_width(totals.chunks.width(chunk), [=, this, lines = rows.of(n, chunk),
                                              add = totals.adder(chunk, run)]<int width>() {
        for (int key = run.begin - run.begin % register_rows; key < run.end; key += register_rows) {
          const KeyRun seeing = weights.rows_that_see({key, key + register_rows});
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
