// The forward pass. A block owns some rows of a KV head, so grouped heads share each read of K and
// V. Without values it gives only each row's statistics.
#pragma once

#include "cuda/device/main_loop.hpp"
#include "cuda/device/results.hpp"

namespace rapt::gpu {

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
  Output out{};
  OnlineSoftmax softmax(stage.unit());
  ValueUnits units;
  const auto shrink_out = [&](const Shrinkage& shrinkage) { shrinkage.apply(out); };
  loop.run(end, [&](Scores& scores, const Cell& cell, [[maybe_unused]] const auto& tiles) {
    loop.scales().scale_scores(scores);
    [[maybe_unused]] const PairSet seen = stage.finish(scores, cell);
    softmax.weigh<1>(&scores, [&](const Shrinkage& by) { units.follow(by, shrink_out); });
    if constexpr (has_values) {
      stage.drop(scores, cell);
      loop.scales().scale_weights(scores, seen);
      units.normalise<1>(&scores, shrink_out);
      add_weighted(out, scores, seen, tiles.values(), chunk);
    }
  });
  units.restore(out);
  return BlockState::of(out, softmax);
}

/// Attention over `keys`, in splits of `split_keys` from their start that are merged in order. A
/// split that is hidden whole would change nothing, and is passed over.
RAPT_INLINE BlockState attend(const Sequence& s, Range rows, Range keys, int split_keys,
                              int chunk) {
  const Queries queries(s, s.call.q, s.call.key_size);
  ScoreStage stage(s);
  KeyLoop<Queries> loop(s, Arena{}, queries, rows, keys, stage);
  [[maybe_unused]] const bool has_tiles = !loop.is_done();
  const auto next_split = [&] {
    const int split = (loop.next_key() - keys.begin) / split_keys;
    BlockState state = attend_split(loop, keys.begin + (split + 1) * split_keys, stage, chunk);
    if (column_warps > 1 && has_tiles) merge_warps(state, loop.scratch());
    return state;
  };
  return merge_in_order(next_split, [&] { return loop.is_done(); });
}

RAPT_INLINE void forward(const Call& call) {
  const WorkItem item = find_work_item_of_rows(call, block_number(call), block_rows);
  const Sequence s(call, item.place, item.kv_head);
  const Range rows = rows_of(s, item.piece, block_rows);
  if (rows.empty() || is_decoding(s)) return;
  const BlockState state = attend(s, rows, all_keys(), longest_sum, item.chunk);
  store_results(s.read_again(), rows, item.chunk, state);
}

}  // namespace rapt::gpu
