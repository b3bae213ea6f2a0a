// The backward pass of a block that owns keys. Its scores are transposed, so P and dS are already
// in the registers from which the products for dV and dK take them. With dQ that makes five
// products.
#pragma once

#include "cuda/device/gradients.hpp"
#include "cuda/device/sm90/ordered_sums.hpp"

namespace rapt::gpu {

/// A consumer's part in one work item. Where dK and dV would not both fit in registers, each has
/// work items of its own, and the other's width is 0.
template <int key_width, int value_width>
class BackwardLoop {
 public:
  RAPT_INLINE BackwardLoop(const Sequence& s, Range keys, Pipeline& pipe, const TileTerms& terms,
                           OrderedSums& d_q)
      : s_(s),
        keys_(keys),
        pipe_(pipe),
        terms_(terms),
        d_q_(d_q),
        stage_(s),
        group_(warpgroup()),
        has_marked_keys_(variant::sums_queries && pipe.own.marks().any()) {}

  RAPT_INLINE void run() {
    typename LongSum<key_width>::Total parked_keys;
    typename LongSum<value_width>::Total parked_values;
    LongSum<key_width> d_k(parked_keys);
    LongSum<value_width> d_v(parked_values);
    pipe_.own_values.await();
    int room = longest_sum;
    for (Step step; (step = pipe_.keys.await_note<Step>()).exists(); room -= tile_columns) {
      if (rarely(room == 0)) {
        d_k.park();
        d_v.park();
        room = longest_sum;
      }
      if constexpr (key_width > 0) {
        differentiate(step, d_k.sums, d_v.sums);
      } else {
        sum_values_alone(step, d_v.sums);
      }
      pipe_.values.release();
      pipe_.keys.release();
    }
    pipe_.keys.release();
    pipe_.own_values.release();
    pipe_.own.release();
    d_k.gather();
    d_v.gather();
    stage_.flush_gradients();
    store_key_gradients(s_, keys_, 0, d_k.sums, d_v.sums, stage_.scale());
  }

 private:
  using Operand = Packed<variant::query_type == Element::bf16>;

  /// One step of the main loop.
  RAPT_INLINE void differentiate(const Step& step, Fragment<key_width>& d_k,
                                 Fragment<value_width>& d_v) {
    const Cell cell = cell_of(step);
    const auto terms = terms_.in_stage(pipe_.keys.stage());
    StepScores weights;
    StepScores d_scores;
    start_dot(weights, pipe_.own.matrix().from_box(group_), pipe_.keys.matrix());
    if (variant::waits_late) start_d_scores(d_scores);

    finish_scores<variant::waits_late ? 1 : 0>(weights, step);
    auto tape =
        stage_.recompute(weights.tiles[0], cell, terms, terms_.has_huge(pipe_.keys.stage()));
    Operand p;
    if (variant::waits_late) {
      pipe_.values.hold_back_waits();
    } else {
      p.pack(weights);
      start_d_scores(d_scores);
    }
    await_sums<0>(d_scores);
    stage_.differentiate(d_scores.tiles[0], cell, terms, tape, variant::sums_queries);
    if (variant::waits_late) p.pack(weights);
    const Operand d_s(d_scores);

    if constexpr (variant::sums_queries) d_q_.share(d_s);
    if constexpr (value_width > 0) start_weighted(d_v, p, pipe_.values.matrix());
    if (variant::sums_queries && d_q_.await_gradients(group_)) {
      OrderedSums::Terms terms_of_d_q;
      d_q_.start(terms_of_d_q, pipe_.own.matrix(), group_);
      start_weighted(d_k, d_s, pipe_.keys.matrix());
      await_sums<1>(terms_of_d_q);
      d_q_.hand_over(terms_of_d_q, group_);
      await_sums<0>(d_k, d_v);
    } else {
      start_weighted(d_k, d_s, pipe_.keys.matrix());
      d_q_.skip();
      await_sums<0>(d_k, d_v);
    }
    restore_values(d_v, tape.seen, step);
  }

