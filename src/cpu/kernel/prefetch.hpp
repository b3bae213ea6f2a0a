#pragma once

#include "core/sequence.hpp"
#include "cpu/kernel/arena.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Brings rows that are needed next into the L2 cache, a few lines at a time, from inside the
/// multiplies. The hardware does not see them coming, as nothing is read from memory in between.
class Prefetcher {
 public:
  /// Forgets what is still queued.
  void clear() { next_ = count_ = 0; }

  template <class Byte>
  void add(const BasicSlice<Byte>& slice, Index head, Range rows, int columns) {
    // Columns that lie apart are copied one by one, which takes longer than fetching them.
    if (rows.empty() || count_ == capacity || slice.column_stride <= 0 || slice.column_stride > 8) {
      return;
    }
    queue_[count_++] = {slice.at(head, rows.begin), slice.row_stride, rows.size(),
                        columns * slice.column_stride};
  }

  [[gnu::always_inline]] void step() {
    if (next_ == count_) return;
    Rows& rows = queue_[next_];
    for (Index at = 0; at < rows.bytes; at += cache_line_bytes) {
      __builtin_prefetch(rows.first + at, 0, 2);
    }
    __builtin_prefetch(rows.first + rows.bytes - 1, 0, 2);
    if (--rows.count == 0) {
      ++next_;
    } else {
      rows.first += rows.stride;
    }
  }

 private:
  struct Rows {
    const std::byte* first;
    Index stride;
    Index count;
    Index bytes;
  };

  static constexpr int capacity = 4;
  Rows queue_[capacity];
  int next_ = 0;
  int count_ = 0;
};

}  // namespace rapt::cpu::RAPT_ISA
