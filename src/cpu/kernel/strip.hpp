// A strip: the query rows that lie across the lanes of one register tile.
//
// With rows across the lanes, softmax needs no step across a vector. The rows of a KV head run
// token by token through the heads of its group, so those heads share each tile of K and V.
#pragma once

#include "core/element.hpp"
#include "core/sequence.hpp"
#include "cpu/kernel/convert.hpp"
#include "cpu/kernel/transpose.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr int strip_rows = register_vectors * lanes;

/// One number for each row of a strip.
struct PerRow {
  Vec vectors[register_vectors];

  Vec& operator[](int v) { return vectors[v]; }
  const Vec& operator[](int v) const { return vectors[v]; }

  Real of_row(int row) const { return vectors[row / lanes][row % lanes]; }
  void set_row(int row, Real x) { vectors[row / lanes][row % lanes] = x; }
};

/// Calls body<width>() with a strip's count of vectors as a constant.
template <int most = register_vectors, class Body>
[[gnu::always_inline]] inline void with_width(int vectors, const Body& body) {
  if constexpr (most > 1) {
    if (vectors < most) return with_width<most - 1>(vectors, body);
  }
  body.template operator()<most>();
}

/// Spare lanes repeat the last row, so they see no key and no address that a real row does not.
struct Strip {
  int rows;
  int vectors;
  Index token[strip_rows];
  Index head[strip_rows];

  /// Takes as many of a KV head's `wanted` rows as fit.
  void place(const Sequence& s, Index kv_head, Range wanted) {
    const Index group = s.heads.group();
    rows = static_cast<int>(min<Index>(wanted.size(), strip_rows));
    vectors = ceil_div(rows, lanes);
    Index next_token = wanted.begin / group;
    Index member = wanted.begin % group;
    for (int r = 0; r < vectors * lanes; ++r) {
      token[r] = next_token;
      head[r] = kv_head * group + member;
      if (r + 1 < rows && ++member == group) {
        member = 0;
        ++next_token;
      }
    }
  }

  Range tokens() const { return {token[0], token[rows - 1] + 1}; }

  /// Each row's entry of an array that has no columns.
  PerRow read(const Slice& from) const {
    PerRow values{};
    for (int r = 0; r < vectors * lanes; ++r) {
      values.set_row(r, static_cast<Real>(read_float(from.at(head[r], token[r]), from.dtype)));
    }
    return values;
  }

  void write(const MutableSlice& to, const PerRow& values) const {
    for (int r = 0; r < rows; ++r)
      write_float(to.at(head[r], token[r]), to.dtype, values.of_row(r));
  }

  /// Reads `count` columns, from `first` on, times `factor`. `to` has room for whole squares.
  void read_columns(const Slice& from, Index first, int count, Real factor, PerRow* to) const {
    with_access(from, [&](const auto access) {
      for (int v = 0; v < vectors; ++v) {
        const std::byte* row[lanes];
        for (int r = 0; r < lanes; ++r) {
          row[r] = from.at(head[v * lanes + r], token[v * lanes + r], first);
        }
        for (int c = 0; c < count; c += lanes) {
          const int width = min(lanes, count - c);
          Vec square[lanes];
#pragma GCC unroll 16
          for (int r = 0; r < lanes; ++r) {
            square[r] = access.load(row[r] + c * access.column_stride, width) * factor;
          }
          transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < lanes; ++i) to[c + i][v] = square[i];
        }
      }
    });
  }

  /// Writes the first `count` columns, each row times its factor. A factor of 0 writes zeros,
  /// whatever `from` holds. `from` has room for whole squares.
  void write_columns(const MutableSlice& to, int count, const PerRow& factor,
                     const PerRow* from) const {
    with_access(to, [&](const auto access) {
      for (int v = 0; v < vectors; ++v) {
        std::byte* row[lanes];
        for (int r = 0; r < lanes; ++r) row[r] = to.at(head[v * lanes + r], token[v * lanes + r]);
        const Vec by = factor[v];
        for (int c = 0; c < count; c += lanes) {
          const int width = min(lanes, count - c);
          Vec square[lanes];
#pragma GCC unroll 16
          for (int i = 0; i < lanes; ++i) square[i] = by == 0 ? Vec{} : from[c + i][v] * by;
          transpose(square);
          // Backwards, so that the last real row overwrites the spare lanes that repeat it.
#pragma GCC unroll 16
          for (int r = lanes - 1; r >= 0; --r) {
            access.store(row[r] + c * access.column_stride, square[r], width);
          }
        }
      }
    });
  }
};

}  // namespace rapt::cpu::RAPT_ISA