  /// dV needs no dP.
  RAPT_INLINE void sum_values_alone(const Step& step, Fragment<value_width>& d_v) {
    const auto terms = terms_.in_stage(pipe_.keys.stage());
    StepScores weights;
    start_dot(weights, pipe_.own.matrix().from_box(group_), pipe_.keys.matrix());
    finish_scores<0>(weights, step);
    const PairSet seen =
        stage_.weigh(weights.tiles[0], cell_of(step), [&](int q) { return terms(q).exponent; });
    const Operand p(weights);
    pipe_.values.await();
    start_weighted(d_v, p, pipe_.values.matrix());
    await_sums<0>(d_v);
    restore_values(d_v, seen, step);
  }

  RAPT_INLINE Cell cell_of(const Step& step) const {
    return {s_, step.head, step.first[0], keys_.begin, step.is_partial(0)};
  }

  /// dP may run beside the score stage, unless that needs its registers.
  RAPT_INLINE void start_d_scores(StepScores& d_scores) const {
    pipe_.values.await();
    start_dot(d_scores, pipe_.own_values.matrix().from_box(group_), pipe_.values.matrix());
  }

  /// Q is scrubbed for the sake of dK, and K for that of dQ. A row that sees such a number has a dS
  /// that is not finite, or none, so only the scores need it back.
  template <int pending>
  RAPT_INLINE void finish_scores(StepScores& scores, const Step& step) {
    stage_.start(cell_of(step));
    await_sums<pending>(scores);
    const bool has_marked_queries = rarely(step.may_hide()) && pipe_.keys.marks().any();
    if (!rarely(has_marked_keys_ || has_marked_queries)) return;
    restore_products(scores.tiles[0], cell_of(step), [&](int key, int query) {
      return (has_marked_keys_ && pipe_.own.marks().has(key)) ||
             (has_marked_queries && pipe_.keys.marks().has(query));
    });
  }

  /// dP does not need dO back: the row's delta is not finite either.
  RAPT_INLINE void restore_values(Fragment<value_width>& d_v, PairSet seen,
                                  const Step& step) const {
    if (value_width == 0 || !rarely(step.may_hide()) || !pipe_.values.marks().any()) return;
    const Sequence s = s_.read_again();
    const HeadRows<variant::grad_out_type> d_out(s, s.call.grad_out, s.call.value_size, step.head,
                                                 s.query_slot);
    restore_terms(d_v, seen, pipe_.values.marks(), d_out, step.first[0]);
  }

  const Sequence& s_;
  Range keys_;
  Pipeline& pipe_;
  const TileTerms& terms_;
  OrderedSums& d_q_;
  ScoreStage stage_;
  int group_;
  bool has_marked_keys_;
};

RAPT_INLINE void key_gradients(const HopperCall& both) {
  static_assert(step_tiles == 1);
  const Call& call = both.call;
  Arena arena;
  Pipeline pipe(arena, both.hopper);
  OrderedSums d_q(arena);
  const TileTerms terms(arena);
  pipe.start();

  const auto send = [&](Index n) {
    const WorkItem item = find_work_item_of_keys(call, longest_first(both, n), block_rows);
    const Sequence s(call, item.place, item.kv_head);
    const Range keys = keys_of(s, item.piece, block_rows);
    if (!keys.empty()) send_keys_and_queries(both.hopper, pipe, terms, s, item, keys);
  };
  const auto add = [&](const Item& item) {
    pipe.own.release();
    const Sequence s(call, item.place, item.kv_head);
    d_q.add_in_turn(both.hopper.query_sums, s, keys_of(s, item.piece, block_rows));
  };
  const auto take = [&](const Item& item) {
    const Sequence s(call, item.place, item.kv_head);
    const Range keys = keys_of(s, item.piece, block_rows);
    if constexpr (!variant::has_chunks) {
      BackwardLoop<variant::key_width, variant::value_width>(s, keys, pipe, terms, d_q).run();
    } else if (item.chunk == 0) {
      BackwardLoop<variant::key_width, 0>(s, keys, pipe, terms, d_q).run();
    } else {
      BackwardLoop<0, variant::value_width>(s, keys, pipe, terms, d_q).run();
    }
  };
  const auto produce = [&] {
    if (is_loader()) {
      pipe.claim_items(both, both.hopper.claims.items, send);
    } else {
      pipe.take_items(add);
    }
  };
  specialise(produce, [&] { pipe.take_items(take); });
}

RAPT_INLINE void all_gradients(const HopperCall& both) { key_gradients(both); }

}  // namespace rapt::gpu
