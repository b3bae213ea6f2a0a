// The probabilities that attention would multiply V by: stored for chosen rows, or summed for each
// key. Both have no values, and write each element once.
#pragma once

#include "cuda/device/main_loop.hpp"
#include "cuda/device/score/softmax.hpp"

namespace rapt::gpu {

/// The rows of q that a Sequence with a chosen head has.
class ChosenQueries {
 public:
  static constexpr Element type = variant::query_type;
  static constexpr bool is_evenly_spaced = false;

  const Array& array;
  const int& channels;

  RAPT_INLINE explicit ChosenQueries(const Sequence& s)
      : array(s.call.q), channels(s.call.key_size), s_(s) {}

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

/// A block owns chosen rows of one chosen head, and meets the keys twice: for each row's maximum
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

  OnlineSoftmax softmax(s, rows, true);
  meet_keys(s, Arena{}, queries, rows, all_keys(), stage,
            [&](Scores& scores, const Cell& cell, const auto& /*tiles*/) {
              Fragment<0> no_output{};
              stage.finish(scores, cell);
              softmax.weigh(scores, no_output);
            });
  RowTerms<Real> terms[held_rows]{};
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    terms[r].offset = offset_for(softmax.max(r));
    terms[r].normaliser = value_of(call.dropout_scale) / softmax.sum(r);
  }
  sync_block();

  WeightRows out(s, place_of_head, rows);
  meet_keys(s, Arena{}, queries, rows, all_keys(), stage,
            [&](Scores& scores, const Cell& cell, const auto& /*tiles*/) {
              stage.weigh(scores, cell, [&](int r) { return terms[r]; });
              out.skip_to(cell.first_key);
              out.store_next(scores);
            });
  out.skip_to(s.keys);
}

/// dV for a dO of ones, which needs no product. A forward pass has left the terms of each row.
RAPT_INLINE void key_weights(const Call& call) {
  const WorkItem item = find_work_item_of_keys(call);
  const Sequence s(call, item.place, item.kv_head);
  const Range keys = keys_of(s, item);
  ScoreStage stage(s);
  Real totals[held_rows] = {};
  meet_queries(s, Arena{}, keys, stage, [&](Scores& scores, const Cell& cell, const auto& tiles) {
    stage.weigh(scores, cell, [&](int c) { return tiles.terms(column_offset(c)); });
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) totals[r] += scores.sum_of_row(r);
  });
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    const Real total = sum_of_quad(totals[r]) * value_of(call.dropout_scale) * s.taint();
    const int key = keys.begin + row_offset(r);
    if (key < keys.end && lane() % 4 == 0) {
      write_float(s.element(call.out, s.kv_head, key), call.out.type, total);
    }
  }
}

}  // namespace rapt::gpu
