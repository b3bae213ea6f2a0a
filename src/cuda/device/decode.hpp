// The forward pass of sequences with few rows. A work item is one block of rows against one split,
// whose state merge_splits then joins with the others.
#pragma once

#include "cuda/device/forward.hpp"
#include "cuda/device/schedule.hpp"

namespace rapt::gpu {

/// Which of the two decoding kernels this is.
inline constexpr int decoding_kernel = variant::splits_columns ? 0 : 1;

RAPT_INLINE void store_states(const Sequence& s, const SplitKeys& splits, int split, Range rows,
                              int chunk, const BlockState& state) {
  const int channels = s.call.value_size;
  for_each_result_row(rows, [&](int r, int row) {
    Real* const to = splits.state(split, row);
    store_row<sum_type>(state.out, r, 1, reinterpret_cast<char*>(to), sizeof(Real),
                        chunk * variant::value_chunk, channels);
    if (chunk != 0 || !leads_its_rows()) return;
    to[channels] = state.weights[r].max;
    to[channels + 1] = state.weights[r].sum;
  });
}

/// Neighbouring items read the same keys, or those of the next KV head, so they share cache lines.
RAPT_INLINE void decode_item(const Call& call, int place, Index item) {
  const int chunks = variant::has_chunks ? call.schedule.chunks[decoding_kernel] : 1;
  const auto take = [&](int count) {
    const auto digit = static_cast<int>(item % count);
    item /= count;
    return digit;
  };
  const int chunk = take(chunks);
  const int row_block = take(SplitKeys(Sequence(call, place, 0)).row_blocks());
  const Sequence s(call, place, take(call.kv_heads));
  const auto split = static_cast<int>(item);

  const SplitKeys splits(s);
  const Range rows = rows_of(s, row_block, block_rows);
  const bool has_states = splits.first_state() >= 0;
  BlockState state =
      attend(s, rows, has_states ? splits.keys(split) : splits.keys(), splits.size(), chunk);
  // A result must round alike whether or not it passes through the workspace.
  state.apply_corrections();
  if (has_states) {
    store_states(s, splits, split, rows, chunk, state);
  } else {
    store_results(s, rows, chunk, state);
  }
}

/// The block's next item, or one past the last. Items vary in length, so blocks claim them as they
/// finish.
RAPT_INLINE Index claim_item(const Call& call) {
  sync_block();
  if (thread_index() == 0)
    store_shared(0, add_atomically(call.schedule.claims + decoding_kernel, 1));
  sync_block();
  const auto claimed = load_shared<Index>(0);
  sync_block();
  return call.grid.slots + claimed;
}

RAPT_INLINE void decode(const Call& call) {
  const Grant* const grants = call.schedule.grants;
  const auto first_item = [&](int n) { return grants[n].first_items[decoding_kernel]; };
  for (Index item = block_number(call);; item = claim_item(call)) {
    int place = 0;
    Index own = 0;
    if (grants == nullptr) {
      const Sequence first(call, 0, 0);
      const SplitKeys splits(first);
      const Index each = splits.items_per_split() * splits.count();
      if (item >= each * call.batch.count) return;
      place = static_cast<int>(item / each);
      own = item % each;
    } else {
      if (item >= first_item(call.batch.count)) return;
      place = find_placement(call.batch, item, first_item);
      own = item - first_item(place);
    }
    decode_item(call, place, own);
    if (grants == nullptr) return;
  }
}

RAPT_INLINE void decode_wide(const Call& call) { decode(call); }

}  // namespace rapt::gpu
