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

RAPT_INLINE bool is_huge(Real offset) { return fabs(offset) >= huge_offset; }

/// Where the exponent is fused, the factor is held as its binary logarithm, and includes the offset
/// unless that is huge.
RAPT_INLINE Exponent<Real> fused_exponent(Real offset, Real log_factor) {
  return {offset, is_huge(offset) ? log_factor : fma(-offset, Real{log2_e}, log_factor)};
}

/// For a maximum that is not huge.
RAPT_INLINE Exponent<Real> ordinary_exponent_of(Real max) {
  return {max, variant::fuses_exponent ? fma(-max, Real{log2_e}, Real{0}) : 1};
}

RAPT_INLINE Exponent<Real> exponent_of(Real max) {
  return variant::fuses_exponent ? fused_exponent(max, 0) : Exponent<Real>{max, 1};
}

RAPT_INLINE Exponent<Real> exponent_of(Real max, Real sum) {
  return variant::fuses_exponent ? fused_exponent(max, -log2(sum)) : Exponent<Real>{max, 1 / sum};
}

}  // namespace rapt::gpu
