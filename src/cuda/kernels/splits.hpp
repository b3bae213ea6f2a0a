// Where the splits of a sequence with few rows lie, and where their states are kept.
#pragma once

#include "cuda/kernels/sequence.hpp"

namespace rapt::gpu {

/// Whether the sequence belongs to the decoding kernel.
RAPT_INLINE bool is_decoding(const Sequence& s) {
  return s.rows() > 0 && s.rows() <= Splits::most_rows && !has_broken_offsets(s.call.batch);
}

class SplitKeys {
 public:
  /// A state is a row's output, then its maximum, then its sum.
  RAPT_INLINE static int state_size(const Call& call) { return call.value_size + 2; }

  /// Only the band is cut, so that a window over a long cache still spreads its work.
  RAPT_INLINE explicit SplitKeys(const Sequence& s)
      : s_(s),
        keys_(aligned(s.keys_in_band({0, s.queries}))),
        splits_(Splits::of(s.rows(), keys_.size())) {}

  RAPT_INLINE int count() const { return splits_.count; }
  RAPT_INLINE int strips() const { return splits_.strips; }
  RAPT_INLINE int pieces() const { return count() * strips(); }

  RAPT_INLINE Range keys(int split) const {
    return {keys_.begin + split * splits_.keys, keys_.begin + (split + 1) * splits_.keys};
  }

  /// Only a sequence with several splits has states.
  RAPT_INLINE Real* state(int split, int row) const {
    const Call& call = s_.call;
    const Index first = call.batch.has_packed_keys
                            ? s_.kv_head * call.state_count + s_.key_slot / Splits::keys_per_state
                            : (Index{s_.place} * call.kv_heads + s_.kv_head) * call.state_count;
    return static_cast<Real*>(call.states) + (first + (split * s_.rows() + row)) * state_size(call);
  }

 private:
  RAPT_INLINE static Range aligned(Range keys) {
    return keys.empty() ? Range{0, 0} : Range{keys.begin / widest_tile * widest_tile, keys.end};
  }

  const Sequence& s_;
  Range keys_;
  Splits splits_;
};

/// Writes what a row keeps beside its output. `row_of` finds the row in an array.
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
