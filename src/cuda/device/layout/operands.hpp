// The rows of q, k, v and their like, as the products find them.
#pragma once

#include "cuda/device/layout/fragment.hpp"
#include "cuda/device/layout/sequence.hpp"

namespace rapt::gpu {

/// Some consecutive rows. Those that are not `present` count as zeros and are never read, which
/// keeps a NaN outside the band away from the sums.
struct Span {
  int first;
  Range present;

  RAPT_INLINE bool has(int n) const {
    return static_cast<unsigned>(first - present.begin + n) < static_cast<unsigned>(present.size());
  }

  /// The nth, or one that exists in its place.
  RAPT_INLINE int row(int n) const { return clamped(first + n, present.begin, present.end - 1); }
};

/// The rows of a KV head, in an array that is laid out as q is.
template <Element stored>
class GroupRows {
 public:
  static constexpr Element type = stored;
  static constexpr bool is_evenly_spaced = false;

  const Array& array;
  const int& channels;

  RAPT_INLINE GroupRows(const Sequence& s, const Array& of, const int& size)
      : array(of),
        channels(size),
        group_(s.call.group),
        first_(s.element(of, s.first_head(), s.query_slot)) {}

  RAPT_INLINE char* operator[](int row) const {
    const int token = group_.quotient(row);
    return first_ + (token * array.row_stride + (row - token * group_.value) * array.head_stride);
  }

 private:
  const Divisor& group_;
  char* first_;
};

/// The tokens of one head, which may lie in pages.
template <Element stored, bool is_paged = false>
class HeadRows {
 public:
  static constexpr Element type = stored;
  static constexpr bool is_evenly_spaced = !is_paged;

  const Array& array;
  const int& channels;

  RAPT_INLINE HeadRows(const Sequence& s, const Array& of, const int& size, int head, int first)
      : array(of),
        channels(size),
        batch_(s.call.batch),
        first_(is_paged ? of.data + head * of.head_stride : s.element(of, head, first)),
        pages_(is_paged ? batch_.pages + Index{s.number} * batch_.pages_per_sequence : nullptr) {}

  RAPT_INLINE char* operator[](int token) const {
    if constexpr (is_paged) {
      const int page = batch_.page_size.quotient(token);
      const int slot = token - page * batch_.page_size.value;
      return first_ + (pages_[page] * array.entry_stride + slot * array.row_stride);
    } else {
      return first_ + token * array.row_stride;
    }
  }

 private:
  const Batch& batch_;
  char* first_;
  const int* pages_;
};

using KeyRows = HeadRows<variant::key_type, variant::is_paged>;

RAPT_INLINE KeyRows keys_of(const Sequence& s) {
  return {s, s.call.k, s.call.key_size, s.kv_head, s.key_slot};
}

RAPT_INLINE KeyRows values_of(const Sequence& s) {
  return {s, s.call.v, s.call.value_size, s.kv_head, s.key_slot};
}

/// Writes a thread's part of row `r` of `sums`, whose columns are the channels from `first` on. A
/// factor of 0 gives zeros, whatever the sums hold.
template <Element type, int columns>
RAPT_INLINE void store_row(const Fragment<columns>& sums, int r, Real factor, char* row,
                           Index stride, int first, int channels) {
  const auto value = [&](int c) { return factor == 0 ? 0 : sums.at(r, c) * factor; };
  row += first * stride;
  channels -= first;
  if constexpr (variant::has_tensor_cores && size_of(type) == 2) {
    // Head sizes are even, but the columns of weights are keys.
    const bool has_pairs = !variant::has_chosen_rows || channels >= columns;
    if (stride == 2 && reinterpret_cast<std::uint64_t>(row) % 4 == 0 && has_pairs) {
      RAPT_UNROLLED
      for (int c = 0; c < columns / 4; c += 2) {
        if (column_offset(c) >= channels) continue;
        store(row + Index{2} * column_offset(c),
              pack_halves<type == Element::bf16>(value(c), value(c + 1)));
      }
      return;
    }
  }
  RAPT_UNROLLED
  for (int c = 0; c < columns / 4; ++c) {
    if (column_offset(c) < channels) write_float(row + column_offset(c) * stride, type, value(c));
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
