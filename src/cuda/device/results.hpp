// What the forward kernels of every family have found for a block's rows, and how they store it.
#pragma once

#include "cuda/device/layout/operands.hpp"
#include "cuda/device/layout/parked.hpp"
#include "cuda/device/schedule.hpp"
#include "cuda/device/score/softmax.hpp"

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

  /// Of rows that have seen no key.
  RAPT_INLINE static BlockState empty() { return of({}, OnlineSoftmax(1)); }

  RAPT_INLINE static BlockState of(const Output& out, const OnlineSoftmax& softmax) {
    BlockState state{out, {}, {}};
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      state.weights[r] = softmax.weight(r);
      state.corrections[r] = softmax.correction(r);
    }
    return state;
  }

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

/// Merges the states that next_split() gives, in order, until is_done().
template <class NextSplit, class IsDone>
RAPT_INLINE BlockState merge_in_order(const NextSplit& next_split, const IsDone& is_done) {
  Parked<BlockState::size> earlier;
  for (bool is_first = true;; is_first = false) {
    BlockState state = next_split();
    if (!is_first) state.follow([&](int n) { return earlier[n]; });
    if (is_done()) return state;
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

RAPT_INLINE void store_states(const Sequence& s, const SplitKeys& splits, int split, Range rows,
                              int chunk, const BlockState& state) {
  const int channels = s.call.value_size;
  for_each_result_row(rows, [&](int r, int row) {
    Real* const to = splits.state(split, row);
    store_row<sum_type>(state.out, r, 1, reinterpret_cast<char*>(to), sizeof(Real),
                        chunk * variant::value_chunk, channels);
    if (chunk != 0 || !leads_its_rows()) return;
    to[channels] = state.weights[r].max;
    to[channels + 1] = state.weights[r].sum;
  });
}

/// Ends a work item of decoding, which has taken one split, or all if the sequence has no states.
RAPT_INLINE void store_split(const Sequence& s, const SplitKeys& splits, int split, Range rows,
                             int chunk, BlockState& state) {
  // A result must round alike whether or not it passes through the workspace.
  state.apply_corrections();
  if (splits.first_state() >= 0) {
    store_states(s, splits, split, rows, chunk, state);
  } else {
    store_results(s, rows, chunk, state);
  }
}

}  // namespace rapt::gpu
