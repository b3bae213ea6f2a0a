#pragma once

#include "cuda/device/layout/fragment.hpp"
#include "cuda/device/layout/sequence.hpp"

namespace rapt::gpu {

/// Softmax over keys that arrive tile by tile. For each row it keeps the highest score so far, and
/// this thread's part of the sum of e^(score - max).
class OnlineSoftmax {
 public:
  /// A sink is a key that came first and has no value.
  RAPT_INLINE OnlineSoftmax(const Sequence& s, Range rows, bool is_first_split) {
    const Array& sinks = s.call.sinks;
    const bool has_sink = sinks.data != nullptr && is_first_split && s.health == Health::sound;
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      const int head = s.head_of(rows.begin + row_offset(r));
      max_[r] = has_sink ? read_float(sinks.data + head * sinks.head_stride, sinks.type) : hidden();
      sum_[r] = lane() % 4 == 0 ? exponential(max_[r] - offset_for(max_[r])) * s.taint() : 0;
    }
  }

  /// Turns scores into weights, and shrinks `out` as all earlier weights have shrunk.
  template <int channels>
  RAPT_INLINE void weigh(Scores& scores, Fragment<channels>& out) {
    Real shrink[held_rows];
    bool has_risen = false;
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      Real top = max_[r];
      RAPT_UNROLLED
      for (int c = 0; c < Scores::held_columns; ++c) top = fmax(top, scores.at(r, c));
      top = max_of_quad(top);
      shrink[r] = top == max_[r] ? 1 : exponential(max_[r] - top);
      has_risen = has_risen || top != max_[r];
      max_[r] = top;
    }
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      Real added = 0;
      RAPT_UNROLLED
      for (int c = 0; c < Scores::held_columns; ++c) {
        scores.at(r, c) = exponential(scores.at(r, c) - offset_for(max_[r]));
        added += scores.at(r, c);
      }
      sum_[r] = fma(sum_[r], shrink[r], added);
    }
    // Rare after the first tiles. The branch also keeps the compiler from starting the next product
    // before the sums are done, which would cost more registers than there are.
    if (ballot(has_risen) != 0) {
      RAPT_UNROLLED
      for (int r = 0; r < held_rows; ++r) out.scale_row(r, shrink[r]);
    }
  }

  RAPT_INLINE Real max(int r) const { return max_[r]; }
  RAPT_INLINE Real sum(int r) const { return sum_of_quad(sum_[r]); }

 private:
  Real max_[held_rows];
  Real sum_[held_rows];
};

}  // namespace rapt::gpu
