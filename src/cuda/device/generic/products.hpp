// The two products of every pass, in plain arithmetic. Each copies panels of its operands to shared
// memory as it goes, which settles their types and strides, and bounds the memory for any head
// size.
#pragma once

#include "cuda/device/generic/pipeline.hpp"
#include "cuda/device/layout/pairs.hpp"

namespace rapt::gpu {

RAPT_INLINE Real exponential(Real x) { return exp(x); }

template <int count>
struct alignas(count * sizeof(Real)) Vector {
  Real of[count];
};

/// Some channels of some rows, in shared memory.
template <int rows, int width>
struct Panel {
  static constexpr int per_piece = 16 / sizeof(Real);
  /// The spare piece moves each row to other banks.
  static constexpr int line_bytes = (width / per_piece + 1) * 16;
  static constexpr int bytes = rows * line_bytes;
  using Piece = Vector<per_piece>;

  Shared first;

  RAPT_INLINE Shared place(int row, int channel) const {
    return first + row * line_bytes + channel * size_of(sum_type);
  }

  template <class Rows>
  RAPT_INLINE void fill(const Operand<Rows>& from, int first_channel) const {
    constexpr int pieces = width / per_piece;
    const Rows& source = *from.rows;
    for (int n = thread_index(); n < rows * pieces; n += threads) {
      const int row = n / pieces;
      const int channel = first_channel + n % pieces * per_piece;
      const char* const start = source[source.locate(from.span.row(row))];
      Piece piece{};
      RAPT_UNROLLED
      for (int c = 0; c < per_piece; ++c) {
        if (!from.span.has(row) || channel + c >= source.channels) continue;
        piece.of[c] = read_float(start + (channel + c) * source.array.column_stride, Rows::type);
      }
      store_shared(place(row, channel - first_channel), piece);
    }
  }
};

/// sums + own · tileᵀ, summed over the channels in order.
template <class Own, class Tile>
RAPT_INLINE Scores dot(const Operand<Own>& own, const Operand<Tile>& tile, Scores sums = {}) {
  constexpr int width = 32;
  using OwnPanel = Panel<block_rows, width>;
  using Piece = typename OwnPanel::Piece;
  const OwnPanel a{0};
  const Panel<tile_columns, width> b{OwnPanel::bytes};
  for (int first = 0; first < own.rows->channels; first += width) {
    sync_block();
    a.fill(own, first);
    b.fill(tile, first);
    sync_block();
    const int channels = lesser(width, own.rows->channels - first);
    for (int channel = 0; channel < channels; channel += OwnPanel::per_piece) {
      Piece rows[held_rows];
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) {
        rows[r] = load_shared<Piece>(a.place(row_offset(r), channel));
      }
      RAPT_UNROLLED
      for (int c = 0; c < Scores::held_columns; ++c) {
        const auto column = load_shared<Piece>(b.place(column_offset(c), channel));
        RAPT_UNROLLED
        for (int n = 0; n < held_rows * OwnPanel::per_piece; ++n) {
          const int r = n % held_rows;
          sums.at(r, c) = fma(rows[r].of[n / held_rows], column.of[n / held_rows], sums.at(r, c));
        }
      }
    }
  }
  return sums;
}

/// sums += weights · tile, for one chunk of the tile's channels. A weight of 0 does not stop a NaN,
/// so the pairs that are not `seen` are left out.
template <int channels, class Tile>
RAPT_INLINE void add_weighted(Fragment<channels>& sums, const Scores& weights, PairSet seen,
                              const Operand<Tile>& tile, int chunk) {
  const Panel<tile_columns, channels> panel{0};
  sync_block();
  panel.fill(tile, chunk * channels);
  sync_block();
  // Each tile is summed from zero, so that rounding errors do not pile up over a long sequence.
  Fragment<channels> added{};
  RAPT_ROLLED
  for (int holder = 0; holder < 4; ++holder) {
    std::uint32_t shown[held_rows];
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) shown[r] = from_quad(seen.row(r), holder);
    RAPT_UNROLLED
    for (int c = 0; c < Scores::held_columns; ++c) {
      Real weight[held_rows];
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) weight[r] = from_quad(weights.at(r, c), holder);
      RAPT_UNROLLED
      for (int n = 0; n < channels / 4; n += 2) {
        const auto two =
            load_shared<Vector<2>>(panel.place(column_offset(c, holder), channel_offset(n)));
        RAPT_UNROLLED
        for (int r = 0; r < held_rows; ++r) {
          if ((shown[r] >> c & 1) == 0) continue;
          added.at(r, n) = fma(weight[r], two.of[0], added.at(r, n));
          added.at(r, n + 1) = fma(weight[r], two.of[1], added.at(r, n + 1));
        }
      }
    }
  }
  Fragment<channels>::for_each([&](int r, int c) { sums.at(r, c) += added.at(r, c); });
}

}  // namespace rapt::gpu
