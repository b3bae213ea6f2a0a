// The functions that a score function may call, over the whole range of float32. Each is good to a
// few units in the last place, except where it says otherwise.
#pragma once

#include "cpu/kernel/simd/math.hpp"

namespace rapt::cpu::RAPT_ISA::elementary {

inline constexpr double pi = 3.14159265358979323846;

/// The sum of coefficient(n) · x^n for n below `terms`.
template <int terms, auto coefficient, int n = 0>
[[gnu::always_inline]] inline Vec series(Vec x) {
  constexpr Real c = coefficient(n);
  if constexpr (n == terms - 1) {
    return splat(c);
  } else {
    return multiply_add(series<terms, coefficient, n + 1>(x), x, splat(c));
  }
}

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }
constexpr double alternating(int n) { return n % 2 == 0 ? 1 : -1; }

inline Vec with_sign_of(Vec x, Vec magnitude) {
  return Vec(Bits(magnitude) | (Bits(x) & Bits(splat(-0.0))));
}

/// NaN stays.
inline Vec clamp(Vec x, Real limit) {
  return -greater_of(splat(-limit), -greater_of(splat(-limit), x));
}

/// 2^(whole + fraction). The last doubling is kept apart, so that 2^127.9 is still a number.
inline Vec exp2_of_parts(Vec whole, Vec fraction) {
  const auto is_large = whole > 64;
  const Vec power = times_exp2_of_whole(exp2_near_zero(fraction), is_large ? whole - 64 : whole);
  return is_large ? power * 0x1p64F : power;
}

inline Vec exp2(Vec x) {
  const Vec t = clamp(x, 160);
  return exp2_of_parts(t - fraction_of(t), fraction_of(t));
}

/// x / ln 2, as a whole number and the rest.
struct Octaves {
  Vec whole;
  Vec fraction;

  explicit Octaves(Vec x) {
    // The first part of ln 2 is so short that its product with `whole` is exact.
    constexpr Real first = 0.693359375;
    const Vec near = clamp(x, 110);
    whole = near * log2_e - fraction_of(near * log2_e);
    fraction = multiply_add(whole, splat(first - ln_2), near - whole * first) * log2_e;
  }
};

inline Vec exp(Vec x) {
  const Octaves t(x);
  return exp2_of_parts(t.whole, t.fraction);
}

inline Vec expm1(Vec x) {
  const Octaves t(x);
  const Vec power = exp2_of_parts(t.whole, Vec{});
  const Vec small = multiply_add(power, exp2_slope(t.fraction) * t.fraction, power - 1);
  return t.whole > 64 ? exp2_of_parts(t.whole, t.fraction) : small;
}

inline Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

/// Calls combine(e, ln m), where x = 2^e · m and m is near 1.
template <class Combine>
Vec logarithm(Vec x, const Combine& combine) {
  const Bits one = Bits(splat(1));
  const Bits exponent = (Bits(x) + (one - Bits(splat(0.70710678F)))) >> fraction_bits;
  const Vec m = Vec(Bits(x) - (exponent << fraction_bits) + one);
  const Vec e = Vec(Bits(splat(rounder - exponent_bias)) + exponent) - rounder;
  // ln m = 2 artanh s.
  const Vec s = (m - 1) / (m + 1);
  const Vec usual = combine(e, s * series<5, [](int n) { return 2.0 / (2 * n + 1); }>(s * s));
  const Vec unusual = x == 0 ? splat(-infinity) : x < 0 ? splat(__builtin_nanf("")) : x;
  return x > 0 && x < infinity ? usual : unusual;
}

inline Vec log(Vec x) {
  return logarithm(x, [](Vec e, Vec rest) { return multiply_add(e, splat(ln_2), rest); });
}

inline Vec log2(Vec x) {
  return logarithm(x, [](Vec e, Vec rest) { return multiply_add(rest, splat(log2_e), e); });
}

