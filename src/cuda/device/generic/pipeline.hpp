// Operands stay where they are until a product needs them, so this pipeline only remembers places.
#pragma once

#include "cuda/device/layout/operands.hpp"

namespace rapt::gpu {

template <class Rows>
struct Operand {
  const Rows* rows;
  Span span;
};

/// Each product has all of shared memory to itself, so there is nothing to hand out.
struct Arena {
  Shared free = 0;
};

template <int width, class Rows>
using OwnRows = Operand<Rows>;

template <int width, class Rows>
RAPT_INLINE OwnRows<width, Rows> own_rows(Arena& /*arena*/, const Rows& from, Range rows) {
  return {&from, {rows.begin, rows.end}};
}

/// Tiles of two arrays, K and V or else Q and dO.
template <class Rows, class ValueRows = Rows, bool holds_keys = true, bool holds_values = true>
class Pipeline {
 public:
  struct Source {
    const Rows* keys;
    const ValueRows* values;
    Span span;
    const RowTerms<Real>* terms;
  };

  RAPT_INLINE static Source locate(const Rows& keys, const ValueRows& values, const Span& span,
                                   const RowTerms<Real>* terms = nullptr) {
    return {&keys, &values, span, terms};
  }

  RAPT_INLINE explicit Pipeline(Arena& /*arena*/) {}

  RAPT_INLINE void request(const Source& tile) { requested_ = tile.span; }

  /// The tiles of one loop lie in the same arrays.
  RAPT_INLINE void advance(const Source& next, bool /*has_next*/) {
    current_ = {next.keys, next.values, requested_, next.terms};
    requested_ = next.span;
  }

  RAPT_INLINE void follow(const Source& next, bool has_next) { advance(next, has_next); }

  RAPT_INLINE static void finish() {}

  RAPT_INLINE Operand<Rows> keys() const { return {current_.keys, current_.span}; }
  RAPT_INLINE Operand<ValueRows> values() const { return {current_.values, current_.span}; }
  RAPT_INLINE RowTerms<Real> terms(int column) const {
    return current_.terms[current_.span.row(column)];
  }

 private:
  Span requested_{};
  Source current_{};
};

}  // namespace rapt::gpu
