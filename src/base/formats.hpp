// The narrow number formats, to and from float. Nothing here branches, so that loops over it become
// vector code, and nothing depends on the floating-point mode. Kernels may not include it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "rapt/dtype.hpp"

namespace rapt::formats {

using Bits = std::int32_t;

inline constexpr Bits infinite = 0x7f800000;
inline constexpr Bits quiet_nan = 0x7fc00000;

inline Bits magnitude_of(float x) { return std::bit_cast<Bits>(x) & 0x7fffffff; }
inline Bits sign_of(float x) { return std::bit_cast<Bits>(x) >> 31 & 1; }
inline Bits select(bool first, Bits a, Bits b) { return b ^ ((a ^ b) & -Bits{first}); }

/// Drops the lowest `count` bits, rounding to nearest and ties to even.
inline Bits round_off(Bits bits, int count) {
  return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

/// Rounds a small number that is not negative. Ties go to even.
inline Bits nearest_integer(float x) {
  const auto whole = static_cast<Bits>(x);
  const Bits rest = magnitude_of(x - static_cast<float>(whole));
  return whole + Bits{rest + (whole & 1) > magnitude_of(0.5F)};
}

/// The magnitudes of a float format with less range than float's, as if its exponents never ran
/// out.
template <int fraction_bits, int bias>
struct Narrow {
  static constexpr int dropped = 23 - fraction_bits;
  static constexpr Bits rebias = (127 - bias) << 23;
  static constexpr Bits least_normal = rebias + (1 << 23);
  static constexpr float subnormal_steps = 1 << (bias - 1 + fraction_bits);

  static Bits encode(Bits magnitude) {
    const bool is_small = magnitude < least_normal;
    const auto small = std::bit_cast<float>(select(is_small, magnitude, 0));
    return select(is_small, nearest_integer(small * subnormal_steps),
                  round_off(magnitude - rebias, dropped));
  }

  static Bits decode(Bits pattern) {
    return select(pattern < 1 << fraction_bits,
                  magnitude_of(static_cast<float>(pattern) / subnormal_steps),
                  (pattern << dropped) + rebias);
  }
};

using Half = Narrow<10, 15>;
using Quarter = Narrow<3, 7>;

inline float widen(Float16 x) {
  const Bits pattern = x.bits & 0x7fff;
  const Bits special = select(pattern == 0x7c00, infinite, quiet_nan);
  return std::bit_cast<float>(select(pattern < 0x7c00, Half::decode(pattern), special) |
                              x.bits >> 15 << 31);
}

inline float widen(Float8E4M3 x) {
  const Bits pattern = x.bits & 0x7f;
  return std::bit_cast<float>(select(pattern < 0x7f, Quarter::decode(pattern), quiet_nan) |
                              x.bits >> 7 << 31);
}

inline float widen(BFloat16 x) { return std::bit_cast<float>(x.bits << 16); }
inline float widen(std::int8_t x) { return x; }
inline float widen(float x) { return x; }
inline double widen(double x) { return x; }

/// Rounds to nearest, ties to even. The 8-bit types saturate, and int8 takes NaN as 0.
template <class To, class Real>
[[gnu::always_inline]] inline To narrow(Real value) {
  if constexpr (std::is_floating_point_v<To>) {
    return static_cast<To>(value);
  } else {
    const Bits sign = sign_of(static_cast<float>(value));
    const Bits magnitude = magnitude_of(static_cast<float>(value));
    const bool is_nan = magnitude > infinite;
    if constexpr (std::is_same_v<To, BFloat16>) {
      const Bits pattern = round_off(std::min(magnitude, infinite), 16) | sign << 15;
      return {static_cast<std::uint16_t>(select(is_nan, 0x7fc0, pattern))};
    } else if constexpr (std::is_same_v<To, Float16>) {
      const Bits pattern = std::min(Half::encode(magnitude), 0x7c00);
      return {static_cast<std::uint16_t>(select(is_nan, 0x7e00, pattern) | sign << 15)};
    } else if constexpr (std::is_same_v<To, Float8E4M3>) {
      const Bits pattern = std::min(Quarter::encode(magnitude), 0x7e);
      return {static_cast<std::uint8_t>(select(is_nan, 0x7f, pattern) | sign << 7)};
    } else {
      const Bits size =
          nearest_integer(std::bit_cast<float>(std::min(magnitude, magnitude_of(128))));
      return static_cast<To>(select(is_nan, 0, select(sign != 0, -size, std::min(size, 127))));
    }
  }
}

template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

/// Calls body<T>() with the C++ type of a float type or of a cache's 8-bit type.
template <class Body>
decltype(auto) with_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::i8: return body.template operator()<std::int8_t>();
    case DType::f8_e4m3: return body.template operator()<Float8E4M3>();
    case DType::f16: return body.template operator()<Float16>();
    case DType::bf16: return body.template operator()<BFloat16>();
    case DType::f32: return body.template operator()<float>();
    default: return body.template operator()<double>();
  }
}

}  // namespace rapt::formats
