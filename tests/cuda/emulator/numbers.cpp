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

float flushed(float x) {
  return std::fabs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

}  // namespace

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

}  // namespace rapt::emulator
