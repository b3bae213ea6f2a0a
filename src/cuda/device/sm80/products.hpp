// The two products of every pass, on tensor cores. Operands lie in swizzled shared memory, and each
// tile is copied there while the one before it is used. generic/products.hpp has the same names.
#pragma once

#include "cuda/device/layout/operands.hpp"

namespace rapt::gpu {

inline constexpr bool is_bfloat16 = variant::query_type == Element::bf16;

/// e^x, for x <= 0. It errs about as much as the rounding of a score of that size.
RAPT_INLINE float exponential(float x) { return fast_exp2(x * 1.44269504F); }

/// 16-bit numbers in shared memory. A piece is 8 channels, and a slab is up to 8 pieces of every
/// row. Within a slab each row's pieces are permuted, so that one piece of 8 neighbouring rows
/// covers all 32 banks, and so do 8 neighbouring pieces.
template <int rows, int width>
struct Matrix {
  static constexpr int pieces = width % 64 == 0 ? 8 : 4;
  static constexpr int line_bytes = 16 * pieces;
  static constexpr int slab_bytes = rows * line_bytes;
  static constexpr int bytes = 2 * rows * width;
  static constexpr int step = threads / pieces;  ///< The rows that the block copies at once.

  Shared first;

  /// Within a slab.
  RAPT_INLINE static int offset(int row, int piece) {
    return row * line_bytes + 16 * (piece ^ (row / (8 / pieces) % pieces));
  }

  /// A lane's row and piece, which is 0 or 1, in the square of 16 at (`row`, `channel`). All that
  /// depends on the lane stays apart, so the rest becomes a constant of the instruction. `first` is
  /// a multiple of a line, and goes inside the XOR so that one register serves every piece.
  RAPT_INLINE Shared place(int lane_row, int lane_piece, int row, int channel) const {
    const int piece = channel / 8;
    return ((first + offset(lane_row, lane_piece)) ^ (piece % pieces * 16)) +
           (piece / pieces * slab_bytes + row * line_bytes);
  }

  /// Calls visit(row, channel, offset) for the pieces that this thread copies.
  template <class Visit>
  RAPT_INLINE static void for_each_own_piece(const Visit& visit) {
    const int piece = thread_index() % pieces;
    RAPT_UNROLLED
    for (int top = 0; top < rows; top += step) {
      const int row = top + thread_index() / pieces;
      if (step > rows && row >= rows) break;
      RAPT_UNROLLED
      for (int slab = 0; slab < width / 8 / pieces; ++slab) {
        visit(row, 8 * (slab * pieces + piece), slab * slab_bytes + offset(row, piece));
      }
    }
  }

  /// Starts to copy `span`. 8-bit numbers land at half their offsets, to be widened from there.
  template <class Rows>
  RAPT_INLINE void request(const Rows& from, const Span& span) const {
    constexpr int size = size_of(Rows::type);
    // Every address comes before any copy, so that the reads of page numbers overlap. That of a
    // row that is not present is never read.
    const int top = thread_index() / pieces;
    const char* starts[(rows + step - 1) / step];
    RAPT_UNROLLED
    for (int n = 0; n * step < rows; ++n) {
      starts[n] = Rows::is_evenly_spaced ? from[span.first + top] + from.array.row_stride * n * step
                                         : from[span.row(top + n * step)];
    }
    int visited = 0;
    for_each_own_piece([&](int row, int channel, int at) {
      const char* const start = starts[visited++ / (width / 8 / pieces)];
      copy_async<8 * size>(first + at / (2 / size), start + Index{channel} * size,
                           span.has(row) && channel < from.channels);
    });
  }

  /// Both 8-bit types are exact in both 16-bit ones. A thread widens what it copied itself.
  template <Element type>
  RAPT_INLINE void widen(const Matrix& narrow) const {
    struct alignas(8) Bytes {
      std::uint32_t words[2];
    };
    struct alignas(16) Halves {
      std::uint32_t words[4];
    };
    const auto value = [](std::uint32_t bits) {
      return type == Element::i8 ? int8_value(bits) : float8_value(bits);
    };
    for_each_own_piece([&](int /*row*/, int /*channel*/, int at) {
      const auto stored = load_shared<Bytes>(narrow.first + at / 2);
      Halves halves;
      RAPT_UNROLLED
      for (int n = 0; n < 4; ++n) {
        const std::uint32_t two = stored.words[n / 2] >> (n % 2 * 16);
        halves.words[n] = pack_halves<is_bfloat16>(value(two), value(two >> 8));
      }
      store_shared(first + at, halves);
    });
  }
};

/// Hands out shared memory.
class Arena {
 public:
  RAPT_INLINE Shared take(int bytes) { return (used_ += bytes) - bytes; }

 private:
  int used_ = 0;
};

/// The block's own rows. They have arrived once the first tile has.
template <int width, class Rows>
RAPT_INLINE Matrix<block_rows, width> own_rows(Arena& arena, const Rows& from, Range rows) {
  const Matrix<block_rows, width> matrix{arena.take(Matrix<block_rows, width>::bytes)};
  matrix.request(from, {rows.begin, rows});
  return matrix;
}

/// Tiles of two arrays, K and V or else Q and dO, in two stages with one barrier for each tile.
/// With 8-bit numbers one stage receives them, and the other holds them widened.
template <class Rows, class ValueRows = Rows>
class Pipeline {
  static_assert(Rows::type == ValueRows::type);

  using Keys = Matrix<tile_columns, variant::key_width>;
  using Values = Matrix<tile_columns, variant::value_width>;

