// A row's state over some of its keys, the one way to merge two, and what a finished row stores.
//
// States are merged from left to right. Whoever does it, a block as it goes or a kernel afterwards,
// uses the operations of this file, and so gets the same bits.
#pragma once

#include "cuda/device/layout/sequence.hpp"

namespace rapt::gpu {

/// A row's highest logit, and its sum of e^(logit - max). A row whose logits are all NaN has no
/// maximum, but its sum tells.
struct RowWeight {
  Real max;
  Real sum;
};

RAPT_INLINE RowWeight no_weight() { return {hidden(), 0}; }

/// The factors that put two states' sums on one maximum.
struct Blend {
  Real kept;
  Real added;

  RAPT_INLINE static Blend of(Real max_so_far, Real max_of_part) {
    const Real offset = offset_for(fmax(max_so_far, max_of_part));
    return {exp(max_so_far - offset), exp(max_of_part - offset)};
  }

  RAPT_INLINE Real operator()(Real so_far, Real part) const {
    return fma(so_far, kept, part * added);
  }
};

/// Merges `part` into `all`, and returns what does the same for their sums of values.
RAPT_INLINE Blend merge_weight(RowWeight& all, const RowWeight& part) {
  const Blend blend = Blend::of(all.max, part.max);
  all = {fmax(all.max, part.max), blend(all.sum, part.sum)};
  return blend;
}

/// Adds the head's sink, which is a last key that has no value. Returns what turns the row's sums
/// of values into its output, which is 0 if it saw no key.
RAPT_INLINE Real finish_row(const Sequence& s, int row, RowWeight& weight) {
  const Call& call = s.call;
  Real kept = 1;
  if (const Array& sinks = call.sinks; sinks.data != nullptr && s.health == Health::sound) {
    const char* const sink = sinks.data + s.head_of(row) * sinks.head_stride;
    kept = merge_weight(weight, {read_float(sink, sinks.type), 1}).kept;
  }
  weight.sum *= s.taint();
  const auto scale = static_cast<Real>(scale_of(call.v_scale, s.kv_head) * call.dropout_scale.wide);
  return weight.sum == 0 ? 0 : kept * scale / weight.sum;
}

/// Stores the row's lse, or its maximum and its sum. `row_of` finds the row in an array.
template <class AnyCall, class RowOf>
RAPT_INLINE void store_statistics(const AnyCall& call, const RowOf& row_of, RowWeight weight) {
  if (call.lse.data != nullptr) store<Real>(row_of(call.lse), weight.max + log(weight.sum));
  if (call.statistics.data == nullptr) return;
  char* const both = row_of(call.statistics);
  store(both, weight.max);
  store(both + call.statistics.column_stride, weight.sum);
}

RAPT_INLINE void store_statistics(const Sequence& s, int row, RowWeight weight) {
  store_statistics(s.call, [&](const Array& array) { return s.query_row(array, row); }, weight);
}

}  // namespace rapt::gpu
