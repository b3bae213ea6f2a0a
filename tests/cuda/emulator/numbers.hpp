// Numbers of 8 and 16 bits. The library has its own conversions, which the emulator should not
// repeat.
#pragma once

#include <bit>
#include <cstdint>

namespace rapt::emulator {

inline float value_of_bfloat16(std::uint32_t bits) { return std::bit_cast<float>(bits << 16); }

inline float value_of_float16(std::uint32_t bits) {
  const std::uint32_t sign = (bits & 0x8000) << 16;
  const std::uint32_t rest = (bits & 0x7fff) << 13;
  const float magnitude = rest >= 0x0f800000 ? std::bit_cast<float>(rest | 0x7f800000)
                                             : std::bit_cast<float>(rest) * 0x1p112F;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) | sign);
}

float value_of_float8(std::uint32_t bits);

/// A subnormal number becomes the zero of its sign.
float flushed(float x);

/// To nearest, ties to even. As on a GPU, every NaN becomes 0x7fff.
std::uint16_t round_to_bfloat16(float value);
std::uint16_t round_to_float16(float value);

}  // namespace rapt::emulator
