// Prefetching for loops that read memory all the time, as decoding does.
#pragma once

#include <cstdint>

#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Fetches the memory that is needed next, in its own order, at the pace at which other memory is
/// used. It stops at the L2 cache, which can wait for several times as many lines as the L1.
class Lookahead {
  /// A number, since the pace may carry it past an array's end.
  using Address = std::uintptr_t;

  /// Runs of bytes at even steps.
  struct Runs {
    Address first;
    Index bytes;
    Index stride;
    Index count;
  };

 public:
  /// A loop works on a copy, which stays in registers, and then puts it back.
  class Cursor {
   public:
    /// Reports that this much memory has been used.
    template <int bytes>
    [[gnu::always_inline]] void advance() {
      unrolled<ceil_div(bytes, cache_line_bytes)>([&](int /*line*/) {
        fetch(at_);
        at_ += ceil_div(pace_ * min(bytes, cache_line_bytes), cache_line_bytes);
      });
      if (at_ < end_) [[likely]]
        return;
      runs_->first += runs_->stride;
      if (--runs_->count == 0) ++runs_;
      begin_run();
    }

   private:
    friend class Lookahead;

    /// GCC would drop a call to a function that only prefetches.
    [[gnu::always_inline]] static void fetch(Address at) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    }

    /// A run that is not aligned ends in one more line than its size pays for.
    [[gnu::always_inline]] void begin_run() {
      at_ = runs_->first;
      end_ = at_ + runs_->bytes;
      fetch(end_ - 1);
    }

    Runs* runs_;
    Address at_;
    Address end_;
    Address pace_;  ///< The bytes that are fetched for each line that is used.
  };

  Cursor cursor;

  Lookahead() { start(1, 1); }

  /// Queues `count` runs for the next `start`. It may leave them out if there are very many.
  void add(const std::byte* first, Index bytes, Index stride, Index count) {
    if (queued_ == capacity) return;
    queue_[queued_++] = {reinterpret_cast<Address>(first), bytes, stride, count};
    __builtin_prefetch(first);  // Has the page's address translated before its turn.
  }

  /// Turns to what has been queued, and fetches `fetched` bytes for each `used`.
  void start(int fetched, int used) {
    // Afterwards the cursor circles over memory that is at hand.
    queue_[queued_] = {reinterpret_cast<Address>(queue_), sizeof queue_, 0, -1};
    queued_ = 0;
    cursor.runs_ = queue_;
    cursor.pace_ =
        fetched == used ? cache_line_bytes : ceil_div(cache_line_bytes * fetched, max(used, 1));
    cursor.begin_run();
  }

 private:
  /// Each key of K and of V may have a page to itself.
  static constexpr int capacity = 2 * tile_keys;

  Runs queue_[capacity + 1];
  int queued_ = 0;
};

}  // namespace rapt::cpu::RAPT_ISA
