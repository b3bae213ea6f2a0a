// Vector exponentials.
#pragma once

#include "cpu/kernel/simd/vector.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr double ln_2 = 0.6931471805599453094;
inline constexpr Real log2_e = 1 / ln_2;

/// Coefficient `n` of the Taylor series of 2^f.
constexpr double exp2_coefficient(int n) { return n == 0 ? 1 : exp2_coefficient(n - 1) * ln_2 / n; }

/// (2^f - 1) / f for |f| <= 1/2. The first term left out is under a quarter of Real's last bit.
template <int n = 1>
[[gnu::always_inline]] inline Vec exp2_slope(Vec f) {
  constexpr Real coefficient = exp2_coefficient(n);
  if constexpr (n == (is_single ? 7 : 13)) {
    return splat(coefficient);
  } else {
    return multiply_add(exp2_slope<n + 1>(f), f, splat(coefficient));
  }
}

/// 2^f for |f| <= 1/2, and exactly 1 at 0. In float, a minimax fit saves two terms of the series,
/// and is off by at most 1.1e-7 of the result.
[[gnu::always_inline]] inline Vec exp2_near_zero(Vec f) {
  if constexpr (!is_single) return multiply_add(exp2_slope(f), f, splat(1));
  Vec p = multiply_add(splat(0.00132647273F), f, splat(0.00967151299F));
  p = multiply_add(p, f, splat(0.0555073358F));
  p = multiply_add(p, f, splat(0.240222424F));
  p = multiply_add(p, f, splat(0.693147004F));
  return multiply_add(p, f, splat(1));
}

/// e^x for x <= 0, -inf and NaN. Callers subtract their maximum first: to fuse that with the change
/// of base would leave a residue, which overflows at large scores.
[[gnu::always_inline]] inline Vec exp(Vec x) {
  const Vec t = x * log2_e;
  return times_exp2_of_whole(exp2_near_zero(fraction_of(t)), t);
}

/// Below this size, float32's tanh is a polynomial.
inline constexpr Real small_tanh_bound = 0.625;

/// A minimax fit, which before rounding is off by at most 9e-9 of the result.
[[gnu::always_inline]] inline Vec small_tanh(Vec x) {
  const Vec square = x * x;
  Vec p = multiply_add(splat(-0.00570493378F), square, splat(0.0206390414F));
  p = multiply_add(p, square, splat(-0.0537397005F));
  p = multiply_add(p, square, splat(0.133314416F));
  p = multiply_add(p, square, splat(-0.333332807F));
  return x * multiply_add(p, square, splat(1));
}

/// Good to a few units in the last place, near zero too, where a softcap magnifies any error.
[[gnu::always_inline]] inline Vec tanh(Vec x) {
  // With m = e^(-2|x|) - 1, tanh |x| = -m / (m + 2).
  const auto from = [x](Vec m) {
    return Vec(Bits(abs(m / (m + 2))) | (Bits(x) & Bits(splat(-0.0))));
  };
  const Vec t = abs(x) * (-2 * log2_e);
  const Vec f = fraction_of(t);
  if constexpr (is_single) {
    const Vec large = from(times_exp2_of_whole(exp2_near_zero(f), t) - 1);
    return abs(x) < small_tanh_bound ? small_tanh(x) : large;
  }
  const Vec power = times_exp2_of_whole(splat(1), t);
  return from(multiply_add(power, exp2_slope(f) * f, power - 1));  // Nothing cancels.
}

}  // namespace rapt::cpu::RAPT_ISA
