#pragma once

#include "core/sequence.hpp"
#include "cpu/kernel/arena.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Brings rows that are needed next into the L2 cache, a few at a time, from inside the multiplies.
/// The hardware does not see them coming, as nothing is read from memory in between.
class Prefetcher {
 public:
  /// Forgets what is still queued.
  void clear() { next_ = count_ = 0; }

  template <class Byte>
  void add(const BasicSlice<Byte>& slice, Index head, Range rows, int columns) {
    // Columns that lie apart are copied one by one, which takes longer than fetching them.
    const bool is_dense = slice.column_stride > 0 && slice.column_stride <= 8;
    if (rows.empty() || count_ == capacity || !is_dense) return;
    queue_[count_++] = {slice.at(head, rows.begin), slice.row_stride, rows.size(),
                        columns * slice.column_stride};
  }

  /// The same for some rows of a KV head, in an array that has the query heads.
  template <class Byte>
  void add_group(const BasicSlice<Byte>& slice, const Sequence& s, Index kv_head, Range rows,
                 int columns) {
    const Index group = s.heads.group();
    for (Index h = 0; h < min<Index>(group, capacity); ++h) {
      add(slice, kv_head * group + h, s.tokens_of(rows), columns);
    }
  }

  /// Paces the queue to end when the steps have reported this much work. A burst would stall the
  /// multiplies behind it, as a core can wait for only a few lines at once.
  void spread_over(Index work) {
    Index rows = 1;
    for (int i = 0; i < count_; ++i) rows += queue_[i].count;
    work_per_row_ = max<Index>(work / rows, 1);
    credit_ = 0;
  }

  [[gnu::always_inline]] void step(Index work) {
    for (credit_ += work; credit_ > 0 && next_ != count_; credit_ -= work_per_row_) {
      Rows& rows = queue_[next_];
      // One byte of each line: the row's first, and then the first of each line that begins in it.
      const auto into_line =
          static_cast<Index>(reinterpret_cast<std::uintptr_t>(rows.first) % cache_line_bytes);
      __builtin_prefetch(rows.first, 0, 2);
      for (Index at = cache_line_bytes - into_line; at < rows.bytes; at += cache_line_bytes) {
        __builtin_prefetch(rows.first + at, 0, 2);
      }
      if (--rows.count == 0) {
        ++next_;
      } else {
        rows.first += rows.stride;
      }
    }
  }

 private:
  struct Rows {
    const std::byte* first;
    Index stride;
    Index count;
    Index bytes;
  };

  static constexpr int capacity = 18;
  Rows queue_[capacity];
  int next_ = 0;
  int count_ = 0;
  Index work_per_row_ = 1;
  Index credit_ = 0;
};

}  // namespace rapt::cpu::RAPT_ISA
