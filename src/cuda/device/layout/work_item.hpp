// Which part of a call each block of a grid takes.
#pragma once

#include "cuda/device/layout/sequence.hpp"

namespace rapt::gpu {

struct WorkItem {
  int place;
  int kv_head;
  int piece;  ///< Within its sequence, which may have fewer.
  int chunk;
};

RAPT_INLINE bool has_broken_offsets(const Batch& batch) {
  return batch.has_packed_queries && batch.placements[batch.count].health == Health::broken;
}

/// The last placement whose `first_of(n)`, which never decreases, is at most `number`.
template <class FirstOf>
RAPT_INLINE int find_placement(const Batch& batch, Index number, const FirstOf& first_of) {
  int place = 0;
  for (int end = batch.count; end - place > 1;) {
    const int middle = (place + end) / 2;
    if (first_of(middle) <= number) {
      place = middle;
    } else {
      end = middle;
    }
  }
  return place;
}

/// `first_slot(n)` bounds the pieces of all packed sequences before the nth. It follows from the
/// offsets alone, so the host can size the grid and no kernel need count pieces.
template <class FirstSlot>
RAPT_INLINE WorkItem find_work_item(const Call& call, Index number, bool is_packed,
                                    const FirstSlot& first_slot) {
  const Batch& batch = call.batch;
  const int chunks = variant::has_chunks ? call.grid.chunks : 1;
  const Index cell = number / chunks;
  const Index line = cell / call.grid.slots;
  const Index slot = cell % call.grid.slots;
  WorkItem item{.place = static_cast<int>(line / call.kv_heads),
                .kv_head = static_cast<int>(line % call.kv_heads),
                .piece = static_cast<int>(slot),
                .chunk = static_cast<int>(number % chunks)};
  if (has_broken_offsets(batch)) {
    item.place = batch.count;
  } else if (is_packed) {
    item.place = find_placement(batch, slot, first_slot);
    item.piece = static_cast<int>(slot - first_slot(item.place));
  }
  return item;
}

/// For a grid over blocks of `size` rows.
RAPT_INLINE WorkItem find_work_item_of_rows(const Call& call, Index number, int size) {
  return find_work_item(call, number, call.batch.has_packed_queries, [&](int n) {
    return call.batch.placements[n].query_slot * call.group.value / size + n;
  });
}

/// The last rows come first, since under a causal mask they take longest. Empty if none are left.
RAPT_INLINE Range rows_of(const Sequence& s, int piece, int size) {
  const int block = (s.rows() + size - 1) / size - 1 - piece;
  return block < 0 ? Range{0, 0} : Range{block * size, lesser((block + 1) * size, s.rows())};
}

/// For a grid over blocks of `size` keys.
RAPT_INLINE WorkItem find_work_item_of_keys(const Call& call, Index number, int size) {
  return find_work_item(call, number, call.batch.has_packed_keys,
                        [&](int n) { return call.batch.placements[n].key_slot / size + n; });
}

/// Empty if none are left.
RAPT_INLINE Range keys_of(const Sequence& s, int piece, int size) {
  if (piece >= (s.keys + size - 1) / size) return {0, 0};
  return {piece * size, lesser((piece + 1) * size, s.keys)};
}

/// Whether the sequence belongs to the decoding kernels.
RAPT_INLINE bool is_decoding(const Sequence& s) {
  const bool is_chunk =
      s.call.schedule.splits_chunks && Splits::is_long_chunk(s.rows(), s.call.kv_heads, s.keys);
  return (Splits::is_decoding(s.queries, s.rows()) || is_chunk) &&
         !has_broken_offsets(s.call.batch);
}

}  // namespace rapt::gpu