/// The factor undoes what rounding did to the sum.
inline Vec log1p(Vec x) {
  const Vec sum = 1 + x;
  return sum == 1 || sum == infinity ? x : log(sum) * (x / (sum - 1));
}

inline Vec erf(Vec x) {
  constexpr auto taylor = [](int n) {
    return 1.1283791670955126 * alternating(n) / (factorial(n) * (2 * n + 1));  // 2 / sqrt(pi).
  };
  // Abramowitz and Stegun's formula 7.1.26, which is off by at most 1.5e-7.
  constexpr auto fitted = [](int n) {
    constexpr double a[] = {0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429};
    return a[n];
  };
  const Vec tail = series<6, fitted>(1 / multiply_add(abs(x), splat(0.3275911F), splat(1)));
  const Vec far = with_sign_of(x, 1 - tail * RAPT_ISA::exp(-(x * x)));
  return abs(x) < 1 ? x * series<11, taylor>(x * x) : far;
}

inline Vec atan(Vec x) {
  // Beyond tan(pi/8) it is measured from pi/4, and beyond tan(3 pi/8) from pi/2.
  const Vec a = abs(x);
  const auto is_middle = a > 0.41421356F;
  const auto is_far = a > 2.41421356F;
  const Vec r = (is_far      ? splat(-1)
                 : is_middle ? a - 1
                             : a) /
                (is_far      ? a
                 : is_middle ? a + 1
                             : splat(1));
  const Vec from = is_far ? splat(pi / 2) : is_middle ? splat(pi / 4) : Vec{};
  constexpr auto taylor = [](int n) { return alternating(n) / (2 * n + 1); };
  return with_sign_of(x, multiply_add(r, series<9, taylor>(r * r), from));
}

/// `values`, but with the library's answer in the lanes that the vector method cannot serve.
template <class Mask, class Exact>
Vec mended(Vec values, Mask is_unserved, const Exact& exact) {
  if (!any(is_unserved)) return values;
  for (int lane = 0; lane < lanes; ++lane) {
    if (is_unserved[lane]) values[lane] = static_cast<Real>(exact(lane));
  }
  return values;
}

/// sin(x + quarters · pi/2). Near a root far from 0, the error is up to 1e-10, not relative.
template <int quarters>
Vec sine(Vec x) {
  constexpr Real shifter = rounder - exponent_bias;
  const Vec shifted = x * static_cast<Real>(2 / pi) + shifter;
  const Vec turns = shifted - shifter;
  // The first two parts of pi/2 are so short that their products with `turns` are exact.
  constexpr Real first = 0x1.92p0;
  constexpr Real second = 0x1.fb4p-12;
  const Vec r =
      x - turns * first - turns * second - turns * static_cast<Real>(pi / 2 - first - second);

  constexpr auto of_sine = [](int n) { return alternating(n) / factorial(2 * n + 1); };
  constexpr auto of_cosine = [](int n) { return alternating(n) / factorial(2 * n); };
  const Bits quadrant = Bits(shifted) + quarters;
  const Vec y = (quadrant & 1) != 0 ? series<6, of_cosine>(r * r) : r * series<5, of_sine>(r * r);
  return mended((quadrant & 2) != 0 ? -y : y, abs(x) > 8192, [x](int lane) {
    return quarters == 0 ? __builtin_sin(x[lane]) : __builtin_cos(x[lane]);
  });
}

/// The error grows with the result's exponent, by up to a unit and a half for each step of it.
inline Vec power(Vec x, Vec y) {
  const Vec t = y * log2(abs(x));
  const Vec size = abs(y);  // fraction_of clamps large negative numbers.
  const auto is_odd = fraction_of(size * 0.5F) != 0;
  const auto is_served = abs(t) < 32 && size < 0x1p20F && (x > 0 || fraction_of(size) == 0);
  return mended(is_odd ? with_sign_of(x, exp2(t)) : exp2(t), !is_served,
                [x, y](int lane) { return __builtin_pow(x[lane], y[lane]); });
}

}  // namespace rapt::cpu::RAPT_ISA::elementary
