// What a row keeps beside its output: its lse, or its maximum and its sum.
#pragma once

#include "cuda/device/layout/sequence.hpp"

namespace rapt::gpu {

/// `row_of` finds the row in an array.
template <class AnyCall, class RowOf>
RAPT_INLINE void store_statistics(const AnyCall& call, const RowOf& row_of, Real max, Real sum) {
  if (call.lse.data != nullptr) store<Real>(row_of(call.lse), max + log(sum));
  if (call.statistics.data == nullptr) return;
  char* const both = row_of(call.statistics);
  store(both, max);
  store(both + call.statistics.column_stride, sum);
}

RAPT_INLINE void store_statistics(const Sequence& s, int row, Real max, Real sum) {
  store_statistics(s.call, [&](const Array& array) { return s.query_row(array, row); }, max, sum);
}

}  // namespace rapt::gpu
