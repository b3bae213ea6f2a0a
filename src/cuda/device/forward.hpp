// The forward pass. A block owns some rows of a KV head, so grouped heads share each read of K and
// V. Without values it gives only each row's statistics.
#pragma once

#include "cuda/device/layout/parked.hpp"
#include "cuda/device/main_loop.hpp"

namespace rapt::gpu {

using Output = Fragment<variant::value_chunk>;

/// A thread's part of the block's rows, over some keys. The sums of values are `out` times each
/// row's correction, which is left to the multiplication that stores them.
struct BlockState {
  Output out;
  RowWeight weights[held_rows];
  Real corrections[held_rows];

  /// How many numbers `save` writes.
  static constexpr int size = held_rows * (Output::held_columns + 2);

  RAPT_INLINE Real sum_at(int r, int c) const { return out.at(r, c) * corrections[r]; }

  RAPT_INLINE void apply_corrections() {
    Output::for_each([&](int r, int c) { out.at(r, c) = sum_at(r, c); });
    RAPT_UNROLLED
    for (Real& correction : corrections) correction = 1;
  }

  /// Calls put(n, number) for each.
  template <class Put>
  RAPT_INLINE void save(const Put& put) const {
    Output::for_each([&](int r, int c) { put(slot(r, c), sum_at(r, c)); });
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      put(slot(r, max_slot), weights[r].max);
      put(slot(r, max_slot + 1), weights[r].sum);
    }
  }

  /// Merges this state into an earlier one that was saved, whose nth number is get(n).
  template <class Get>
  RAPT_INLINE void follow(const Get& get) {
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      RowWeight all{get(slot(r, max_slot)), get(slot(r, max_slot + 1))};
      const Blend blend = merge_weight(all, weights[r]);
      RAPT_UNROLLED
      for (int c = 0; c < Output::held_columns; ++c)
        out.at(r, c) = blend(get(slot(r, c)), sum_at(r, c));
      weights[r] = all;
      corrections[r] = 1;
    }
  }

 private:
  static constexpr int max_slot = Output::held_columns;
  static constexpr int slot(int r, int c) { return r * (Output::held_columns + 2) + c; }
};

/// Where the warps split each tile's keys, the first one merges the states of the others.
RAPT_INLINE void merge_warps(BlockState& state, Shared scratch) {
  const auto place = [&](int other, int n) {
    return scratch +
           (((other - 1) * BlockState::size + n) * warp_size + lane()) * size_of(sum_type);
  };
  sync_block();
  if (warp() > 0) state.save([&](int n, Real x) { store_shared(place(warp(), n), x); });
  sync_block();
  RAPT_ROLLED
  for (int other = 1; other < column_warps && warp() == 0; ++other) {
    state.follow([&](int n) { return load_shared<Real>(place(other, n)); });
  }
  sync_block();
}

/// Attention over the keys that the loop has left before `end`.
RAPT_INLINE BlockState attend_split(KeyLoop<Queries>& loop, int end, ScoreStage& stage, int chunk) {
  BlockState state{};
  OnlineSoftmax softmax(stage.unit());
  loop.run(end, [&](Scores& scores, const Cell& cell, [[maybe_unused]] const auto& tiles) {
    [[maybe_unused]] const PairSet seen = stage.finish(scores, cell);
    softmax.weigh(scores, state.out);
    if constexpr (has_values) {
      stage.drop(scores, cell);
      add_weighted(state.out, scores, seen, tiles.values(), chunk);
    }
  });
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    state.weights[r] = softmax.weight(r);
    state.corrections[r] = softmax.correction(r);
  }
  return state;
}

/// Attention over `keys`, in splits of `split_keys` from their start that are merged in order. A
/// split that is hidden whole would change nothing, and is passed over.
RAPT_INLINE BlockState attend(const Sequence& s, Range rows, Range keys, int split_keys,
                              int chunk) {
  const Queries queries(s, s.call.q, s.call.key_size);
  ScoreStage stage(s);
  KeyLoop<Queries> loop(s, Arena{}, queries, rows, keys, stage);
  [[maybe_unused]] const bool has_tiles = !loop.is_done();
  Parked<BlockState::size> earlier;
  for (bool is_first = true;; is_first = false) {
    const int split = (loop.next_key() - keys.begin) / split_keys;
    BlockState state = attend_split(loop, keys.begin + (split + 1) * split_keys, stage, chunk);
    if (column_warps > 1 && has_tiles) merge_warps(state, loop.scratch());
    if (!is_first) state.follow([&](int n) { return earlier[n]; });
    if (loop.is_done()) return state;
    state.save([&](int n, Real x) { earlier[n] = x; });
  }
}

/// Calls visit(r, row) for each of `rows` whose result this thread has a part of.
template <class Visit>
RAPT_INLINE void for_each_result_row(Range rows, const Visit& visit) {
  if (first_column_of_warp() > 0) return;
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    if (const int row = rows.begin + row_offset(r); row < rows.end) visit(r, row);
  }
}

RAPT_INLINE void store_results(const Sequence& s, Range rows, int chunk, const BlockState& state) {
  const Array& to = s.call.out;
  for_each_result_row(rows, [&](int r, int row) {
    RowWeight weight = state.weights[r];
    const Real factor = finish_row(s, row, weight) * state.corrections[r];
    store_row<variant::result_type>(state.out, r, factor, s.query_row(to, row), to.column_stride,
                                    chunk * variant::value_chunk, s.call.value_size);
    if (chunk == 0 && leads_its_rows()) store_statistics(s, row, weight);
  });
}

RAPT_INLINE void forward(const Call& call) {
  const WorkItem item = find_work_item_of_rows(call, block_rows);
  const Sequence s(call, item.place, item.kv_head);
  const Range rows = rows_of(s, item.piece, block_rows);
  if (rows.empty() || is_decoding(s)) return;
  const BlockState state = attend(s, rows, all_keys(), longest_sum, item.chunk);
  store_results(s.read_again(), rows, item.chunk, state);
}

}  // namespace rapt::gpu
