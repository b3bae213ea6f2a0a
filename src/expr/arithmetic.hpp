// The operations of op.hpp for which C++ has no operator, or one that is not always defined.
// Kernels may include this header: its functions are always inlined, and call nothing in std::.
#pragma once

#include <cstdint>

#include "rapt/dtype.hpp"

namespace rapt::expr::arithmetic {

using Integer = std::int64_t;
using Bits = std::uint64_t;

inline constexpr Integer lowest = INT64_MIN;
inline constexpr Integer highest = INT64_MAX;

[[gnu::always_inline]] inline Integer add(Integer a, Integer b) {
  return static_cast<Integer>(static_cast<Bits>(a) + static_cast<Bits>(b));
}

[[gnu::always_inline]] inline Integer subtract(Integer a, Integer b) {
  return static_cast<Integer>(static_cast<Bits>(a) - static_cast<Bits>(b));
}

[[gnu::always_inline]] inline Integer multiply(Integer a, Integer b) {
  return static_cast<Integer>(static_cast<Bits>(a) * static_cast<Bits>(b));
}

[[gnu::always_inline]] inline Integer negate(Integer a) { return subtract(0, a); }

[[gnu::always_inline]] inline Integer abs(Integer a) { return a < 0 ? negate(a) : a; }

/// A divisor of 0 gives 0. The fault is the caller's to note.
[[gnu::always_inline]] inline Integer floor_divide(Integer a, Integer b) {
  if (b == 0) return 0;
  if (b == -1) return negate(a);  // The hardware traps on lowest / -1.
  return a / b - static_cast<Integer>(a % b != 0 && (a < 0) != (b < 0));
}

/// A divisor of 0 gives 0. The fault is the caller's to note.
[[gnu::always_inline]] inline Integer remainder(Integer a, Integer b) {
  if (b == 0 || b == -1) return 0;
  const Integer rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

[[gnu::always_inline]] inline Integer shift_left(Integer a, Integer count) {
  return static_cast<Bits>(count) < 64 ? static_cast<Integer>(static_cast<Bits>(a) << count) : 0;
}

[[gnu::always_inline]] inline Integer shift_right(Integer a, Integer count) {
  return a >> (static_cast<Bits>(count) < 64 ? count : 63);
}

[[gnu::always_inline]] inline Integer power(Integer base, Integer exponent) {
  if (exponent < 0) {
    if (base != 1 && base != -1) return 0;
    return (exponent & 1) != 0 ? base : 1;
  }
  Integer product = 1;
  for (; exponent != 0; exponent >>= 1, base = multiply(base, base)) {
    if ((exponent & 1) != 0) product = multiply(product, base);
  }
  return product;
}

/// What remains of `a` in an integer type or a bool.
[[gnu::always_inline]] inline Integer narrow(Integer a, DType dtype) {
  switch (dtype) {
    case DType::boolean: return static_cast<Integer>(a != 0);
    case DType::i8: return static_cast<std::int8_t>(a);
    case DType::i16: return static_cast<std::int16_t>(a);
    case DType::i32: return static_cast<std::int32_t>(a);
    case DType::u8: return static_cast<std::uint8_t>(a);
    case DType::u16: return static_cast<std::uint16_t>(a);
    case DType::u32: return static_cast<std::uint32_t>(a);
    default: return a;
  }
}

[[gnu::always_inline]] inline Integer truncate(double x) {
  return x >= -0x1p63 && x < 0x1p63 ? static_cast<Integer>(x) : lowest;
}

/// The nearest value of a float type. As in PyTorch, the 16-bit types are reached through float32.
[[gnu::always_inline]] inline double round_to(double x, DType dtype) {
  switch (dtype) {
    case DType::f16: return static_cast<float>(Float16::from(static_cast<float>(x)));
    case DType::bf16: return static_cast<float>(BFloat16::from(static_cast<float>(x)));
    case DType::f32: return static_cast<float>(x);
    default: return x;
  }
}

[[gnu::always_inline]] inline double to_float(Integer a, DType dtype) {
  // By way of a double, a large integer would be rounded twice.
  return dtype == DType::f64 ? static_cast<double>(a) : round_to(static_cast<float>(a), dtype);
}

[[gnu::always_inline]] inline double remainder(double a, double b) {
  const double rest = __builtin_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// The floor of the exact quotient, which that of a / b may not be: 1 // 0.1 is 9.
[[gnu::always_inline]] inline double floor_divide(double a, double b) {
  if (b == 0) return a / b;
  const double rest = __builtin_fmod(a, b);
  const double nearly = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  if (nearly == 0) return __builtin_copysign(0.0, a / b);
  const double below = __builtin_floor(nearly);
  return nearly - below > 0.5 ? below + 1 : below;
}

[[gnu::always_inline]] inline double minimum(double a, double b) {
  return a < b || __builtin_isnan(a) != 0 ? a : b;
}

[[gnu::always_inline]] inline double maximum(double a, double b) {
  return a > b || __builtin_isnan(a) != 0 ? a : b;
}

/// Halves go to the even neighbour, whatever the thread's rounding mode.
[[gnu::always_inline]] inline double round(double x) {
  const double away = __builtin_round(x);
  return __builtin_fabs(away - x) == 0.5 ? 2 * __builtin_round(x / 2) : away;
}

[[gnu::always_inline]] inline double sigmoid(double x) { return 1 / (1 + __builtin_exp(-x)); }

/// Where `index` points along an axis of `size` entries, or -1 if that is out of range.
[[gnu::always_inline]] inline Integer place_of(Integer index, Integer size) {
  const Integer place = index < 0 ? index + size : index;
  return place >= 0 && place < size ? place : -1;
}

}  // namespace rapt::expr::arithmetic
