// The operations of expr/op.hpp for which C++ has no operator, or one that is not always defined.
// The integer ones take an int or an Index, and wrap.
#pragma once

#include <cstdint>

#include "portable/types.hpp"

namespace rapt::arithmetic {

constexpr std::uint32_t bits(int x) { return x; }
constexpr std::uint64_t bits(Index x) { return x; }

template <class T>
constexpr T add(T a, T b) {
  return static_cast<T>(bits(a) + bits(b));
}

template <class T>
constexpr T subtract(T a, T b) {
  return static_cast<T>(bits(a) - bits(b));
}

template <class T>
constexpr T multiply(T a, T b) {
  return static_cast<T>(bits(a) * bits(b));
}

template <class T>
constexpr T negate(T a) {
  return subtract(T{0}, a);
}

template <class T>
constexpr T abs(T a) {
  return a < 0 ? negate(a) : a;
}

/// Whether what % or fmod leaves shows that the division rounded up, towards zero.
template <class T>
constexpr bool has_other_sign(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

/// Turns what % or fmod leaves into the remainder that has the divisor's sign.
template <class T>
constexpr T floored_remainder(T rest, T divisor) {
  return has_other_sign(rest, divisor) ? rest + divisor : rest;
}

/// A divisor of 0 gives 0, and the fault is the caller's to note.
template <class T>
constexpr T floor_divide(T a, T b) {
  if (b == 0 || b == -1) return multiply(a, b);  // A processor may trap on lowest / -1.
  return a / b - static_cast<T>(a % b != 0 && (a < 0) != (b < 0));
}

/// A divisor of 0 gives 0, and the fault is the caller's to note.
template <class T>
constexpr T remainder(T a, T b) {
  return b == 0 || b == -1 ? 0 : floored_remainder(a % b, b);
}

constexpr Index shift_left(Index a, Index count) {
  return bits(count) < 64 ? static_cast<Index>(bits(a) << count) : 0;
}

constexpr Index shift_right(Index a, Index count) { return a >> (bits(count) < 64 ? count : 63); }

constexpr Index power(Index base, Index exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  Index product = 1;
  for (std::uint64_t rest = exponent; rest != 0; rest >>= 1, base = multiply(base, base)) {
    if ((rest & 1) != 0) product = multiply(product, base);
  }
  return product;
}

/// NaN if either is.
template <class T>
constexpr T minimum(T a, T b) {
  return a < b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

template <class T>
constexpr T maximum(T a, T b) {
  return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

/// The floor of the exact quotient of two floats, which that of a / b may not be: 1 // 0.1 is 9.
/// `rest` is fmod(a, b).
constexpr double real_floor_divide(double a, double b, double rest) {
  if (b == 0) return a / b;
  const double nearly = (a - rest) / b - (has_other_sign(rest, b) ? 1 : 0);
  if (nearly == 0) return 0 * (a / b);  // The zero has the quotient's sign.
  const bool may_have_fraction = nearly > -0x1p52 && nearly < 0x1p52;
  if (!may_have_fraction) return nearly;
  const auto whole = static_cast<double>(static_cast<Index>(nearly));
  const double below = whole > nearly ? whole - 1 : whole;
  return nearly - below > 0.5 ? below + 1 : below;
}

template <class T>
constexpr T chain(T gradient, T slope) {
  return gradient == 0 ? 0 : gradient * slope;
}

template <class T>
constexpr Index truncate(T x) {
  return x >= T{-0x1p63} && x < T{0x1p63} ? static_cast<Index>(x) : lowest_integer;
}

/// What remains of `a` in an integer type or a bool.
constexpr Index narrow(Index a, DType dtype) {
  switch (dtype) {
    case DType::boolean: return static_cast<Index>(a != 0);
    case DType::i8: return static_cast<std::int8_t>(a);
    case DType::i16: return static_cast<std::int16_t>(a);
    case DType::i32: return static_cast<std::int32_t>(a);
    case DType::u8: return static_cast<std::uint8_t>(a);
    case DType::u16: return static_cast<std::uint16_t>(a);
    case DType::u32: return static_cast<std::uint32_t>(a);
    default: return a;
  }
}

/// Where `index` points along an axis of `size` entries. A negative one counts from the end, and
/// one that is out of range gives `size` or more.
constexpr std::uint64_t wrap_index(Index index, Index size) {
  return bits(index) + (index < 0 ? bits(size) : 0);
}

/// As wrap_index, but an index that is out of range gives -1.
constexpr Index place_of(Index index, Index size) {
  const std::uint64_t place = wrap_index(index, size);
  return place < bits(size) ? static_cast<Index>(place) : -1;
}

}  // namespace rapt::arithmetic
