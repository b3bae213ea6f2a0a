// The tanh of a soft cap.
#pragma once

#include "cuda/device/layout/pairs.hpp"
#include "cuda/device/score/exponent.hpp"

namespace rapt::gpu {

/// Most scores lie well under their cap, where a polynomial is within one unit in the last place.
/// The hardware's own tanh errs by 2^-11, which would show in the lse.
inline constexpr float small_tangent = 0.6F;

RAPT_INLINE float tanh_of_small(float x) {
  const float u = x * x;
  const float high = fma(fma(0.0156126283F, u, -0.0522118025F), u, 0.133131161F);
  return x * fma(fma(high, u, -0.333325982F), u, 1.0F);
}

/// Replaces each score by the tanh of `factor` times it. Its bits do not depend on its neighbours.
RAPT_INLINE void squash(Scores& scores, Real factor) {
  Real largest = 0;
  for_each_pair([&](Pair pair) { largest = fmax(largest, fabs(pair.in(scores) *= factor)); });
  if constexpr (!variant::fuses_exponent) {
    for_each_pair([&](Pair pair) { pair.in(scores) = tanh(pair.in(scores)); });
  } else if (rarely(any_lane(largest > small_tangent))) {
    for_each_pair([&](Pair pair) {
      Real& x = pair.in(scores);
      const float far = fma(fast_reciprocal(fast_exp2(x * (2 * log2_e)) + 1), -2.0F, 1.0F);
      x = fabs(x) > small_tangent ? far : tanh_of_small(x);
    });
  } else {
    for_each_pair([&](Pair pair) { pair.in(scores) = tanh_of_small(pair.in(scores)); });
  }
}

}  // namespace rapt::gpu
