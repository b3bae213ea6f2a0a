// The forward pass of sequences with few rows. A work item is one block of rows against one split,
// whose state merge_splits then joins with the others.
#pragma once

#include "cuda/device/forward.hpp"

namespace rapt::gpu {

inline constexpr int decoding_kernel = variant::splits_columns ? narrow_kernel : wide_kernel;

RAPT_INLINE void decode_item(const Call& call, Index number) {
  const auto [item, split] = find_decoding_item(call, decoding_kernel, number);
  const Sequence s(call, item.place, item.kv_head);
  const SplitKeys splits(s);
  const Range rows = rows_of(s, item.piece, block_rows);
  BlockState state = attend(s, rows, splits.keys_of_item(split), splits.size(), item.chunk);
  store_split(s, splits, split, rows, item.chunk, state);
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
  for (Index number = block_number(call); number < count_decoding_items(call, decoding_kernel);
       number = claim_item(call)) {
    decode_item(call, number);
    if (call.schedule.grants == nullptr) return;
  }
}

RAPT_INLINE void decode_wide(const Call& call) { decode(call); }

}  // namespace rapt::gpu