  static constexpr bool widens = size_of(Rows::type) == 1;
  static constexpr int term_bytes = sizeof(RowTerms<float>);
  static constexpr int stage_bytes =
      Keys::bytes + Values::bytes + (variant::owns_keys ? tile_columns * term_bytes : 0);

 public:
  RAPT_INLINE explicit Pipeline(Arena& arena)
      : ready_(arena.take(stage_bytes)), filling_(arena.take(stage_bytes / (widens ? 2 : 1))) {}

  /// Starts to copy a tile. `terms` is for a pipeline of queries.
  RAPT_INLINE void request(const Rows& keys, [[maybe_unused]] const ValueRows& values,
                           const Span& span, const RowTerms<float>* terms = nullptr) {
    Keys{filling_}.request(keys, span);
    if constexpr (has_values)
      Values{filling_ + Keys::bytes / (widens ? 2 : 1)}.request(values, span);
    if (const int n = thread_index(); variant::owns_keys && n < tile_columns) {
      copy_async<term_bytes>(place_of_terms(filling_, n), terms + span.row(n), span.has(n));
    }
    commit_copies();
  }

  /// Makes the tile that was last requested the current one. Another may then be requested.
  RAPT_INLINE void advance() {
    await_copies<0>();
    sync_block();
    if constexpr (widens) {
      keys().template widen<Rows::type>({filling_});
      if constexpr (has_values) values().template widen<Rows::type>({filling_ + Keys::bytes / 2});
      sync_block();
    } else {
      const Shared used = ready_;
      ready_ = filling_;
      filling_ = used;
    }
  }

  /// The block's own rows may still be on their way, if it met no tile.
  RAPT_INLINE static void finish() {
    commit_copies();
    await_copies<0>();
  }

  /// The current tile's array with the channels of a key, and the one with those of a value.
  RAPT_INLINE Keys keys() const { return {ready_}; }
  RAPT_INLINE Values values() const { return {ready_ + Keys::bytes}; }

  RAPT_INLINE RowTerms<float> terms(int column) const {
    return load_shared<RowTerms<float>>(place_of_terms(ready_, column));
  }

 private:
  RAPT_INLINE static Shared place_of_terms(Shared stage, int column) {
    return stage + Keys::bytes + Values::bytes + column * term_bytes;
  }

  Shared ready_;
  Shared filling_;
};

/// own · tileᵀ, summed over the channels in order.
template <int width>
RAPT_INLINE Scores dot(const Matrix<block_rows, width>& own,
                       const Matrix<tile_columns, width>& tile) {
  const int own_row = warp() * variant::strips * 16 + lane() % 16;
  Scores sums{};
  RAPT_UNROLLED
  for (int channel = 0; channel < width; channel += 16) {
    std::uint32_t a[variant::strips][4];
    RAPT_UNROLLED
    for (int strip = 0; strip < variant::strips; ++strip) {
      load_matrices(a[strip], own.place(own_row, lane() / 16, 16 * strip, channel));
    }
    RAPT_UNROLLED
    for (int n = 0; n < tile_columns / 8; n += 2) {
      std::uint32_t b[4];
      load_matrices(b, tile.place(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2, 8 * n, channel));
      RAPT_UNROLLED
      for (int strip = 0; strip < variant::strips; ++strip) {
        multiply_add_matrices<is_bfloat16>(sums.blocks[strip][n], a[strip], b[0], b[1]);
        multiply_add_matrices<is_bfloat16>(sums.blocks[strip][n + 1], a[strip], b[2], b[3]);
      }
    }
  }
  return sums;
}

/// The halves of a word whose two columns are set in the lowest bits of `seen`.
RAPT_INLINE std::uint32_t halves_of(ColumnSet seen) {
  return (seen & 1) * 0xffff + (seen >> 1 & 1) * 0xffff0000;
}

/// sums += weights · tile, for one chunk of the tile's channels. A weight of 0 does not stop a NaN,
/// so the columns that are not `seen` are zeroed. A thread's part of `b` has just its own columns.
template <int channels, int width>
RAPT_INLINE void add_weighted(Fragment<channels>& sums, const Scores& weights, ColumnSet seen,
                              const Matrix<tile_columns, width>& tile, int chunk) {
  const int first = channels == width ? 0 : chunk * channels;
  RAPT_UNROLLED
  for (int step = 0; step < tile_columns / 16; ++step) {
    // The layout of two blocks of sums is that of one `a`.
    std::uint32_t a[variant::strips][4];
    RAPT_UNROLLED
    for (int n = 0; n < 4 * variant::strips; ++n) {
      const float* const two = &weights.blocks[n / 4][2 * step + n / 2 % 2][n % 2 == 0 ? 0 : 2];
      a[n / 4][n % 4] = pack_halves<is_bfloat16>(two[0], two[1]);
    }
    const std::uint32_t upper = halves_of(seen >> 4 * step);
    const std::uint32_t lower = halves_of(seen >> (4 * step + 2));
    RAPT_UNROLLED
    for (int n = 0; n < channels / 8; n += 2) {
      std::uint32_t b[4];
      load_matrices_transposed(b, tile.place(lane() % 16, lane() / 16, 16 * step, first + 8 * n));
      RAPT_UNROLLED
      for (int strip = 0; strip < variant::strips; ++strip) {
        multiply_add_matrices<is_bfloat16>(sums.blocks[strip][n], a[strip], b[0] & upper,
                                           b[1] & lower);
        multiply_add_matrices<is_bfloat16>(sums.blocks[strip][n + 1], a[strip], b[2] & upper,
                                           b[3] & lower);
      }
    }
  }
}

}  // namespace rapt::gpu
