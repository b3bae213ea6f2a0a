#pragma once

#include "core/sequence.hpp"
#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernels.hpp"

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
    const bool is_dense = slice.column_stride > 0 && slice.column_stride <= 8;
    if (rows.empty() || count_ == capacity || !is_dense) return;
    const auto first = reinterpret_cast<Address>(slice.at(head, rows.begin));
    const Index bytes = columns * slice.column_stride;
    const bool is_one_run = slice.row_stride == bytes;
    queue_[count_++] = {.next = first - first % cache_line_bytes,
                        .first = first,
                        .bytes = is_one_run ? bytes * rows.size() : bytes,
                        .stride = slice.row_stride,
                        .count = is_one_run ? 1 : rows.size()};
  }

  /// Queues some rows of a KV head, in an array that has the query heads.
  template <class Byte>
  [[gnu::noinline]] void add_group(const BasicSlice<Byte>& slice, const Sequence& s, Index kv_head,
                                   Range rows, int columns) {
    if (rows.empty()) return;
    const Index group = s.heads.group();
    for (Index h = 0; h < min<Index>(group, capacity); ++h) {
      add(slice, kv_head * group + h, s.tokens_of(rows), columns);
    }
  }

  /// Queues the pairs of some rows and keys that lie in the band, in an array with keys for
  /// columns. That would be waste for one that may stay in the cache, and under a mask, which may
  /// hide most of them.
  template <class Byte>
  [[gnu::noinline]] void add_pairs(BasicSlice<Byte> slice, const Sequence& s, Index kv_head,
                                   Range rows, Range keys) {
    constexpr Index most_cached_bytes = Index{512} * 1024;
    if (!slice || keys.empty() || s.blocks != nullptr || s.mask) return;
    if (s.queries * slice.row_stride <= most_cached_bytes || s.keys <= tile_keys) return;
    const Index group = s.heads.group();
    const Range band{keys.begin - s.diagonal(0) - s.band.right,
                     keys.end - s.diagonal(0) + s.band.left};
    const Range tokens = band.within(s.tokens_of(rows));
    slice.data = slice.at(0, 0, keys.begin);
    for (Index h = 0; h < min<Index>(slice.head_stride == 0 ? 1 : group, capacity); ++h) {
      add(slice, kv_head * group + h, tokens, static_cast<int>(keys.size()));
    }
  }

  /// Paces the queue to end when the steps have reported this much work. A burst would stall the
  /// multiplies behind it, as a core can wait for only a few lines at once. Where a mask left the
  /// last queue less work than that, this one expects no more.
  void spread_over(Index work) {
    if (const Index done = credit_ + spent_; done > 0) work = min(work, done);
    Index lines = 1;
    for (const Runs& runs : Span<const Runs>{queue_, count_}) {
      const auto before = static_cast<Index>(runs.first - runs.next);
      lines += runs.count * ceil_div(before + runs.bytes, cache_line_bytes);
    }
    work_per_line_ = max<Index>(work * 7 / 8 / lines, 1);
    credit_ = spent_ = 0;
  }

  /// A step keeps one count. GCC would add to two in a vector register, and AVX2 has none to spare.
  [[gnu::always_inline]] void step(Index work) {
    credit_ += work;
    if (credit_ > 0 && next_ != count_) spend();
  }

 private:
  /// A number, since a run's first line may begin before its array.
  using Address = std::uintptr_t;

  /// Runs of bytes at even steps.
  struct Runs {
    Address next;  ///< A line of the first run.
    Address first;
    Index bytes;
    Index stride;
    Index count;
  };

  [[gnu::noinline]] void spend() {
    Index credit = credit_;
    for (const Index price = work_per_line_; credit > 0 && next_ != count_;) {
      Runs& runs = queue_[next_];
      const Address end = runs.first + runs.bytes;
      Address line = runs.next;
      for (; line < end && credit > 0; line += cache_line_bytes, credit -= price) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
      if (line >= end) {
        runs.first += runs.stride;
        line = runs.first - runs.first % cache_line_bytes;
        if (--runs.count == 0) ++next_;
      }
      runs.next = line;
    }
    spent_ += credit_ - credit;
    credit_ = credit;
  }

  /// Each key of K and of V may have a page to itself.
  static constexpr int capacity = 2 * tile_keys + 16;
  Runs queue_[capacity];
  int next_ = 0;
  int count_ = 0;
  Index work_per_line_ = 1;
  Index credit_ = 0;
  Index spent_ = 0;
};

}  // namespace rapt::cpu::RAPT_ISA
