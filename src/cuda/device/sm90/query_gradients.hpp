// dQ by a kernel of its own, with three products, for calls whose blocks of keys cannot add to it
// in turn. The warpgroups never wait for each other, so one's products run beside another's scores.
#pragma once

#include "cuda/device/gradients.hpp"
#include "cuda/device/sm90/key_steps.hpp"

namespace rapt::gpu {

/// The main loop. It leaves the pipeline at the next item.
RAPT_INLINE void sum_over_keys(const Sequence& s, Range rows, Pipeline& pipe) {
  static_assert(step_tiles == 1);
  const int group = warpgroup();
  const HeldTerms<> terms(s, rows);
  ScoreStage stage(s);
  stage.start(cell_of(s, rows, {}, 0));
  LongSum<variant::key_width>::Total parked;
  LongSum<variant::key_width> d_q(parked);
  pipe.own_values.await();
  for (Step step; (step = pipe.keys.await_note<Step>()).exists();) {
    const Cell cell = cell_of(s, rows, step, 0);
    StepScores weights;
    StepScores d_scores;
    start_dot(weights, pipe.own.matrix().from_box(group), pipe.keys.matrix());
    pipe.values.await();
    start_dot(d_scores, pipe.own_values.matrix().from_box(group), pipe.values.matrix());

    await_sums<1>(weights);
    if (const auto marks = pipe.keys.marks(); rarely(step.may_hide()) && marks.any()) {
      restore_products(weights.tiles[0], cell,
                       [&](int /*row*/, int key) { return marks.has(key); });
    }
    auto tape = stage.recompute(weights.tiles[0], cell, terms, terms.has_huge());
    pipe.values.hold_back_waits();
    await_sums<0>(d_scores);
    pipe.values.release();
    stage.differentiate(d_scores.tiles[0], cell, terms, tape, true);

    const Packed<variant::query_type == Element::bf16> packed(d_scores);
    start_weighted(d_q.sums, packed, pipe.keys.matrix());
    await_sums<0>(d_q.sums);
    if (step.ends_item()) break;
    pipe.keys.release();
    if (rarely(step.ends_sum())) d_q.park();
  }
  pipe.keys.release();
  pipe.own_values.release();
  pipe.own.release();
  d_q.gather();
  stage.flush_gradients();
  store_query_gradients(s, rows, 0, d_q.sums, stage.scale());
}

RAPT_INLINE void query_gradients(const HopperCall& both) {
  Arena arena;
  Pipeline pipe(arena, both.hopper);
  pipe.start();
  const auto send = [&](Index n) {
    const WorkItem item = find_work_item_of_rows(both.call, longest_first(both, n), block_rows);
    const Sequence s(both.call, item.place, item.kv_head);
    const Range rows = rows_of(s, item.piece, block_rows);
    if (!rows.empty())
      send_rows_and_keys(both.hopper, pipe, s, item, rows, all_keys(), longest_sum);
  };
  const auto take = [&](const Item& item) {
    const Sequence s(both.call, item.place, item.kv_head);
    sum_over_keys(s, rows_of(s, item.piece, block_rows), pipe);
  };
  specialise([&] { pipe.claim_items(both, both.hopper.claims.items, send); },
             [&] { pipe.take_items(take); });
}

}  // namespace rapt::gpu
