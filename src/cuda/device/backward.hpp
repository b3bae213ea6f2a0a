// The backward pass, as two kernels that each recompute the weights. One owns rows and sums dQ over
// the keys; the other owns keys and sums dK and dV over the rows. That makes seven products where
// five would do, but no block adds to another's sums, so their bits never vary.
//
// Given operands and a score stage that carry tangents, the same kernels sum the gradients'
// tangents.
#pragma once

#include "cuda/device/gradients.hpp"
#include "cuda/device/main_loop.hpp"

namespace rapt::gpu {

template <class From = Operands, class Stage = ScoreStage>
RAPT_INLINE void query_gradients(const Call& call) {
  const WorkItem item = find_work_item_of_rows(call, block_number(call), block_rows);
  const Sequence s(call, item.place, item.kv_head);
  const Range rows = rows_of(s, item.piece, block_rows);
  if (rows.empty()) return;

  Arena arena;
  const auto queries = From::queries(s);
  const auto grad_out = From::grad_out(s);
  const auto d_out = own_rows<variant::value_width>(arena, grad_out, rows);
  const HeldTerms<From> terms(s, rows);
  Stage stage(s);
  LongSum<variant::key_chunk>::Total parked;
  LongSum<variant::key_chunk> d_q(parked);
  const auto add = [&](auto& weights, const Cell& cell, const auto& tiles) {
    auto d_scores = dot(d_out, tiles.values());
    auto tape = stage.recompute(weights, cell, terms, terms.has_huge());
    stage.differentiate(d_scores, cell, terms, tape, item.chunk == 0);
    add_weighted(d_q.sums, d_scores, tape.seen, tiles.keys(), item.chunk);
  };
  for (KeyLoop<decltype(From::queries(s)), From> loop(s, arena, queries, rows, all_keys(), stage);;
       d_q.park()) {
    loop.run(loop.next_key() + longest_sum, add);
    if (loop.is_done()) break;
  }
  d_q.gather();
  stage.flush_gradients();
  store_query_gradients(s, rows, item.chunk, d_q.sums, stage.scale());
}

template <class From = Operands, class Stage = ScoreStage>
RAPT_INLINE void key_gradients(const Call& call) {
  const WorkItem item = find_work_item_of_keys(call, block_number(call), block_rows);
  const Sequence s(call, item.place, item.kv_head);
  const Range keys = keys_of(s, item.piece, block_rows);
  if (keys.empty()) return;

  Arena arena;
  const auto own_values = From::values(s);
  const auto v = own_rows<variant::value_width>(arena, own_values, keys);
  Stage stage(s);
  LongSum<variant::key_chunk>::Total parked_keys;
  LongSum<variant::value_chunk>::Total parked_values;
  LongSum<variant::key_chunk> d_k(parked_keys);
  LongSum<variant::value_chunk> d_v(parked_values);
  const auto add = [&](auto& weights, const Cell& cell, const auto& tiles) {
    auto d_scores = dot(v, tiles.values());
    const auto terms_at = [&](int q) { return tiles.terms(column_offset(q)); };
    const bool has_huge = any_huge_in_tile([&](int column) { return tiles.terms(column); });
    auto tape = stage.recompute(weights, cell, terms_at, has_huge);
    stage.differentiate(d_scores, cell, terms_at, tape, false);
    add_weighted(d_v.sums, weights, tape.seen, tiles.values(), item.chunk);
    add_weighted(d_k.sums, d_scores, tape.seen, tiles.keys(), item.chunk);
  };
  query_loop<From>(s, arena, keys, stage, add, [&] {
    d_k.park();
    d_v.park();
  });
  d_k.gather();
  d_v.gather();
  store_key_gradients(s, keys, item.chunk, d_k.sums, d_v.sums, stage.scale());
}

}  // namespace rapt::gpu
