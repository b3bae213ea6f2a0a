// A strip: the query rows that lie across the lanes of one register tile.
//
// With rows across the lanes, softmax needs no step across a vector. The rows of a KV head run
// token by token through the heads of its group, so those heads share each tile of K and V.
#pragma once

#include "base/element.hpp"
#include "core/sequence.hpp"
#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernel/simd/convert.hpp"
#include "cpu/kernel/simd/transpose.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr int strip_rows = register_vectors * lanes;

/// One number for each row of a strip.
struct PerRow {
  Vec vectors[register_vectors];

  Vec& operator[](int v) { return vectors[v]; }
  const Vec& operator[](int v) const { return vectors[v]; }

  const Real* numbers() const { return reinterpret_cast<const Real*>(vectors); }
  Real* numbers() { return reinterpret_cast<Real*>(vectors); }
  Real of_row(int row) const { return vectors[row / lanes][row % lanes]; }
  void set_row(int row, Real x) { vectors[row / lanes][row % lanes] = x; }
};

/// A list of lines as if each began at its vector `v`.
template <class Line>
Line* from_vector(Line* lines, int v) {
  return reinterpret_cast<Line*>(&(*lines)[v]);
}

inline PerRow splat_rows(double x) {
  PerRow all;
  for (Vec& vector : all.vectors) vector = splat(static_cast<Real>(x));
  return all;
}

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
  Index token[strip_rows];
  Index head[strip_rows];
  int rows;
  int vectors;
  Index heads_per_token;

  /// Takes as many of a KV head's `wanted` rows as fit.
  void place(const Sequence& s, Index kv_head, Range wanted) {
    place({kv_head * s.heads.group(), (kv_head + 1) * s.heads.group()}, wanted);
  }

  /// Takes as many of the `wanted` rows as fit, of those that run token by token through `heads`.
  void place(Range heads, Range wanted) {
    const Index group = heads.size();
    rows = static_cast<int>(min<Index>(wanted.size(), strip_rows));
    vectors = ceil_div(rows, lanes);
    heads_per_token = group;
    Index next_token = wanted.begin / group;
    Index member = wanted.begin % group;
    for (int r = 0; r < vectors * lanes; ++r) {
      token[r] = next_token;
      head[r] = heads.begin + member;
      if (r + 1 < rows && ++member == group) {
        member = 0;
        ++next_token;
      }
    }
  }

  /// Takes chosen rows, whose tokens may have gaps and repeats.
  [[gnu::noinline]] void place(const RowList& list, Range wanted) {
    rows = static_cast<int>(min<Index>(wanted.size(), strip_rows));
    vectors = ceil_div(rows, lanes);
    heads_per_token = list.head_count;
    for (int r = 0; r < vectors * lanes; ++r) {
      const Index row = wanted.begin + min(r, rows - 1);
      token[r] = list.tokens[row / list.head_count];
      head[r] = list.heads[row % list.head_count];
    }
  }

  Range tokens() const { return {token[0], token[rows - 1] + 1}; }

  /// Each row's entry of an array that has no columns.
  [[gnu::noinline]] PerRow read(const Slice from) const {
    const auto entry = [&](int r) {
      const std::byte* const at = from.at(head[r], token[r]);
      if (from.dtype != real_type) return to_real(read_float(at, from.dtype));
      Real x;
      __builtin_memcpy(&x, at, sizeof x);
      return x;
    };
    PerRow values = splat_rows(entry(rows - 1));
    for (int r = 0; r < rows - 1; ++r) values.numbers()[r] = entry(r);
    return values;
  }

  [[gnu::noinline]] void write(const MutableSlice to, const PerRow& values) const {
    for (int r = 0; r < rows; ++r) {
      std::byte* const at = to.at(head[r], token[r]);
      if (to.dtype == real_type) {
        __builtin_memcpy(at, values.numbers() + r, sizeof(Real));
      } else {
        write_float(at, to.dtype, values.of_row(r));
      }
    }
  }

  /// Reads `count` columns, from `first` on, each row times its factor. `to` has room for whole
  /// squares.
  [[gnu::noinline]] void read_columns(const Slice& from, Index first, int count,
                                      const PerRow& factor, PerRow* to) const {
    if (is_one_row_of(from)) {
      read_one_row(from, first, count, factor, to);
      return;
    }
    const int plain = plain_columns(from, count);
    for (int v = 0; v < vectors; ++v) {
      const std::byte* row[lanes];
      find_rows(from, v, row);
      fetch(row, first * from.column_stride, from.column_stride, count);
      const auto turn = [=, by = factor[v]](int c, const auto& get) __attribute__((always_inline)) {
        transpose(get, [=](int i, Vec column) { to[c + i][v] = column * by; });
      };
      for (int c = 0; c < plain; c += lanes) {
        turn(c,
             [&](int r) { return PlainAccess{}.load(row[r] + (first + c) * sizeof(Real), lanes); });
      }
      for (int c = plain; c < count; c += lanes) {
        Vec loaded[lanes];
        load_square(from, row, first + c, count - c, loaded);
        turn(c, [&](int r) { return loaded[r]; });
      }
    }
  }

  /// Writes the first `count` columns, each row times its factor. A factor of 0 writes zeros,
  /// whatever `from` holds. `from` has room for whole squares.
  void write_columns(const MutableSlice& to, int count, const PerRow& factor,
                     const PerRow* from) const {
    put_columns<false>(to, 0, count, factor, from);
  }

  /// Writes `count` columns as they are, from `first` on.
  void write_columns(const MutableSlice& to, Index first, int count, const PerRow* from) const {
    put_columns<false>(to, first, count, splat_rows(1), from);
  }

  /// Adds to `count` columns, from `first` on. Rows may be one row of the array; columns may not.
  void add_columns(const MutableSlice& to, Index first, int count, const PerRow* from) const {
    put_columns<true>(to, first, count, splat_rows(1), from);
  }

  /// Where the rows of vector `v` begin.
  template <class Byte>
  void find_rows(BasicSlice<Byte> slice, int v, Byte* (&row)[lanes]) const {
    for (int r = 0; r < lanes; ++r) row[r] = slice.at(head[v * lanes + r], token[v * lanes + r]);
  }

 private:
  using PlainAccess = RowAccess<real_type, true>;

  /// How many of `count` columns go between memory and a transposition as they are.
  template <class Byte>
  static int plain_columns(const BasicSlice<Byte>& slice, int count) {
    const bool is_plain = slice.dtype == real_type && slice.column_stride == sizeof(Real);
    return is_plain ? count - count % lanes : 0;
  }

  bool is_one_row_of(const Slice& slice) const {
    return rows == 1 || (slice.row_stride == 0 && (slice.head_stride == 0 || heads_per_token == 1));
  }

  /// Every lane holds the same row, so nothing needs to be transposed.
  [[gnu::noinline]] void read_one_row(const Slice& from, Index first, int count,
                                      const PerRow& factor, PerRow* to) const {
    for (int c = 0; c < count; c += lanes) {
      Real numbers[lanes];
      with_access(from, [&](const auto access) {
        const Vec x = access.load(from.at(head[0], token[0], first + c), min(lanes, count - c));
        __builtin_memcpy(numbers, &x, sizeof x);
      });
      for (int v = 0; v < vectors; ++v) {
        unrolled<lanes>([&, by = factor[v]](int i) { to[c + i][v] = splat(numbers[i]) * by; });
      }
    }
  }

  /// These two convert a square of any type and strides. Rows have `left` columns from `first` on.
  [[gnu::noinline]] static void load_square(const Slice& from, const std::byte* const* row,
                                            Index first, int left, Vec* __restrict to) {
    with_access(from, [=, width = min(lanes, left)](const auto access) {
      const Index offset = first * access.column_stride;
      for (int r = 0; r < lanes; ++r) to[r] = access.load(row[r] + offset, width);
    });
  }

  template <bool adds>
  [[gnu::noinline]] static void store_square(const MutableSlice& to, std::byte* const* row,
                                             int count, Index first, int left, const Vec* from) {
    with_access(to, [=, width = min(lanes, left)](const auto access) {
      for (int r = 0; r < count; ++r) {
        std::byte* const at = row[r] + first * access.column_stride;
        access.store(at, adds ? access.load(at, width) + from[r] : from[r], width);
      }
    });
  }

  /// Asks for the rows in the order of memory, which a walk by squares does not follow.
  template <class Byte>
  [[gnu::always_inline]] static void fetch(Byte* const (&row)[lanes], Index offset, Index stride,
                                           int count) {
    if (stride > 8 || count * stride <= 2 * cache_line_bytes) return;
    for (const std::byte* const first : row) {
      for (Index at = 0; at < count * stride; at += cache_line_bytes) {
        __builtin_prefetch(first + offset + at);
      }
    }
  }

  template <bool adds>
  [[gnu::noinline]] void put_columns(const MutableSlice& to, Index first, int count,
                                     const PerRow& factor, const PerRow* from) const {
    for (int v = 0; v < vectors; ++v) {
      std::byte* row[lanes];
      find_rows(to, v, row);
      fetch(row, first * to.column_stride, to.column_stride, count);
      const auto turn = [=, by = factor[v]](int c, const auto& put) __attribute__((always_inline)) {
        transpose([=](int i) { return by == 0 ? Vec{} : from[c + i][v] * by; }, put);
      };
      const int real_rows = min(lanes, rows - v * lanes);
      const int plain = real_rows == lanes ? plain_columns(to, count) : 0;
      for (int c = 0; c < plain; c += lanes) {
        turn(c, [&](int r, Vec x) {
          std::byte* const at = row[r] + (first + c) * sizeof(Real);
          PlainAccess{}.store(at, adds ? PlainAccess{}.load(at, lanes) + x : x, lanes);
        });
      }
      for (int c = plain; c < count; c += lanes) {
        Vec ready[lanes];
        turn(c, [&](int r, Vec x) { ready[r] = x; });
        store_square<adds>(to, row, real_rows, first + c, count - c, ready);
      }
    }
  }
};

}  // namespace rapt::cpu::RAPT_ISA
