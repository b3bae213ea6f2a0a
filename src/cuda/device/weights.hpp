// The probabilities that attention would multiply V by: stored for chosen rows, or summed for each
// key. Both have no values, and write each element once.
#pragma once

#include "cuda/device/main_loop.hpp"

namespace rapt::gpu {

/// The rows of q that a Sequence with a chosen head has.
class ChosenQueries {
 public:
  static constexpr Element type = variant::query_type;

  const Array& array;
  const int& channels;

  RAPT_INLINE explicit ChosenQueries(const Sequence& s)
      : array(s.call.q), channels(s.call.key_size), s_(s) {}

  RAPT_INLINE static int locate(int row) { return row; }
  RAPT_INLINE char* operator[](int row) const { return s_.query_row(array, row); }

 private:
  const Sequence& s_;
};

/// A block's rows of `out`, which it writes from left to right.
class WeightRows {
 public:
  RAPT_INLINE WeightRows(const Sequence& s, int place_of_head, Range rows) : s_(s) {
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      const int row = rows.begin + row_offset(r);
      starts_[r] = row < rows.end ? s.element(s.call.out, place_of_head, s.call.chosen.places[row])
                                  : nullptr;
    }
  }

  RAPT_INLINE void store_next(const Scores& weights) {
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      if (starts_[r] == nullptr) continue;
      store_row<variant::result_type>(weights, r, s_.taint(), starts_[r], s_.call.out.column_stride,
                                      written_, s_.keys);
    }
    written_ += tile_columns;
  }

  /// Gives zeros to the hidden tiles before `key`, which spares `out` a pass of its own.
  RAPT_INLINE void skip_to(int key) {
    while (written_ < key) store_next({});
  }

 private:
  const Sequence& s_;
  char* starts_[held_rows];
  int written_ = 0;
};

/// A block owns chosen rows of one chosen head, and visits the keys twice: for each row's maximum
/// and sum, and then for its weights. Logits could not wait in an `out` of 16 bits.
RAPT_INLINE void chosen_weights(const Call& call) {
  const Index line = block_number(call) / call.grid.slots;
  const auto place_of_head = static_cast<int>(line % call.chosen.head_count);
  const int head = call.chosen.heads[place_of_head];
  const Sequence s(call, static_cast<int>(line / call.chosen.head_count), call.group.quotient(head),
                   head);
  const Range rows = rows_of(s, static_cast<int>(block_number(call) % call.grid.slots), block_rows);
  const ChosenQueries queries(s);
  ScoreStage stage(s);

  RowWeight weights[held_rows];
  RAPT_UNROLLED
  for (RowWeight& weight : weights) weight = no_weight();
  for (KeyLoop<ChosenQueries> loop(s, Arena{}, queries, rows, all_keys(), stage);
       !loop.is_done();) {
    OnlineSoftmax softmax(stage.unit());
    const int end = (loop.next_key() / longest_sum + 1) * longest_sum;
    loop.run(end, [&](Scores& scores, const Cell& cell, const auto& /*tiles*/) {
      Fragment<0> no_output{};
      stage.finish(scores, cell);
      softmax.weigh(scores, no_output);
    });
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) merge_weight(weights[r], softmax.weight(r));
  }
  Exponent<Real> exponents[held_rows];
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    finish_row(s, rows.begin + row_offset(r), weights[r]);
    exponents[r] = exponent_of(weights[r].max, weights[r].sum / value_of(call.dropout_scale));
  }
  sync_block();

  WeightRows out(s, place_of_head, rows);
  KeyLoop<ChosenQueries> loop(s, Arena{}, queries, rows, all_keys(), stage);
  loop.run(s.keys, [&](Scores& scores, const Cell& cell, const auto& /*tiles*/) {
    stage.weigh(scores, cell, [&](int r) { return exponents[r]; });
    out.skip_to(cell.first_key);
    out.store_next(scores);
  });
  out.skip_to(s.keys);
}

/// dV for a dO of ones, which needs no product. A forward pass has left the terms of each row.
RAPT_INLINE void key_weights(const Call& call) {
  const WorkItem item = find_work_item_of_keys(call, block_number(call), block_rows);
  const Sequence s(call, item.place, item.kv_head);
  const Range keys = keys_of(s, item.piece, block_rows);
  ScoreStage stage(s);
  Real recent[held_rows] = {};
  Real totals[held_rows] = {};
  const auto add = [&](Scores& scores, const Cell& cell, const auto& tiles) {
    stage.weigh(scores, cell, [&](int q) { return tiles.terms(column_offset(q)).exponent; });
    Real added[held_rows] = {};
    Scores::for_each([&](int r, int c) { added[r] += scores.at(r, c); });
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) recent[r] += added[r];
  };
  query_loop(s, Arena{}, keys, stage, add, [&] {
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      totals[r] += recent[r];
      recent[r] = 0;
    }
  });
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    const Real total =
        sum_over_row(totals[r] + recent[r]) * value_of(call.dropout_scale) * s.taint();
    const int key = keys.begin + row_offset(r);
    if (key < keys.end && leads_its_rows()) {
      write_float(s.element(call.out, s.kv_head, key), call.out.type, total);
    }
  }
}

}  // namespace rapt::gpu
