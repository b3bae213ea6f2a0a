// Where the splits of a sequence with few rows lie, and where their states are kept.
#pragma once

#include "cuda/device/layout/sequence.hpp"

namespace rapt::gpu {

/// Whether the sequence belongs to the decoding kernel.
RAPT_INLINE bool is_decoding(const Sequence& s) {
  return s.rows() > 0 && s.rows() <= Splits::most_rows && !has_broken_offsets(s.call.batch);
}

class SplitKeys {
 public:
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
    return static_cast<Real*>(call.states) +
           (first + (split * s_.rows() + row)) * Splits::state_size(call.value_size);
  }

 private:
  RAPT_INLINE static Range aligned(Range keys) {
    return keys.empty() ? Range{0, 0} : Range{keys.begin / widest_tile * widest_tile, keys.end};
  }

  const Sequence& s_;
  Range keys_;
  Splits splits_;
};

}  // namespace rapt::gpu
