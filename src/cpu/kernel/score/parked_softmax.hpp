#pragma once

#include "cpu/kernel/loops/long_sums.hpp"
#include "cpu/kernel/score/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The two parts of a strip's weighted sums of values, column by column.
struct OutputSums {
  PerRow* recent = nullptr;
  PerRow* parked = nullptr;
  int channels = 0;
};

/// The parked part of a strip's OnlineSoftmax. It and the parked outputs keep the maximum that they
/// were parked under, so a tile rescales only the recent parts.
class ParkedSoftmax {
 public:
  void start() { tally_ = {}; }

  void before_tile(OnlineSoftmax& recent, int vectors, OutputSums outputs = {}) {
    tally_.count(terms_per_parking, [&] { settle(recent, vectors, outputs, false); });
  }

  /// Leaves the whole sums in the recent parts.
  void finish(OnlineSoftmax& recent, int vectors, OutputSums outputs = {}) {
    if (tally_.has_parked) settle(recent, vectors, outputs, true);
  }

 private:
  [[gnu::noinline]] void settle(OnlineSoftmax& softmax, int vectors, OutputSums outputs,
                                bool is_last) {
    const bool has_parked = tally_.has_parked;
    for (int v = 0; v < vectors; ++v) {
      // Under a maximum that creeps up, the roundings of factors near 1 would compound. So such a
      // factor is split into 1 and a change, which is one more term of the sum.
      const Vec gap = has_parked ? max_[v] - offset_for(softmax.max[v]) : Vec{};
      const Vec power = gap * log2_e;
      const Mask is_near = power >= splat(-0.5);
      const Vec factor = is_near ? splat(1) : exp(gap);
      const Vec change = is_near ? exp2_slope(power) * power : Vec{};
      const auto settle_one = [=](Vec& parked, Vec& recent) {
        const Vec old = has_parked ? parked : Vec{};
        Vec rest = multiply_add(old, change, recent);
        const Vec held = parked = park(old * factor, rest);
        recent = is_last ? held + rest : rest;
      };
      settle_one(sum_[v], softmax.sum[v]);
      for (int c = 0; c < outputs.channels; ++c) {
        settle_one(outputs.parked[c][v], outputs.recent[c][v]);
      }
      max_[v] = softmax.max[v];
    }
  }

  PerRow max_;
  PerRow sum_;
  Tally tally_;
};

}  // namespace rapt::cpu::RAPT_ISA
