// The exponential of softmax, in both passes.
//
// Where weights are rounded to 16 bits anyway, it is fused: the scale, log2(e), the row's offset
// and its normaliser all go into one multiply-add before a power of 2. That rounds the offset apart
// from the logit, which is harmless only while the offset is small. So a row with a huge one has it
// subtracted first, in a branch that ordinary rows never take.
#pragma once

#include "cuda/device/utility/basics.hpp"
#include "portable/calls.hpp"

namespace rapt::gpu {

inline constexpr float log2_e = 1.44269504F;

/// Below this, the fused form errs by less than 2^-13 of a weight.
inline constexpr float huge_offset = 1024;

/// The factor is held as its binary logarithm where the exponent is fused.
RAPT_INLINE Exponent<Real> exponent_of(Real max) { return {max, variant::fuses_exponent ? 0 : 1}; }
RAPT_INLINE Exponent<Real> exponent_of(Real max, Real sum) {
  return {max, variant::fuses_exponent ? -log2(sum) : 1 / sum};
}

}  // namespace rapt::gpu
