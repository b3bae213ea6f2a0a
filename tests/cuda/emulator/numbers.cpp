#include "emulator/numbers.hpp"

#include <cmath>
#include <limits>

#include "emulator/services.hpp"

namespace rapt::emulator {
namespace {

constexpr std::uint16_t quiet_nan = 0x7fff;

std::uint32_t shifted_to_even(std::uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

}  // namespace

float flushed(float x) {
  return std::fabs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

float value_of_float8(std::uint32_t bits) {
  const auto exponent = static_cast<int>(bits >> 3 & 15);
  const auto fraction = static_cast<float>(bits & 7);
  if ((bits & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  const float size =
      exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10);
  return (bits & 0x80) != 0 ? -size : size;
}

std::uint16_t round_to_bfloat16(float value) {
  if (std::isnan(value)) return quiet_nan;
  return shifted_to_even(std::bit_cast<std::uint32_t>(value), 16);
}

std::uint16_t round_to_float16(float value) {
  if (std::isnan(value)) return quiet_nan;
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  if (magnitude < 0x1p-14F) return sign | std::lrint(magnitude * 0x1p24F);
  return sign | shifted_to_even(std::bit_cast<std::uint32_t>(magnitude * 0x1p-112F), 13);
}

float float16_value(std::uint16_t bits) noexcept { return value_of_float16(bits); }
std::uint16_t float16_bits(float value) noexcept { return round_to_float16(value); }
float fast_exp2(float x) noexcept { return flushed(std::exp2(x)); }
float fast_reciprocal(float x) noexcept { return flushed(1 / flushed(x)); }

/// This rounds twice, which makes no difference to the exact sums that kernels form with it.
std::uint32_t multiply_add_float16_pairs(std::uint32_t a, std::uint32_t b,
                                         std::uint32_t c) noexcept {
  const auto half = [&](int shift) -> std::uint32_t {
    const auto value = [&](std::uint32_t word) { return value_of_float16(word >> shift & 0xffff); };
    return round_to_float16(value(a) * value(b) + value(c));
  };
  return half(16) << 16 | half(0);
}

std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t picks) noexcept {
  const std::uint64_t all = std::uint64_t{high} << 32 | low;
  std::uint32_t picked = 0;
  for (int n = 0; n < 4; ++n) picked |= (all >> 8 * (picks >> 4 * n & 7) & 0xff) << 8 * n;
  return picked;
}

}  // namespace rapt::emulator
