// The forward pass on Hopper. A warpgroup's softmax of one step runs while the tensor cores
// multiply the step before by V, and then while they work for the other warpgroups.
#pragma once

#include "cuda/device/results.hpp"
#include "cuda/device/score/token_scales.hpp"
#include "cuda/device/sm90/key_steps.hpp"

namespace rapt::gpu {

/// A consumer's part in one work item.
class ForwardLoop {
 public:
  RAPT_INLINE ForwardLoop(const Sequence& s, Range rows, Pipeline& pipe, const Turns& turns)
      : s_(s), rows_(rows), pipe_(pipe), turns_(turns), stage_(s), group_(warpgroup()) {}

  RAPT_INLINE BlockState run() {
    step_ = pipe_.keys.await_note<Step>();
    if (!step_.exists() || group_ * box_rows >= rows_.size()) {
      stand_by();
      return BlockState::empty();
    }
    stage_.start(cell_of(s_, rows_, step_, 0));
    return merge_in_order([&] { return attend_split(); }, [&] { return step_.ends_item(); });
  }

 private:
  /// What a step's product with V needs.
  struct Weights {
    Packed<Pipeline::value_type == Element::bf16> packed;
    PairSet seen[step_tiles];
    Step step;
  };

  /// What softmax leaves to be done once the product before it has ended.
  struct Weighed {
    PairSet seen[step_tiles];
    Shrinkage shrinkage;
    int shrinks;  ///< A bool would be packed into a byte, and unpacked again.
  };

  /// The main loop, over the steps up to the end of a split.
  RAPT_INLINE BlockState attend_split() {
    Output out{};
    OnlineSoftmax softmax(stage_.unit());
    units_ = {};
    Weights weights = first_weights(softmax);
    while (!step_.ends_sum()) {
      StepScores scores;
      start_scores(scores);
      start_values(out, weights);
      turns_.pass();

      finish_scores<1>(scores);
      if (!variant::waits_late) finish_values(out, weights);
      const Weighed weighed = weigh(scores, softmax);
      if (variant::waits_late) {
        pipe_.values.hold_back_waits();
        finish_values(out, weights);
      }
      if (rarely(weighed.shrinks != 0)) weighed.shrinkage.apply(out);
      weights = weights_of(scores, weighed);
    }
    start_values(out, weights);
    finish_values(out, weights);
    units_.restore(out);
    return BlockState::of(out, softmax);
  }

  RAPT_INLINE Weights first_weights(OnlineSoftmax& softmax) {
    StepScores scores;
    start_scores(scores);
    turns_.pass();
    finish_scores<0>(scores);
    const Weighed weighed = weigh(scores, softmax);
    return weights_of(scores, weighed);
  }

  /// Moves on to the next step, and takes this warpgroup's turn.
  RAPT_INLINE void start_scores(StepScores& scores) {
    step_ = pipe_.keys.await_note<Step>();
    RAPT_UNROLLED
    for (int n = 0; n < step_tiles; ++n) scales_[n] = TileScales::of(s_, {step_.first[n], s_.keys});
    turns_.take();
    start_dot(scores, pipe_.own.matrix().from_box(group_), pipe_.keys.matrix());
  }

  /// After the last of these the producer may bring the next item's rows.
  template <int pending>
  RAPT_INLINE void finish_scores(StepScores& scores) {
    await_sums<pending>(scores);
    pipe_.keys.release();
    if (rarely(step_.ends_item())) pipe_.own.release();
  }

  RAPT_INLINE Weighed weigh(StepScores& scores, OnlineSoftmax& softmax) {
    Weighed weighed;
    RAPT_UNROLLED
    for (PairSet& seen : weighed.seen) seen = PairSet::all();
    RAPT_UNROLLED
    for (int n = 0; n < step_tiles; ++n) scales_[n].scale_scores(scores.tiles[n]);
    if (rarely(!stage_.passes_full_tiles() || step_.may_hide())) {
      RAPT_UNROLLED
      for (int n = 0; n < step_tiles; ++n) {
        weighed.seen[n] = stage_.finish(scores.tiles[n], cell_of(s_, rows_, step_, n));
      }
    }
    weighed.shrinks = 0;
    const auto shrink_later = [&](const Shrinkage& shrinkage) {
      weighed.shrinkage = shrinkage;
      weighed.shrinks = 1;
    };
    softmax.weigh<step_tiles>(scores.tiles,
                              [&](const Shrinkage& by) { units_.follow(by, shrink_later); });
    RAPT_UNROLLED
    for (int n = 0; n < step_tiles; ++n) {
      stage_.drop(scores.tiles[n], cell_of(s_, rows_, step_, n));
      scales_[n].scale_weights(scores.tiles[n], weighed.seen[n]);
    }
    units_.normalise<step_tiles>(scores.tiles, shrink_later);
    return weighed;
  }

