// Operands in swizzled shared memory, and the copies that bring them there.
#pragma once

#include "cuda/device/layout/operands.hpp"

namespace rapt::gpu {

/// The pieces of 8 channels in a line of shared memory, for rows of this width. A block must have
/// a thread for each piece of 8 lines.
constexpr int pieces_for(int width) { return width % 64 == 0 && threads >= 64 ? 8 : 4; }

/// How a block's threads share the copy of `rows` rows: `pieces` neighbours take each row.
template <int rows, int pieces>
struct Copiers {
  static constexpr int step = threads / pieces;
  static constexpr int turns = (rows + step - 1) / step;

  /// A thread's row at each turn. In a short matrix some threads have none.
  RAPT_INLINE static int row(int turn) { return turn * step + thread_index() / pieces; }
  RAPT_INLINE static bool has_rows() { return step <= rows || row(0) < rows; }

  /// A thread's first channel in each slab, and how many bytes into a row of `Rows` that is.
  RAPT_INLINE static int channel() { return thread_index() % pieces * 8; }
  template <class Rows>
  RAPT_INLINE static int indent() {
    return channel() * size_of(Rows::type);
  }

  /// A thread's first piece at each turn. That of a row that is not present is never read.
  struct Starts {
    const char* of[turns];
  };
};

/// 16-bit numbers in shared memory. A piece is 8 channels, and a slab is `pieces` pieces of every
/// row. Within a slab each row's pieces are permuted, so that one piece of 8 neighbouring rows
/// covers all 32 banks, and so do 8 neighbouring pieces.
template <int rows, int width, Element stored, int pieces = pieces_for(width)>
struct Matrix {
  static constexpr bool is_bfloat16 = stored == Element::bf16;
  static constexpr int channels = width;
  static constexpr int line_bytes = 16 * pieces;
  static constexpr int slab_bytes = rows * line_bytes;
  static constexpr int bytes = 2 * rows * width;

  using Threads = Copiers<rows, pieces>;
  static constexpr int slabs = width / 8 / pieces;
  static constexpr int own_pieces = Threads::turns * slabs;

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

  /// Calls visit(n, turn, slab, offset) for each of the pieces that this thread copies.
  template <class Visit>
  RAPT_INLINE static void for_each_own_piece(const Visit& visit) {
    if (!Threads::has_rows()) return;
    const int own = offset(Threads::row(0), thread_index() % pieces);
    RAPT_UNROLLED
    for (int turn = 0; turn < Threads::turns; ++turn) {
      // A step is a multiple of 8 rows, and so leaves the permutation as it is.
      const int line = own + turn * Threads::step * line_bytes;
      RAPT_UNROLLED
      for (int slab = 0; slab < slabs; ++slab)
        visit(turn * slabs + slab, turn, slab, line + slab * slab_bytes);
    }
  }

  /// Starts to copy `span`, whose rows have `size` channels: too many for any slab but the last to
  /// be padded. 8-bit numbers land at half their offsets, to be widened from there.
  template <Element type>
  RAPT_INLINE void request(const typename Threads::Starts& starts, const Span& span,
                           int size) const {
    constexpr int number = size_of(type);
    const Span own{span.first + Threads::row(0), span.end};
    for_each_own_piece([&](int /*n*/, int turn, int slab, int at) {
      const int skipped = 8 * pieces * slab;
      const bool has_channels = slab < slabs - 1 || skipped + Threads::channel() < size;
      copy_async<8 * number>(first + at / (2 / number), starts.of[turn] + Index{skipped} * number,
                             own.has(turn * Threads::step) && has_channels);
    });
  }
};

}  // namespace rapt::gpu
