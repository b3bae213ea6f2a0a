// The second level of a long sum. The family has included its layout.
#pragma once

#include "cuda/device/utility/basics.hpp"

namespace rapt::gpu {

/// A thread's numbers in local memory. The main loop has no register to spare for them, and only a
/// sum of more than `longest_sum` terms touches them.
template <int count>
class Parked {
 public:
  RAPT_INLINE Real& operator[](int n) { return numbers_[n + opaque_zero()]; }

 private:
  Real numbers_[greater(count, 1)];
};

/// Sums in registers, and the total of those that have been parked.
template <int channels>
class LongSum {
  using Sums = Fragment<channels>;

 public:
  Sums sums{};

  /// Moves `sums` to the total.
  RAPT_INLINE void park() {
    gather();
    Sums::for_each([&](int r, int c) { (*total_)[r * Sums::held_columns + c] = sums.at(r, c); });
    sums = {};
    has_parked_ = true;
  }

  /// Adds the total to `sums`.
  RAPT_INLINE void gather() {
    if (!has_parked_) return;
    Sums::for_each([&](int r, int c) { sums.at(r, c) += (*total_)[r * Sums::held_columns + c]; });
  }

  using Total = Parked<held_rows * Sums::held_columns>;

  /// The total is an object apart, or the compiler would keep the sums in memory with it.
  RAPT_INLINE explicit LongSum(Total& total) : total_(&total) {}

 private:
  Total* total_;
  bool has_parked_ = false;
};

}  // namespace rapt::gpu
