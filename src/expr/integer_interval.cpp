// The host's rules for integer intervals: those of portable/interval.hpp, and some that would cost
// a kernel too much for each tile.
#include <bit>
#include <cmath>

#include "expr/interval.hpp"

namespace rapt::expr {
namespace {

Interval power(Interval base, Interval exponent) {
  if (exponent.low < 0) {
    return hull(Interval{-1, 1}, power(base, {0, std::max<Index>(exponent.high, 0)}));
  }
  const Interval size = bound::abs(base);
  const double estimate =
      std::pow(static_cast<double>(size.high), static_cast<double>(exponent.high));
  if (base.low == lowest_integer || estimate > 0x1p62) return {};
  const Interval sizes =
      bound::at_corners(size, exponent, [](Index x, Index y) { return arithmetic::power(x, y); });
  const bool is_even = exponent.low == exponent.high && exponent.low % 2 == 0;
  return base.low >= 0 || is_even ? sizes : Interval{-sizes.high, sizes.high};
}

Interval shift_left(Interval a, Interval count) {
  if (count.low < 0 || count.high > 62) return {};
  return bound::multiply(a, {Index{1} << count.low, Index{1} << count.high});
}

/// The bits that are set in all of some integers, and those that may be set in any.
struct KnownBits {
  Index in_all;
  Index in_any;
};

/// The bits above the highest in which the two ends differ are the same all the way between them.
KnownBits bits_of(Interval x) {
  const auto differing = static_cast<std::uint64_t>(x.low ^ x.high);
  const auto free =
      static_cast<Index>(differing == 0 ? 0 : ~std::uint64_t{0} >> std::countl_zero(differing));
  return {x.low & ~free, x.low | free};
}

Interval integers_with(KnownBits bits) {
  const Index free_sign = (bits.in_all ^ bits.in_any) & lowest_integer;
  return {bits.in_all | free_sign, bits.in_any & ~free_sign};
}

Interval bit_not(Interval x) { return {~x.high, ~x.low}; }

Interval bit_and(Interval a, Interval b) {
  const KnownBits x = bits_of(a);
  const KnownBits y = bits_of(b);
  Interval result = integers_with({x.in_all & y.in_all, x.in_any & y.in_any});
  result.high = std::min(result.high, bound::bit_and(a, b).high);
  // A negative operand cannot clear the other one's sign, so it too only makes that one smaller.
  if (b.high < 0) result.high = std::min(result.high, a.high);
  if (a.high < 0) result.high = std::min(result.high, b.high);
  return result;
}

Interval bit_xor(Interval a, Interval b) {
  const KnownBits x = bits_of(a);
  const KnownBits y = bits_of(b);
  const Index free = (x.in_all ^ x.in_any) | (y.in_all ^ y.in_any);
  return integers_with({(x.in_all ^ y.in_all) & ~free, (x.in_all ^ y.in_all) | free});
}

}  // namespace

Interval on_intervals(Op op, Interval a, Interval b) noexcept {
  switch (op) {
    case Op::bit_not: return bit_not(a);
    case Op::bit_and: return bit_and(a, b);
    case Op::bit_or: return bit_not(bit_and(bit_not(a), bit_not(b)));
    case Op::bit_xor: return bit_xor(a, b);
    case Op::shift_left: return shift_left(a, b);
    case Op::shift_right: return bound::shift_right(a, b);
    case Op::negate: return bound::negate(a);
    case Op::abs: return bound::abs(a);
    case Op::add: return bound::add(a, b);
    case Op::subtract: return bound::subtract(a, b);
    case Op::multiply: return bound::multiply(a, b);
    case Op::floor_divide: return bound::floor_divide(a, b);
    case Op::remainder: return bound::remainder(a, b);
    case Op::power: return power(a, b);
    case Op::minimum: return bound::minimum(a, b);
    case Op::maximum: return bound::maximum(a, b);
    default: return {};
  }
}

}  // namespace rapt::expr
