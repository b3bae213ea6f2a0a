// The gradients of biases and tables, to whose elements many threads may add. They are float sums
// in any order, unless the variant has exact sums, for which the kernel runs twice.
#pragma once

#include "cuda/device/score/function.hpp"
#include "cuda/device/utility/exact_sum.hpp"

namespace rapt::gpu {

/// What terms of type T are summed in.
template <class T, bool is_exact = variant::has_exact_sums>
struct SumOf {
  using Type = T;
};

template <class T>
struct SumOf<T, true> {
  using Type = ExactSum;
};

template <class T>
RAPT_INLINE void add_to_sum(void* to, T term, bool finds_exponents) {
  auto* const sum = static_cast<typename SumOf<T>::Type*>(to);
  if constexpr (!variant::has_exact_sums) {
    add_atomically(sum, term);
  } else if (finds_exponents) {
    exact::raise_exponent(*sum, term);
  } else {
    exact::add(*sum, term);
  }
}

/// Gives a visible pair's gradient to each bias that wants it. The host has zeroed the gradients,
/// and made those whose elements several pairs share float32 or float64.
template <class Cell, class Pair>
RAPT_INLINE void add_to_biases(const Attention& call, Real gradient, const Cell& cell, Pair pair) {
  RAPT_UNROLLED
  for (int n = 0; n < variant::biases; ++n) {
    const Element type = type_in(variant::bias_gradient_types, n);
    if (type == Element::boolean) continue;  // This bias's gradient is not wanted.
    char* const entry = cell.element(call.grad_biases[n], pair);
    if (size_of(type) == 2 || (call.shared_biases >> n & 1) == 0) {
      write_float(entry, type, gradient);
    } else if (type == Element::f32) {
      add_to_sum(entry, static_cast<float>(gradient), call.finds_exponents);
    } else {
      add_to_sum(entry, static_cast<double>(gradient), call.finds_exponents);
    }
  }
}

/// A thread's terms for the gradients of tables. Neighbouring pairs often read one entry, such as a
/// head's slope or a far bucket, so a read's terms are summed here until its entry changes.
class TableSums {
 public:
  RAPT_INLINE explicit TableSums(const Attention& call) : finds_exponents_(call.finds_exponents) {}

  /// For the function's nth read.
  template <int n>
  RAPT_INLINE void add(const Entry& entry, double term) {
    if (entry.is_faulty() || term == 0) return;
    Pending& own = pending_[n % most_reads];
    if (own.to != entry.gradient<Sum>()) {
      flush(own);
      own = {entry.gradient<Sum>(), 0};
    }
    own.sum += term;
  }

  RAPT_INLINE void flush() const {
    RAPT_UNROLLED
    for (const Pending& each : pending_) flush(each);
  }

 private:
  using Sum = SumOf<double>::Type;

  /// Further reads share these registers.
  static constexpr int most_reads = 4;

  struct Pending {
    Sum* to = nullptr;
    double sum = 0;
  };

  RAPT_INLINE void flush(const Pending& pending) const {
    if (pending.to != nullptr) add_to_sum(pending.to, pending.sum, finds_exponents_);
  }

  Pending pending_[most_reads];
  bool finds_exponents_;
};

}  // namespace rapt::gpu
