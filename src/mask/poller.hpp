#pragma once

#include "base/index.hpp"
#include "base/interrupt.hpp"

namespace rapt::mask {

/// Lets a loop of small steps be interrupted, without reading the clock at each.
class Poller {
 public:
  /// A step is about the work of judging a block. Throws Interrupted.
  void count(Index steps = 1) {
    steps_ += steps;
    if (steps_ < 64) return;
    steps_ = 0;
    if (is_interrupted()) throw Interrupted();
  }

 private:
  Index steps_ = 0;
};

}  // namespace rapt::mask
