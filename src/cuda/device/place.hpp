// Checks the indices that lie on the GPU, and writes down where each sequence is. Later kernels
// trust what it writes, and read no index of the caller's but the pages that it has checked. There
// is a block for each placement.
#pragma once

#include "cuda/device/utility/elements.hpp"
#include "portable/calls.hpp"
#include "portable/checks.hpp"

namespace rapt::gpu {

/// The threads share each list, and each tells of the first fault that it meets.
class Placer {
 public:
  RAPT_INLINE explicit Placer(const Parameter<Place>& call) : call_(call), batch_(call.batch) {}

  RAPT_INLINE void place(int n) {
    Placement at = batch_.alike;
    if (n == batch_.count) {
      check_offsets(FaultKind::query_offset, call_.query_offsets, call_.query_tokens);
      if (batch_.has_packed_keys) {
        check_offsets(FaultKind::key_offset, call_.key_offsets, call_.key_tokens);
      }
    } else if (batch_.has_packed_queries && (n == 0 || n == batch_.count - 1)) {
      read_offsets(n, at);
      if (!batch_.has_packed_keys) at.keys = 0;
      at.health = Health::padding;
    } else {
      place_sequence(n, at);
    }
    const int faults = sum_of_block<place_threads>(is_faulty_ ? 1 : 0);
    if (thread_index() != 0) return;
    if (faults != 0) at.health = Health::broken;
    batch_.placements[n] = at;
  }

 private:
  RAPT_INLINE void require(const checks::Check& check) {
    if (check.holds || is_faulty_) return;
    is_faulty_ = true;
    report(call_, check.otherwise);
  }

  RAPT_INLINE static Index integer(const Array& list, Index n) {
    return read_integer(list.data + n * list.column_stride, list.type);
  }

  RAPT_INLINE void check_offsets(FaultKind kind, const Array& offsets, int tokens) {
    for (int n = thread_index(); n < batch_.count - 1; n += place_threads) {
      const Index offset = integer(offsets, n);
      const Index before = n == 0 ? 0 : integer(offsets, n - 1);
      require(checks::offset(kind, n, offset, before, tokens));
    }
  }

  /// If the offsets are at fault, the last block tells, and this goes unused. Returns whether they
  /// are sound here.
  RAPT_INLINE bool read_offsets(int n, Placement& at) const {
    const auto read = [&](const Array& offsets, int tokens, int& first, int& count) {
      const Index begin = n == 0 ? 0 : integer(offsets, n - 1);
      const Index end = n == batch_.count - 1 ? tokens : integer(offsets, n);
      const bool is_sound = 0 <= begin && begin <= end && end <= tokens;
      first = is_sound ? static_cast<int>(begin) : 0;
      count = is_sound ? static_cast<int>(end - begin) : 0;
      return is_sound;
    };
    return read(call_.query_offsets, call_.query_tokens, at.query_slot, at.queries) &&
           (!batch_.has_packed_keys ||
            read(call_.key_offsets, call_.key_tokens, at.key_slot, at.keys));
  }

  RAPT_INLINE void place_sequence(int n, Placement& at) {
    if (batch_.has_packed_queries && !read_offsets(n, at)) return;
    const int b = batch_.has_packed_queries ? n - 1 : n;
    if (call_.lengths.data != nullptr) {
      const Index length = integer(call_.lengths, b);
      require(checks::length(b, length, call_.key_tokens));
      at.keys = is_faulty_ ? 0 : static_cast<int>(length);
    }
    if (call_.starts.data != nullptr) {
      const Index start = read_integer(address_in(call_, call_.starts, b), call_.starts.type);
      require(checks::start(start));
      at.first_position = is_faulty_ ? 0 : start;
    } else if (!call_.has_common_start) {
      at.first_position = at.keys - at.queries;
    }
    check_reach(b, at);
    if (call_.integer_key_mask.data != nullptr && !is_faulty_) check_key_mask(b, at.keys);
    if (batch_.pages.data != nullptr) place_pages(b, at);
    check_scales();
  }

  RAPT_INLINE void check_reach(int b, const Placement& at) {
    const Reach& rows = call_.rows;
    const Reach& columns = call_.columns;
    require({at.queries <= rows.size,
             {FaultKind::too_few_rows, {rows.argument, rows.size, b, at.queries}}});
    require({at.keys <= columns.size,
             {FaultKind::too_few_columns, {columns.argument, columns.size, b, at.keys}}});
    if (call_.block_positions < 0 || at.queries == 0 || at.keys == 0) return;
    const int keys = batch_.key_origin + at.keys;
    require({at.first_position >= 0 && at.first_position + at.queries <= call_.block_positions &&
                 keys <= call_.block_keys,
             {FaultKind::uncovered, {b, at.first_position, at.queries, keys}}});
  }

  RAPT_INLINE void check_key_mask(int b, int keys) {
    const Array& mask = call_.integer_key_mask;
    for (int key = thread_index(); key < keys; key += place_threads) {
      const Index value = read_integer(address_in(call_, mask, b, 0, 0, key), mask.type);
      require(checks::key_mask(value));
    }
  }

  RAPT_INLINE int pages_for(int keys) const {
    return keys == 0 ? 0 : batch_.pages.page_size.quotient(keys - 1) + 1;
  }

  /// The pages that the first `count` sequences reach. Each warp adds them up for itself.
  RAPT_INLINE Index pages_before(int count) const {
    Index pages = 0;
    for (int b = lane(); b < count; b += warp_size) {
      const auto keys = clamped<Index>(integer(call_.lengths, b), 0, call_.key_tokens);
      pages += pages_for(static_cast<int>(keys));
    }
    return sum_of_warp(pages);
  }

  RAPT_INLINE void place_pages(int b, Placement& at) {
    const PageTable& table = batch_.pages;
    at.key_slot = b;
    if (call_.packed_pages >= 0) {
      const int sequences = batch_.has_packed_queries ? batch_.count - 2 : batch_.count;
      const checks::Check fits = checks::page_count(call_.packed_pages, pages_before(sequences));
      require(fits);
      if (!fits.holds) at.keys = 0;
      at.key_slot = fits.holds ? static_cast<int>(pages_before(b)) : 0;
    }
    for (int n = thread_index(); n < pages_for(at.keys); n += place_threads) {
      const Index offset = at.key_slot * table.sequence_stride + n * table.page_stride;
      const Index page = read_integer(table.data + offset, call_.page_type);
      require(checks::page(b, n, page, at.keys, table.pool));
    }
  }

  RAPT_INLINE void check_scales() {
    for (int side = 0; side < 2; ++side) {
      const Array& scales = call_.scales[side];
      if (scales.data == nullptr) continue;
      for (int head = thread_index(); head < call_.kv_heads; head += place_threads) {
        const auto scale = read_float<double>(scales.data + head * scales.head_stride, scales.type);
        require(checks::scale(side, head, scale));
      }
    }
  }

  const Parameter<Place>& call_;
  const Batch& batch_;
  bool is_faulty_ = false;
};

RAPT_INLINE void place(const Parameter<Place>& call) {
  Placer(call).place(static_cast<int>(block_number(call)));
}

}  // namespace rapt::gpu
