// The two products of every pass, on tensor cores.
#pragma once

#include "cuda/device/layout/pairs.hpp"
#include "cuda/device/score/exponent.hpp"
#include "cuda/device/sm80/matrix.hpp"

namespace rapt::gpu {

/// e^x. It errs about as much as the rounding of a score of that size.
RAPT_INLINE float exponential(float x) { return fast_exp2(x * log2_e); }

/// sums + own · tileᵀ, summed over the channels in order.
template <class Own, class Tile>
RAPT_INLINE Scores dot(const Own& own, const Tile& tile, Scores sums = {}) {
  static_assert(Own::is_bfloat16 == Tile::is_bfloat16 && warp_columns % 16 == 0);
  const int own_row = first_row_of_warp() + lane() % 16;
  const int tile_row = first_column_of_warp() + lane() / 16 * 8 + lane() % 8;
  RAPT_UNROLLED
  for (int channel = 0; channel < Own::channels; channel += 16) {
    std::uint32_t a[variant::strips][4];
    RAPT_UNROLLED
    for (int strip = 0; strip < variant::strips; ++strip) {
      load_matrices(a[strip], own.place(own_row, lane() / 16, 16 * strip, channel));
    }
    RAPT_UNROLLED
    for (int n = 0; n < warp_columns / 8; n += 2) {
      std::uint32_t b[4];
      load_matrices(b, tile.place(tile_row, lane() / 8 % 2, 8 * n, channel));
      RAPT_UNROLLED
      for (int strip = 0; strip < variant::strips; ++strip) {
        multiply_add_matrices<Tile::is_bfloat16>(sums.blocks[strip][n], a[strip], b[0], b[1]);
        multiply_add_matrices<Tile::is_bfloat16>(sums.blocks[strip][n + 1], a[strip], b[2], b[3]);
      }
    }
  }
  return sums;
}

/// The second product, over one chunk of a tile's channels.
template <int channels, class Tile>
class WeightedSum {
 public:
  RAPT_INLINE WeightedSum(const Tile& tile, int chunk)
      : tile_(tile), first_(channels == Tile::channels ? 0 : chunk * channels) {}

  /// Each word of the tile passes through `filter`.
  template <class Filter>
  RAPT_INLINE void add(Fragment<channels>& sums, const Scores& weights,
                       const Filter& filter) const {
    RAPT_UNROLLED
    for (int step = 0; step < warp_columns / 16; ++step) {
      // The layout of two blocks of sums is that of one `a`.
      std::uint32_t a[variant::strips][4];
      RAPT_UNROLLED
      for (int n = 0; n < 4 * variant::strips; ++n) {
        const float* const two = &weights.blocks[n / 4][2 * step + n / 2 % 2][n % 2 == 0 ? 0 : 2];
        a[n / 4][n % 4] = pack_halves<is_bfloat16>(two[0], two[1]);
      }
      RAPT_UNROLLED
      for (int n = 0; n < channels / 8; n += 2) {
        std::uint32_t b[4];
        load(b, step, 8 * n);
        RAPT_UNROLLED
        for (std::uint32_t& word : b) word = filter(word);
        RAPT_UNROLLED
        for (int strip = 0; strip < variant::strips; ++strip) {
          multiply_add_matrices<is_bfloat16>(sums.blocks[strip][n], a[strip], b[0], b[1]);
          multiply_add_matrices<is_bfloat16>(sums.blocks[strip][n + 1], a[strip], b[2], b[3]);
        }
      }
    }
  }

  /// Whether all of the warp's part of the tile is finite.
  RAPT_INLINE bool is_finite() const {
    std::uint32_t marks = 0;
    RAPT_UNROLLED
    for (int n = 0; n < warp_columns / 16 * channels / 16; ++n) {
      std::uint32_t b[4];
      load(b, n / (channels / 16), n % (channels / 16) * 16);
      RAPT_UNROLLED
      for (const std::uint32_t word : b) marks |= mark_non_finite<is_bfloat16>(word);
    }
    return !any_lane((marks & signs_of_halves) != 0);
  }

  /// Tensor cores take the finite numbers, which leaves the sums of every other row as they would
  /// have been. The rest are added one by one, to the rows that see them.
  RAPT_INLINE void add_with_care(Fragment<channels>& sums, const Scores& weights,
                                 PairSet seen) const {
    RAPT_ROLLED
    for (int n = 0; n < warp_columns; ++n) {
      const int held = n / 4;
      const int holder = n % 4;
      float weight[held_rows] = {};
      bool is_seen[held_rows];
      Scores::for_each([&](int r, int c) { weight[r] = c == held ? weights.at(r, c) : weight[r]; });
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) {
        weight[r] = from_quad(weight[r], holder);
        is_seen[r] = (from_quad(seen.row(r), holder) >> held & 1) != 0;
      }
      RAPT_UNROLLED
      for (int c = 0; c < channels / 4; c += 2) {
        const Shared piece = tile_.place(column_offset(held, holder), 0, 0, first_ + 4 * c);
        const auto word = load_shared<std::uint32_t>(piece + 2 * channel_offset(0));
        const std::uint32_t rest = word & non_finite_halves<is_bfloat16>(word);
        RAPT_UNROLLED
        for (int r = 0; r < held_rows; ++r) {
          if (!is_seen[r]) continue;
          sums.at(r, c) = fma(weight[r], value(rest & 0xffff), sums.at(r, c));
          sums.at(r, c + 1) = fma(weight[r], value(rest >> 16), sums.at(r, c + 1));
        }
      }
    }
    add(sums, weights,
        [](std::uint32_t word) { return word & ~non_finite_halves<is_bfloat16>(word); });
  }

 private:
  static constexpr bool is_bfloat16 = Tile::is_bfloat16;

  RAPT_INLINE static float value(std::uint32_t bits) {
    return is_bfloat16 ? bfloat16_value(bits) : float16_value(bits);
  }

  /// The square of 16 columns and 16 channels, as two operands `b`.
  RAPT_INLINE void load(std::uint32_t (&b)[4], int step, int channel) const {
    load_matrices_transposed(b, tile_.place(first_column_of_warp() + lane() % 16, lane() / 16,
                                            16 * step, first_ + channel));
  }

  Tile tile_;
  int first_;
};

/// sums += weights · tile, for one chunk of the tile's channels. A weight of 0 does not stop a NaN,
/// so a warp with pairs that are not `seen` first looks for one.
template <int channels, class Tile>
RAPT_INLINE void add_weighted(Fragment<channels>& sums, const Scores& weights, PairSet seen,
                              const Tile& tile, int chunk) {
  const WeightedSum<channels, Tile> product(tile, chunk);
  if (rarely(any_lane(!seen.is_all())) && rarely(!product.is_finite())) {
    product.add_with_care(sums, weights, seen);
  } else {
    product.add(sums, weights, [](std::uint32_t word) { return word; });
  }
}

}  // namespace rapt::gpu
