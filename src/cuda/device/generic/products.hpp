// The two products of every pass, in plain arithmetic. Each copies panels of its operands to shared
// memory as it goes, which settles their types and strides, and bounds the memory for any head
// size. sm80/products.hpp has the same names.
#pragma once

#include "cuda/device/layout/operands.hpp"

namespace rapt::gpu {

RAPT_INLINE Real exponential(Real x) { return exp(x); }

template <int count>
struct alignas(count * sizeof(Real)) Vector {
  Real of[count];
};

/// Rows that stay where they are until a product needs them.
template <class Rows>
struct Operand {
  const Rows* rows;
  Span span;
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
      const char* const start = source[from.span.row(row)];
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

/// Each product has all of shared memory to itself, so there is nothing to hand out.
struct Arena {};

template <int width, class Rows>
RAPT_INLINE Operand<Rows> own_rows(Arena& /*arena*/, const Rows& from, Range rows) {
  return {&from, {rows.begin, rows}};
}

/// Tiles of two arrays, K and V or else Q and dO. It only remembers where they lie.
template <class Rows, class ValueRows = Rows>
class Pipeline {
 public:
  RAPT_INLINE explicit Pipeline(Arena& /*arena*/) {}

  RAPT_INLINE void request(const Rows& keys, const ValueRows& values, const Span& span,
                           const RowTerms<Real>* terms = nullptr) {
    keys_ = &keys;
    values_ = &values;
    terms_ = terms;
    requested_ = span;
  }

  RAPT_INLINE void advance() { current_ = requested_; }
  RAPT_INLINE static void finish() {}

  RAPT_INLINE Operand<Rows> keys() const { return {keys_, current_}; }
  RAPT_INLINE Operand<ValueRows> values() const { return {values_, current_}; }
  RAPT_INLINE RowTerms<Real> terms(int column) const { return terms_[current_.row(column)]; }

 private:
  const Rows* keys_ = nullptr;
  const ValueRows* values_ = nullptr;
  const RowTerms<Real>* terms_ = nullptr;
  Span requested_{};
  Span current_{};
};

/// own · tileᵀ, summed over the channels in order.
template <class Own, class Met>
RAPT_INLINE Scores dot(const Operand<Own>& own, const Operand<Met>& tile) {
  constexpr int width = 32;
  using OwnPanel = Panel<block_rows, width>;
  using Piece = typename OwnPanel::Piece;
  const OwnPanel a{0};
  const Panel<tile_columns, width> b{OwnPanel::bytes};
  Scores sums{};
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
/// so the columns that are not `seen` are left out.
template <int channels, class Met>
RAPT_INLINE void add_weighted(Fragment<channels>& sums, const Scores& weights, ColumnSet seen,
                              const Operand<Met>& tile, int chunk) {
  const Panel<tile_columns, channels> panel{0};
  sync_block();
  panel.fill(tile, chunk * channels);
  sync_block();
  // Each tile is summed from zero, so that rounding errors do not pile up over a long sequence.
  Fragment<channels> added{};
  RAPT_ROLLED
  for (int holder = 0; holder < 4; ++holder) {
    const int source = lane() / 4 * 4 + holder;
    const ColumnSet held = from_lane(seen, source);
    RAPT_UNROLLED
    for (int c = 0; c < Scores::held_columns; ++c) {
      if ((held >> c & 1) == 0) continue;
      Real weight[held_rows];
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) weight[r] = from_lane(weights.at(r, c), source);
      RAPT_UNROLLED
      for (int n = 0; n < channels / 4; n += 2) {
        const auto two =
            load_shared<Vector<2>>(panel.place(column_offset(c, holder), column_offset(n)));
        RAPT_UNROLLED
        for (int r = 0; r < held_rows; ++r) {
          added.at(r, n) = fma(weight[r], two.of[0], added.at(r, n));
          added.at(r, n + 1) = fma(weight[r], two.of[1], added.at(r, n + 1));
        }
      }
    }
  }
  RAPT_UNROLLED
  for (int n = 0; n < held_rows * channels / 4; ++n) {
    sums.at(n % held_rows, n / held_rows) += added.at(n % held_rows, n / held_rows);
  }
}

}  // namespace rapt::gpu
