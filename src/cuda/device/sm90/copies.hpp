// The two ways to bring rows to a matrix: by TMA, or by the loaders' own copies where no tensor map
// describes the rows. span_of(n) gives those of the matrix's nth box.
#pragma once

#include "cuda/device/layout/operands.hpp"
#include "cuda/device/sm90/matrix.hpp"
#include "cuda/device/sm90/roles.hpp"

namespace rapt::gpu {

/// Where a box begins in a tensor map.
struct Corner {
  int head;
  int token;
  int entry;
};

/// Rows of an array, and what TMA needs to find them.
template <class Rows>
struct Source {
  const Sequence& s;
  Rows rows;
  const TensorMap& map;
  int head;
  int slot;  ///< Of the sequence's first token.
};

template <Element type>
RAPT_INLINE Corner corner_of(const Source<GroupRows<type>>& from, int row) {
  return {from.head, from.slot + from.s.token_of(row), from.s.number};
}

template <Element type>
RAPT_INLINE Corner corner_of(const Source<HeadRows<type>>& from, int token) {
  return {from.head, from.slot + token, from.s.number};
}

/// A cache has a map only if no tile straddles its pages.
RAPT_INLINE Corner corner_of(const Source<PagedRows>& from, int token) {
  const PagedRows::Location at = from.rows.locate(token);
  return {from.head, static_cast<int>(at.slot), static_cast<int>(at.page)};
}

/// One thread calls this. TMA copies whole boxes, so rows past a span's end hold whatever follows
/// them in the array. An empty span is sent outside the array, where it reads nothing.
template <class Matrix, class Rows, class SpanOf>
RAPT_INLINE void copy_by_tma(const Matrix& to, const Source<Rows>& from, const SpanOf& span_of,
                             Shared barrier) {
  arrive_expecting(barrier, Matrix::bytes);
  RAPT_UNROLLED
  for (int n = 0; n < Matrix::boxes; ++n) {
    const Span span = span_of(n);
    const Corner at = span.has(0) ? corner_of(from, span.first) : Corner{0, -box_rows, 0};
    // A broadcast axis has one element in the map.
    const int head = from.rows.array.head_stride == 0 ? 0 : at.head;
    const int entry = from.rows.array.entry_stride == 0 ? 0 : at.entry;
    RAPT_UNROLLED
    for (int slab = 0; slab < Matrix::slabs; ++slab) {
      load_box(to.box(n, slab), from.map, slab * slab_channels, head, at.token, entry, barrier);
    }
  }
}

/// Eight neighbouring loaders share a row, so this many rows are copied at once.
inline constexpr int rows_at_once = loaders / 8;

/// Where this loader's first piece lies in a matrix. Its others lie `rows_at_once` lines or a slab
/// further on, which leaves the swizzle as it is.
template <class Matrix>
RAPT_INLINE int first_own_piece() {
  return Matrix::offset(producer_warp() * 4 + lane() / 8, lane() % 8);
}

/// Every loader calls this. Rows past a span's end, and channels past the head size, arrive as
/// zeros. 8-bit numbers land at half their offsets, to be widened from there.
template <class Matrix, class Rows, class SpanOf>
RAPT_INLINE void copy_by_threads(const Matrix& to, const Rows& from, const SpanOf& span_of) {
  constexpr int number = size_of(Rows::type);
  constexpr int turns = box_rows / rows_at_once;
  const int channel = loader() % 8 * 8;
  const Shared first = to.first + first_own_piece<Matrix>() / (2 / number);
  RAPT_UNROLLED
  for (int n = 0; n < Matrix::boxes; ++n) {
    const Span span = span_of(n);
    // Each of the eight loaders that share some rows looks one up, and tells the others.
    const int found = loader() % turns * rows_at_once + loader() / 8;
    const Index own = span.has(found) ? from[from.locate(span.first + found)] - from.array.data : 0;
    RAPT_UNROLLED
    for (int turn = 0; turn < turns; ++turn) {
      const char* const start =
          from.array.data + (from_lane(own, lane() / 8 * 8 + turn) + Index{channel} * number);
      const bool has_row = span.has(turn * rows_at_once + loader() / 8);
      RAPT_UNROLLED
      for (int slab = 0; slab < Matrix::slabs; ++slab) {
        const int skipped = slab * slab_channels;
        const bool has_channels = slab < Matrix::slabs - 1 || skipped + channel < from.channels;
        const int at = Matrix{0}.box(n, slab) + turn * rows_at_once * Matrix::line_bytes;
        copy_async<8 * number>(first + at / (2 / number), start + Index{skipped} * number,
                               has_row && has_channels);
      }
    }
  }
}

}  // namespace rapt::gpu
