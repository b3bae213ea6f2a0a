// Interval arithmetic on integers and bools, by which a mask is judged over a whole region. The
// host surveys masks with it, and kernels judge tiles. Integers wrap, so an operation that may
// overflow may give anything. A wide interval is always safe.
#pragma once

#include <cstdint>

#include "portable/arithmetic.hpp"

namespace rapt {

/// The integers from `low` to `high`, both included. By default it holds them all.
struct Interval {
  Index low = lowest_integer;
  Index high = highest_integer;

  constexpr bool is_single() const { return low == high; }
  constexpr bool has(Index x) const { return low <= x && x <= high; }
  constexpr std::uint64_t width() const { return arithmetic::bits(high) - arithmetic::bits(low); }
};

constexpr Interval hull(Interval a, Interval b) {
  return {lesser(a.low, b.low), greater(a.high, b.high)};
}

namespace bound {

constexpr Interval single(Index x) { return {x, x}; }

/// All that an integer type or a bool holds.
constexpr Interval values_of(DType dtype) {
  switch (dtype) {
    case DType::boolean: return {0, 1};
    case DType::i8: return {-0x80, 0x7f};
    case DType::i16: return {-0x8000, 0x7fff};
    case DType::i32: return {-Index{0x80000000}, 0x7fffffff};
    case DType::u8: return {0, 0xff};
    case DType::u16: return {0, 0xffff};
    case DType::u32: return {0, 0xffffffff};
    default: return {};
  }
}

/// Whether some of these indices lie outside an axis of `size` entries.
constexpr bool may_miss(Interval index, Index size) {
  return index.low < -size || index.high >= size;
}

// Bools, which are 0 or 1. The comparisons also take the host's intervals of floats.

constexpr Interval truth(bool may_hold, bool must_hold) {
  return {must_hold ? 1 : 0, may_hold ? 1 : 0};
}

constexpr Interval opposite(Interval a) { return {1 - a.high, 1 - a.low}; }

template <class Numbers>
constexpr Interval less(Numbers a, Numbers b, bool has_nan = false) {
  return truth(a.low < b.high, !has_nan && a.high < b.low);
}

template <class Numbers>
constexpr Interval less_equal(Numbers a, Numbers b, bool has_nan = false) {
  return truth(a.low <= b.high, !has_nan && a.high <= b.low);
}

template <class Numbers>
constexpr Interval equal(Numbers a, Numbers b, bool has_nan = false) {
  return truth(a.low <= b.high && b.low <= a.high, !has_nan && a.high <= b.low && b.high <= a.low);
}

template <class Numbers>
constexpr Interval not_equal(Numbers a, Numbers b, bool has_nan = false) {
  return opposite(equal(a, b, has_nan));
}

/// Of bools, it is their `and`.
constexpr Interval minimum(Interval a, Interval b) {
  return {lesser(a.low, b.low), lesser(a.high, b.high)};
}

/// Of bools, it is their `or`.
constexpr Interval maximum(Interval a, Interval b) {
  return {greater(a.low, b.low), greater(a.high, b.high)};
}

// Integers

/// What remains of `x` in an integer type or a bool.
constexpr Interval narrowed(Interval x, DType dtype) {
  if (dtype == DType::boolean) return not_equal(x, single(0));
  const Interval ends{arithmetic::narrow(x.low, dtype), arithmetic::narrow(x.high, dtype)};
  return ends.low <= ends.high && ends.width() == x.width() ? ends : values_of(dtype);
}

/// A sum has wrapped if its sign is that of neither term.
constexpr Interval add(Interval a, Interval b) {
  const Index low = arithmetic::add(a.low, b.low);
  const Index high = arithmetic::add(a.high, b.high);
  const Index wraps = ((low ^ a.low) & (low ^ b.low)) | ((high ^ a.high) & (high ^ b.high));
  return wraps < 0 ? Interval{} : Interval{low, high};
}

/// A difference has wrapped if the first term's sign is neither its own nor the second term's.
constexpr Interval subtract(Interval a, Interval b) {
  const Index low = arithmetic::subtract(a.low, b.high);
  const Index high = arithmetic::subtract(a.high, b.low);
  const Index wraps = ((a.low ^ low) & (a.low ^ b.high)) | ((a.high ^ high) & (a.high ^ b.low));
  return wraps < 0 ? Interval{} : Interval{low, high};
}

constexpr Interval negate(Interval x) {
  return x.low == lowest_integer ? Interval{} : Interval{-x.high, -x.low};
}

constexpr Interval abs(Interval x) {
  if (x.low == lowest_integer) return {};
  return {greater<Index>(greater(x.low, -x.high), 0), greater(-x.low, x.high)};
}

/// For a function that, with either operand held, only rises or only falls with the other.
template <class Operation>
constexpr Interval at_corners(Interval a, Interval b, Operation operation) {
  const auto along_a = [&](Index y) {
    return hull(single(operation(a.low, y)), single(operation(a.high, y)));
  };
  return b.is_single() ? along_a(b.low) : hull(along_a(b.low), along_a(b.high));
}

/// As at_corners, for a function known to rise as its first operand goes from `first` to `last`.
template <class Operation>
constexpr Interval rising_from(Index first, Index last, Interval b, Operation operation) {
  const auto along_a = [&](Index y) { return Interval{operation(first, y), operation(last, y)}; };
  return b.is_single() ? along_a(b.low) : hull(along_a(b.low), along_a(b.high));
}

constexpr Interval multiply(Interval a, Interval b) {
  bool wraps = false;
  const Interval products = at_corners(a, b, [&](Index x, Index y) {
    // Wrapping moves a product by 2^64 or more, which no rounding to float can hide or mimic.
    const Index product = arithmetic::multiply(x, y);
    const float lost = static_cast<float>(x) * static_cast<float>(y) - static_cast<float>(product);
    wraps |= lost * lost > 0x1p124F;
    return product;
  });
  return wraps ? Interval{} : products;
}

/// Takes the negative divisors and the positive ones apart. Zero is a fault, and has no value.
template <class Divide>
constexpr Interval by_sign_of_divisor(Interval b, Divide divide) {
  if (b.is_single()) return b.low == 0 ? single(0) : divide(b);
  const Interval negative{b.low, lesser<Index>(b.high, -1)};
  const Interval positive{greater<Index>(b.low, 1), b.high};
  Interval found{highest_integer, lowest_integer};
  if (b.low < 0) found = divide(negative);
  return b.high > 0 ? hull(found, divide(positive)) : found;
}

constexpr Interval floor_divide(Interval a, Interval divisor) {
  return by_sign_of_divisor(divisor, [a](Interval b) {
    if (a.low == lowest_integer && b.high == -1) return Interval{};
    const auto divided = [](Index x, Index y) { return arithmetic::floor_divide(x, y); };
    // A quotient falls as `a` rises if the divisor is negative.
    return rising_from(b.low > 0 ? a.low : a.high, b.low > 0 ? a.high : a.low, b, divided);
  });
}

constexpr Interval remainder(Interval a, Interval divisor) {
  return by_sign_of_divisor(divisor, [a](Interval b) {
    const Interval period = b.low > 0 ? Interval{0, b.high - 1} : Interval{b.low + 1, 0};
    if (b.is_single()) {
      const Index first = arithmetic::remainder(a.low, b.low);
      const bool wraps = a.width() > Interval{first, period.high}.width();
      return wraps ? period : Interval{first, first + (a.high - a.low)};
    }
    if (a.low < 0 || b.low < 0) return period;
    return a.high < b.low ? a : Interval{0, lesser(a.high, period.high)};
  });
}

constexpr Interval shift_right(Interval a, Interval count) {
  // A negative count acts as a very large one.
  const Interval counts = count.low < 0 ? Interval{0, 63} : count;
  return rising_from(a.low, a.high, counts,
                     [](Index x, Index y) { return arithmetic::shift_right(x, y); });
}

/// Clearing bits makes a number smaller, unless the sign is among them.
constexpr Interval bit_and(Interval a, Interval b) {
  if (a.is_single() && b.is_single()) return single(a.low & b.low);
  if (a.low < 0 && b.low < 0) return {};
  return {0, lesser(a.low < 0 ? b.high : a.high, b.low < 0 ? a.high : b.high)};
}

}  // namespace bound
}  // namespace rapt
