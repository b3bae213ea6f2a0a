// Integers wrap, so an operation that may overflow may give anything.
#include <bit>
#include <cmath>

#include "expr/arithmetic.hpp"
#include "expr/interval.hpp"

namespace rapt::expr {
namespace {

using arithmetic::Bits;
using arithmetic::highest;
using arithmetic::Integer;
using arithmetic::lowest;

constexpr Integers any_integer{lowest, highest};

Integers between(Integer a, Integer b) { return {std::min(a, b), std::max(a, b)}; }

Bits width_of(Integers x) { return static_cast<Bits>(x.high) - static_cast<Bits>(x.low); }

/// For a function that, with either operand held, only rises or only falls with the other.
template <class Operation>
Integers at_corners(Integers a, Integers b, Operation operation) {
  const auto along_a = [&](Integer y) {
    return between(operation(a.low, y), operation(a.high, y));
  };
  return b.low == b.high ? along_a(b.low) : hull(along_a(b.low), along_a(b.high));
}

Integers add(Integers a, Integers b) {
  Integers sum{};
  const bool wraps = __builtin_add_overflow(a.low, b.low, &sum.low) ||
                     __builtin_add_overflow(a.high, b.high, &sum.high);
  return wraps ? any_integer : sum;
}

Integers subtract(Integers a, Integers b) {
  Integers difference{};
  const bool wraps = __builtin_sub_overflow(a.low, b.high, &difference.low) ||
                     __builtin_sub_overflow(a.high, b.low, &difference.high);
  return wraps ? any_integer : difference;
}

Integers multiply(Integers a, Integers b) {
  bool wraps = false;
  const Integers products = at_corners(a, b, [&](Integer x, Integer y) {
    Integer product = 0;
    wraps = __builtin_mul_overflow(x, y, &product) || wraps;
    return product;
  });
  return wraps ? any_integer : products;
}

Integers abs(Integers x) {
  if (x.low == lowest) return any_integer;
  return {std::max({x.low, -x.high, Integer{0}}), std::max(-x.low, x.high)};
}

/// Takes the negative divisors and the positive ones apart. Zero gives no sound value.
Integers by_sign_of_divisor(Integers a, Integers b, Integers (*divide)(Integers, Integers)) {
  const Integers negative{b.low, std::min<Integer>(b.high, -1)};
  const Integers positive{std::max<Integer>(b.low, 1), b.high};
  if (b.low >= 0) return b.high > 0 ? divide(a, positive) : Integers{0, 0};
  return b.high > 0 ? hull(divide(a, negative), divide(a, positive)) : divide(a, negative);
}

Integers floor_divide(Integers a, Integers b) {
  if (a.low == lowest && b.high == -1) return any_integer;
  return at_corners(a, b, [](Integer x, Integer y) { return arithmetic::floor_divide(x, y); });
}

Integers remainder(Integers a, Integers b) {
  const Integers period = b.low > 0 ? Integers{0, b.high - 1} : Integers{b.low + 1, 0};
  if (b.low == b.high) {
    const Integer first = arithmetic::remainder(a.low, b.low);
    const bool wraps = width_of(a) > width_of({first, period.high});
    return wraps ? period : Integers{first, first + (a.high - a.low)};
  }
  if (a.low < 0 || b.low < 0) return period;
  return a.high < b.low ? a : Integers{0, std::min(a.high, period.high)};
}

Integers power(Integers base, Integers exponent) {
  if (exponent.low < 0) {
    return hull({-1, 1}, power(base, {0, std::max<Integer>(exponent.high, 0)}));
  }
  const Integers size = abs(base);
  const double estimate =
      std::pow(static_cast<double>(size.high), static_cast<double>(exponent.high));
  if (base.low == lowest || estimate > 0x1p62) return any_integer;
  const Integers sizes =
      at_corners(size, exponent, [](Integer x, Integer y) { return arithmetic::power(x, y); });
  const bool is_even = exponent.low == exponent.high && exponent.low % 2 == 0;
  return base.low >= 0 || is_even ? sizes : Integers{-sizes.high, sizes.high};
}

Integers shift_left(Integers a, Integers count) {
  if (count.low < 0 || count.high > 62) return any_integer;
  return multiply(a, {Integer{1} << count.low, Integer{1} << count.high});
}

Integers shift_right(Integers a, Integers count) {
  // A negative count acts as a very large one.
  const Integers counts = count.low < 0 ? Integers{0, 63} : count;
  return at_corners(a, counts, [](Integer x, Integer y) { return arithmetic::shift_right(x, y); });
}

/// The bits that are set in all of some integers, and those that may be set in any.
struct KnownBits {
  Integer in_all;
  Integer in_any;
};

/// The bits above the highest in which the two ends differ are the same all the way between them.
KnownBits bits_of(Integers x) {
  const auto differing = static_cast<Bits>(x.low ^ x.high);
  const auto free =
      static_cast<Integer>(differing == 0 ? 0 : ~Bits{0} >> std::countl_zero(differing));
  return {x.low & ~free, x.low | free};
}

Integers integers_with(KnownBits bits) {
  const Integer free_sign = (bits.in_all ^ bits.in_any) & lowest;
  return {bits.in_all | free_sign, bits.in_any & ~free_sign};
}

Integers bit_not(Integers x) { return {~x.high, ~x.low}; }

Integers bit_and(Integers a, Integers b) {
  const KnownBits x = bits_of(a);
  const KnownBits y = bits_of(b);
  Integers result = integers_with({x.in_all & y.in_all, x.in_any & y.in_any});
  // Clearing bits makes a number smaller, unless the sign is among them.
  if (a.low >= 0 || b.high < 0) result.high = std::min(result.high, a.high);
  if (b.low >= 0 || a.high < 0) result.high = std::min(result.high, b.high);
  return result;
}

Integers bit_xor(Integers a, Integers b) {
  const KnownBits x = bits_of(a);
  const KnownBits y = bits_of(b);
  const Integer free = (x.in_all ^ x.in_any) | (y.in_all ^ y.in_any);
  return integers_with({(x.in_all ^ y.in_all) & ~free, (x.in_all ^ y.in_all) | free});
}

}  // namespace

Integers values_of(DType dtype) noexcept {
  switch (dtype) {
    case DType::boolean: return {0, 1};
    case DType::i8: return {INT8_MIN, INT8_MAX};
    case DType::i16: return {INT16_MIN, INT16_MAX};
    case DType::i32: return {INT32_MIN, INT32_MAX};
    case DType::u8: return {0, UINT8_MAX};
    case DType::u16: return {0, UINT16_MAX};
    case DType::u32: return {0, UINT32_MAX};
    default: return any_integer;
  }
}

Integers narrowed(Integers x, DType dtype) noexcept {
  if (dtype == DType::boolean) return {x.has(0) ? 0 : 1, x.low != 0 || x.high != 0 ? 1 : 0};
  const Integers ends{arithmetic::narrow(x.low, dtype), arithmetic::narrow(x.high, dtype)};
  return ends.low <= ends.high && width_of(ends) == width_of(x) ? ends : values_of(dtype);
}

Integers on_intervals(Op op, Integers a, Integers b) noexcept {
  switch (op) {
    case Op::bit_not: return bit_not(a);
    case Op::bit_and: return bit_and(a, b);
    case Op::bit_or: return bit_not(bit_and(bit_not(a), bit_not(b)));
    case Op::bit_xor: return bit_xor(a, b);
    case Op::shift_left: return shift_left(a, b);
    case Op::shift_right: return shift_right(a, b);
    case Op::negate: return subtract({0, 0}, a);
    case Op::abs: return abs(a);
    case Op::add: return add(a, b);
    case Op::subtract: return subtract(a, b);
    case Op::multiply: return multiply(a, b);
    case Op::floor_divide: return by_sign_of_divisor(a, b, floor_divide);
    case Op::remainder: return by_sign_of_divisor(a, b, remainder);
    case Op::power: return power(a, b);
    case Op::minimum: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::maximum: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    default: return any_integer;
  }
}

}  // namespace rapt::expr
