// The forward pass. A block owns some rows of a KV head, so grouped heads share each read of K and
// V. For decoding it is one warp, and meets one split of the keys. Without values it gives only
// each row's statistics.
#pragma once

#include "cuda/device/layout/splits.hpp"
#include "cuda/device/main_loop.hpp"
#include "cuda/device/score/softmax.hpp"
#include "cuda/device/score/statistics.hpp"

namespace rapt::gpu {

using Output = Fragment<variant::value_chunk>;

RAPT_INLINE Output attend(const Sequence& s, Range rows, Range keys, int chunk,
                          OnlineSoftmax& softmax) {
  const GroupRows<variant::query_type> queries(s, s.call.q, s.call.key_size);
  ScoreStage stage(s);
  Output out{};
  meet_keys(s, Arena{}, queries, rows, keys, stage,
            [&](Scores& scores, const Cell& cell, [[maybe_unused]] const auto& tiles) {
              [[maybe_unused]] const ColumnSet seen = stage.finish(scores, cell);
              softmax.weigh(scores, out);
              if constexpr (has_values) {
                stage.drop(scores, cell);
                add_weighted(out, scores, seen, tiles.values(), chunk);
              }
            });
  return out;
}

/// Attends, and hands each row to store(out, r, row, factor, max, sum). A row that saw no key has a
/// factor of 0.
template <class Store>
RAPT_INLINE void attend_and_store(const Sequence& s, Range rows, Range keys, bool is_first_split,
                                  int chunk, const Store& store) {
  OnlineSoftmax softmax(s, rows, is_first_split);
  const Output out = attend(s, rows, keys, chunk, softmax);
  const auto scale =
      static_cast<Real>(scale_of(s.call.v_scale, s.kv_head) * s.call.dropout_scale.wide);
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    const Real sum = softmax.sum(r);
    const int row = rows.begin + row_offset(r);
    if (row < rows.end) store(out, r, row, sum == 0 ? 0 : scale / sum, softmax.max(r), sum);
  }
}

RAPT_INLINE bool keeps_statistics(int chunk) { return chunk == 0 && lane() % 4 == 0; }

RAPT_INLINE void store_result(const Sequence& s, int chunk, const Output& out, int r, int row,
                              Real factor, Real max, Real sum) {
  const Array& to = s.call.out;
  store_row<variant::result_type>(out, r, factor, s.query_row(to, row), to.column_stride,
                                  chunk * variant::value_chunk, s.call.value_size);
  if (keeps_statistics(chunk)) store_statistics(s, row, max, sum);
}

RAPT_INLINE void forward(const Call& call) {
  const WorkItem item = find_work_item_of_rows(call, block_rows);
  const Sequence s(call, item.place, item.kv_head);
  const Range rows = rows_of(s, item.piece, block_rows);
  if (rows.empty() || is_decoding(s)) return;
  attend_and_store(s, rows, all_keys(), true, item.chunk,
                   [&](const auto&... row) { store_result(s, item.chunk, row...); });
}

/// A piece is one strip of rows against one split.
RAPT_INLINE void decode_piece(const Sequence& s, const SplitKeys& splits, int piece, int chunk) {
  const int split = piece / splits.strips();
  const int first_row = piece % splits.strips() * block_rows;
  const int channels = s.call.value_size;
  const auto store = [&](const Output& out, int r, int row, Real factor, Real max, Real sum) {
    if (splits.count() == 1) {
      store_result(s, chunk, out, r, row, factor, max, sum);
      return;
    }
    Real* const state = splits.state(split, row);
    store_row<sum_type>(out, r, factor, reinterpret_cast<char*>(state), sizeof(Real),
                        chunk * variant::value_chunk, channels);
    if (!keeps_statistics(chunk)) return;
    state[channels] = max;
    state[channels + 1] = sum;
  };
  attend_and_store(s, {first_row, lesser(first_row + block_rows, s.rows())}, splits.keys(split),
                   split == 0, chunk, store);
}

/// A KV head's pieces are dealt to its slots. Packed keys have a slot for each.
RAPT_INLINE void decode(const Call& call) {
  const WorkItem item =
      find_work_item(call, call.batch.has_packed_keys, [](const Placement& at, int n) {
        return at.key_slot / Splits::keys_per_block +
               Index{n} * Splits::strips_of(Splits::most_rows);
      });
  const Sequence s(call, item.place, item.kv_head);
  if (!is_decoding(s)) return;
  const SplitKeys splits(s);
  for (Index piece = item.piece; piece < splits.pieces(); piece += call.grid.slots) {
    decode_piece(s, splits, static_cast<int>(piece), item.chunk);
    sync_block();
  }
}

}  // namespace rapt::gpu