  RAPT_INLINE Weights weights_of(const StepScores& scores, const Weighed& weighed) const {
    Weights weights{decltype(Weights::packed)(scores), {}, step_};
    RAPT_UNROLLED
    for (int n = 0; n < step_tiles; ++n) weights.seen[n] = weighed.seen[n];
    return weights;
  }

  RAPT_INLINE void start_values(Output& out, const Weights& weights) const {
    pipe_.values.await();
    start_weighted(out, weights.packed, pipe_.values.matrix());
  }

  RAPT_INLINE void finish_values(Output& out, const Weights& weights) const {
    await_sums<0>(out);
    if (const auto marks = pipe_.values.marks(); rarely(weights.step.may_hide()) && marks.any()) {
      const Sequence s = s_.read_again();
      RAPT_ROLLED
      for (int n = 0; n < step_tiles; ++n) {
        restore_terms(out, n == 0 ? weights.seen[0] : weights.seen[step_tiles - 1],
                      {marks.word(n * tile_columns)}, values_of(s),
                      n == 0 ? weights.step.first[0] : weights.step.first[1]);
      }
    }
    pipe_.values.release();
  }

  /// For a warpgroup that has no rows, or an item that has no tiles. It keeps the others going.
  RAPT_INLINE void stand_by() {
    pipe_.own.release();
    for (;; step_ = pipe_.keys.await_note<Step>()) {
      pipe_.keys.release();
      if (!step_.exists()) return;
      turns_.take();
      turns_.pass();
      pipe_.values.await();
      pipe_.values.release();
      if (step_.ends_item()) return;
    }
  }

  const Sequence& s_;
  Range rows_;
  Pipeline& pipe_;
  const Turns& turns_;
  ScoreStage stage_;
  int group_;
  Step step_{};
  TileScales scales_[step_tiles];
  ValueUnits units_;
};

/// The loaders call send(pipe, n) for each of `count` items, and the consumers store(s, item, rows,
/// state) for each that was sent.
template <class Count, class Send, class Store>
RAPT_INLINE void attend_to_items(const HopperCall& both, const Count& count, const Send& send,
                                 const Store& store) {
  Arena arena;
  Pipeline pipe(arena, both.hopper);
  pipe.start();
  const auto produce = [&] { pipe.claim_items(both, count(), [&](Index n) { send(pipe, n); }); };
  const auto consume = [&] {
    const Turns turns;
    pipe.take_items([&](const Item& item) {
      const Sequence s(both.call, item.place, item.kv_head);
      const Range rows = rows_of(s, item.piece, block_rows);
      BlockState state = ForwardLoop(s, rows, pipe, turns).run();
      store(s.read_again(), item, rows, state);
    });
  };
  specialise(produce, consume);
}

RAPT_INLINE void forward(const HopperCall& both) {
  const auto send = [&](Pipeline& pipe, Index n) {
    const WorkItem item = find_work_item_of_rows(both.call, longest_first(both, n), block_rows);
    const Sequence s(both.call, item.place, item.kv_head);
    const Range rows = rows_of(s, item.piece, block_rows);
    if (rows.empty() || is_decoding(s)) return;
    send_rows_and_keys(both.hopper, pipe, s, item, rows, all_keys(), longest_sum);
  };
  const auto store = [](const Sequence& s, const Item& /*item*/, Range rows, BlockState& state) {
    store_results(s, rows, 0, state);
  };
  attend_to_items(both, [&] { return both.hopper.claims.items; }, send, store);
}

/// For sequences whose keys are split. No head has several chunks, so a note has the item's split
/// in place of its chunk.
RAPT_INLINE void decode_wide(const HopperCall& both) {
  const auto send = [&](Pipeline& pipe, Index n) {
    const auto [item, split] = find_decoding_item(both.call, wide_kernel, n);
    const Sequence s(both.call, item.place, item.kv_head);
    const SplitKeys splits(s);
    send_rows_and_keys(both.hopper, pipe, s, {item.place, item.kv_head, item.piece, split},
                       rows_of(s, item.piece, block_rows), splits.keys_of_item(split),
                       splits.size());
  };
  const auto store = [](const Sequence& s, const Item& item, Range rows, BlockState& state) {
    store_split(s, SplitKeys(s), item.chunk, rows, 0, state);
  };
  attend_to_items(both, [&] { return count_decoding_items(both.call, wide_kernel); }, send, store);
}

}  // namespace rapt::gpu
