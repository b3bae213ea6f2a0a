// Sums of doubles whose bits do not depend on the order of their terms, so that any threads may add
// to them atomically. Each term is met twice. The first pass finds the largest exponent. The second
// adds each term as an integer, cut off 63 bits below that exponent, and integer sums are exact.
#pragma once

#include "cuda/device/utility/basics.hpp"
#include "portable/calls.hpp"

namespace rapt::gpu::exact {

inline constexpr int fraction_bits = 52;
inline constexpr int exponent_bits = 11;
inline constexpr std::uint64_t exponent_mask = (1 << exponent_bits) - 1;
inline constexpr std::uint64_t not_finite = exponent_mask;

/// The biased exponent. A subnormal number has the scale of the least normal one.
RAPT_INLINE std::uint64_t exponent_of(double term) {
  return greater<std::uint64_t>(bits_of_double(term) >> fraction_bits & exponent_mask, 1);
}

/// The first pass.
RAPT_INLINE void raise_exponent(ExactSum& sum, double term) {
  raise_atomically(&sum.high, exponent_of(term));
}

/// The second pass. The high word has room for the carries of 2^52 terms.
RAPT_INLINE void add(ExactSum& sum, double term) {
  // The load is volatile because other threads add carries above these bits meanwhile.
  const std::uint64_t largest = static_cast<volatile std::uint64_t&>(sum.high) & exponent_mask;
  const std::uint64_t own = exponent_of(term);
  if (largest == not_finite) {
    // Only infinities and NaN count now, and a float sum of those has one value in any order.
    if (own == not_finite) add_atomically(&sum.special, term);
    return;
  }
  if (largest - own >= 64) return;
  const std::uint64_t leading_bit = fabs(term) >= 0x1p-1022 ? std::uint64_t{1} << 63 : 0;
  const std::uint64_t size =
      (leading_bit | bits_of_double(term) << (exponent_bits + 1) >> 1) >> (largest - own);
  const std::uint64_t low = term < 0 ? -size : size;
  const std::uint64_t before = add_atomically(&sum.low, low);
  const std::uint64_t carry = (before + low < before ? 1 : 0) - (term < 0 && size != 0 ? 1 : 0);
  if (carry != 0) add_atomically(&sum.high, carry << exponent_bits);
}

RAPT_INLINE double value_of(const ExactSum& sum) {
  const std::uint64_t largest = sum.high & exponent_mask;
  // Which NaN a float sum ends with may depend on the order.
  if (largest == not_finite) return isnan(sum.special) ? not_a_number() : sum.special;
  // The sign comes off first, or the two words of a small negative sum would cancel in rounding.
  const Index carries = static_cast<Index>(sum.high) >> exponent_bits;
  const bool is_negative = carries < 0;
  const std::uint64_t low = is_negative ? -sum.low : sum.low;
  const Index high = is_negative ? -carries - (sum.low != 0 ? 1 : 0) : carries;
  const double size = (static_cast<double>(high) * 2 + static_cast<double>(low) * 0x1p-63) *
                      double_of_bits(static_cast<Index>(largest << fraction_bits));
  return is_negative ? -size : size;
}

}  // namespace rapt::gpu::exact
