// Widens the 8-bit numbers of a cache to 16 bits, in which both 8-bit types are exact.
#pragma once

#include "cuda/device/utility/elements.hpp"

namespace rapt::gpu {

/// The float16 numbers of bytes 2 `half` and 2 `half` + 1.
template <Element type>
RAPT_INLINE std::uint32_t float16_pair(std::uint32_t bytes, int half) {
  if constexpr (type == Element::i8) {
    // Under the byte 0x64, an unsigned byte is the fraction of 1024 plus itself.
    const std::uint32_t raised = pick_bytes(bytes ^ 0x80808080, 0x64, half == 0 ? 0x4140 : 0x4342);
    constexpr std::uint32_t ones = 0x3c003c00;
    constexpr std::uint32_t minus_1152 = 0xe480e480;
    return multiply_add_float16_pairs(raised, ones, minus_1152);
  } else if constexpr (variant::converts_float8 && compiles_float8_conversion) {
    return widen_float8_pair(bytes, half);
  } else {
    // The bits go under a float16's, and a factor corrects the exponent's bias, which serves
    // subnormals too. Only NaN, whose seven bits are all set, carries into the exponent's top bit.
    const std::uint32_t high = pick_bytes(bytes, 0, half == 0 ? 0x1404 : 0x3424);
    const std::uint32_t size = high >> 1 & 0x3f803f80;
    const std::uint32_t nan = (size + 0x00800080) & 0x40004000;
    constexpr std::uint32_t times_256 = 0x5c005c00;
    constexpr std::uint32_t minus_zeros = 0x80008000;
    return multiply_add_float16_pairs((high & 0x80008000) | size | nan, times_256, minus_zeros);
  }
}

struct alignas(8) EightBytes {
  std::uint32_t words[2];
};

struct alignas(16) EightHalves {
  std::uint32_t words[4];
};

template <Element type, bool to_bfloat16>
RAPT_INLINE EightHalves widened(const EightBytes& bytes) {
  EightHalves halves;
  RAPT_UNROLLED
  for (int n = 0; n < 4; ++n) {
    const std::uint32_t pair = float16_pair<type>(bytes.words[n / 2], n % 2);
    halves.words[n] =
        to_bfloat16 ? pack_halves<true>(float16_value(pair & 0xffff), float16_value(pair >> 16))
                    : pair;
  }
  return halves;
}

}  // namespace rapt::gpu
