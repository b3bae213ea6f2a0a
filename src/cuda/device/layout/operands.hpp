// The rows of q, k, v and their like, as the products find them. The family has included its
// layout.
#pragma once

#include "cuda/device/layout/sequence.hpp"

namespace rapt::gpu {

/// A call for weights has none, and its kernels neither copy nor multiply any.
inline constexpr bool has_values = variant::value_chunk > 0;

/// Some consecutive rows. Those from `end` on count as zeros and are never read.
struct Span {
  int first;
  int end;

  RAPT_INLINE bool has(int n) const { return n < end - first; }

  /// The nth, or one that exists in its place.
  RAPT_INLINE int row(int n) const { return lesser(first + n, end - 1); }
};

/// The rows of a KV head, in an array that is laid out as q is.
template <Element stored>
class GroupRows {
 public:
  static constexpr Element type = stored;

  const Array& array;
  const int& channels;

  RAPT_INLINE GroupRows(const Sequence& s, const Array& of, const int& size)
      : array(of),
        channels(size),
        group_(s.call.group),
        first_(s.element(of, s.first_head(), s.query_slot)) {}

  RAPT_INLINE static int locate(int row) { return row; }

  RAPT_INLINE char* operator[](int row) const {
    const int token = group_.quotient(row);
    return first_ + (token * array.row_stride + (row - token * group_.value) * array.head_stride);
  }

 private:
  const Divisor& group_;
  char* first_;
};

using Queries = GroupRows<variant::query_type>;

/// The tokens of one head.
template <Element stored>
class HeadRows {
 public:
  static constexpr Element type = stored;
  static constexpr bool is_evenly_spaced = true;

  const Array& array;
  const int& channels;

  RAPT_INLINE HeadRows(const Sequence& s, const Array& of, const int& size, int head, int first)
      : array(of), channels(size), first_(s.element(of, head, first)) {}

  RAPT_INLINE static int locate(int token) { return token; }

  RAPT_INLINE char* operator[](int token) const { return first_ + offset_of(token); }

  RAPT_INLINE Index offset_of(int token) const {
    return static_cast<std::uint32_t>(token) * array.row_stride;
  }

 private:
  char* first_;
};

/// The tokens of one head of a paged cache. K and V share a page table, so what `locate` finds in
/// one serves the other.
class PagedRows {
 public:
  static constexpr Element type = variant::key_type;
  static constexpr bool is_evenly_spaced = false;

  struct Location {
    std::uint32_t page;
    std::uint32_t slot;
  };

  const Array& array;
  const int& channels;

  RAPT_INLINE PagedRows(const Sequence& s, const Array& of, const int& size, int head, int first)
      : array(of),
        channels(size),
        table_(s.call.batch.pages),
        first_(of.data + head * of.head_stride),
        pages_(table_.data + first * table_.sequence_stride) {}

  /// The page has been checked. It is clamped in case another stream has changed it since.
  RAPT_INLINE Location locate(int token) const {
    const auto n = static_cast<std::uint32_t>(table_.page_size.quotient(token));
    const auto page = static_cast<std::uint32_t>(
        read_integer(pages_ + n * table_.page_stride, variant::page_type));
    return {lesser<std::uint32_t>(page, table_.pool - 1), token - n * table_.page_size.value};
  }

  RAPT_INLINE char* operator[](Location at) const { return first_ + offset_of(at); }

  RAPT_INLINE Index offset_of(Location at) const {
    return at.page * array.entry_stride + at.slot * array.row_stride;
  }

 private:
  const PageTable& table_;
  char* first_;
  const char* pages_;
};

template <bool is_paged>
struct KeyStorage {
  using Rows = HeadRows<variant::key_type>;
};

template <>
struct KeyStorage<true> {
  using Rows = PagedRows;
};

using KeyRows = KeyStorage<variant::is_paged>::Rows;

RAPT_INLINE KeyRows keys_of(const Sequence& s) {
  return {s, s.call.k, s.call.key_size, s.kv_head, s.key_slot};
}

RAPT_INLINE KeyRows values_of(const Sequence& s) {
  return {s, s.call.v, s.call.value_size, s.kv_head, s.key_slot};
}

/// Where the main loops find their operands. A tangent pass gives each with its tangent.
struct Operands {
  using Keys = KeyRows;
  using Values = KeyRows;
  using Terms = RowTerms<Real>;

  RAPT_INLINE static KeyRows keys(const Sequence& s) { return keys_of(s); }
  RAPT_INLINE static KeyRows values(const Sequence& s) { return values_of(s); }

  // For a block that owns rows.
  RAPT_INLINE static Queries queries(const Sequence& s) { return {s, s.call.q, s.call.key_size}; }
  RAPT_INLINE static GroupRows<variant::grad_out_type> grad_out(const Sequence& s) {
    return {s, s.call.grad_out, s.call.value_size};
  }
  RAPT_INLINE static Terms terms_of_row(const Sequence& s, int row) {
    return load<Terms>(s.query_row(s.call.row_terms, row));
  }

  // For a block that owns keys, and visits one head.
  RAPT_INLINE static HeadRows<variant::query_type> queries(const Sequence& s, int head) {
    return {s, s.call.q, s.call.key_size, head, s.query_slot};
  }
  RAPT_INLINE static HeadRows<variant::grad_out_type> grad_out(const Sequence& s, int head) {
    return {s, s.call.grad_out, s.call.value_size, head, s.query_slot};
  }
  RAPT_INLINE static const Terms* terms_of_head(const Sequence& s, int head) {
    return terms_in(s.call.row_terms, s, head);
  }

 protected:
  RAPT_INLINE static const Terms* terms_in(const Array& array, const Sequence& s, int head) {
    return reinterpret_cast<const Terms*>(s.element(array, head, s.query_slot));
  }
};

/// Writes a thread's part of row `r` of `sums`, whose columns are the channels from `first` on.
template <Element type, int columns>
RAPT_INLINE void store_row(const Fragment<columns>& sums, int r, Real factor, char* row,
                           Index stride, int first, int channels) {
  const auto value = [&](int c) { return sums.at(r, c) * factor; };
  row += first * stride;
  channels -= first;
  if constexpr (variant::packs_halves && size_of(type) == 2) {
    // Head sizes are even, but the columns of weights are keys.
    const bool has_pairs = !variant::has_chosen_rows || channels >= columns;
    if (stride == 2 && reinterpret_cast<std::uint64_t>(row) % 4 == 0 && has_pairs) {
      RAPT_UNROLLED
      for (int c = 0; c < Fragment<columns>::held_columns; c += 2) {
        if (channel_offset(c) >= channels) continue;
        store(row + Index{2} * channel_offset(c),
              pack_halves<type == Element::bf16>(value(c), value(c + 1)));
      }
      return;
    }
  }
  RAPT_UNROLLED
  for (int c = 0; c < Fragment<columns>::held_columns; ++c) {
    if (channel_offset(c) < channels) write_float(row + channel_offset(c) * stride, type, value(c));
  }
}

/// Writes the block's rows of a gradient, if it is wanted.
template <class Rows, int columns>
RAPT_INLINE void store_rows(const Fragment<columns>& sums, Real factor, const Rows& to, Range rows,
                            int chunk) {
  if (to.array.data == nullptr) return;
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    const int row = rows.begin + row_offset(r);
    if (row >= rows.end) continue;
    store_row<Rows::type>(sums, r, factor, to[row], to.array.column_stride, chunk * columns,
                          to.channels);
  }
}

}  // namespace rapt::gpu
