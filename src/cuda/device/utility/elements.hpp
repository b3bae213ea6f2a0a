// Single elements of any type, rounded as base/formats.hpp rounds them. Where the type is a
// constant of the variant, each switch folds away.
#pragma once

#include "cuda/device/utility/basics.hpp"

namespace rapt::gpu {

constexpr int size_of(Element type) {
  switch (type) {
    case Element::i16:
    case Element::u16:
    case Element::f16:
    case Element::bf16: return 2;
    case Element::i32:
    case Element::u32:
    case Element::f32: return 4;
    case Element::i64:
    case Element::u64:
    case Element::f64: return 8;
    default: return 1;
  }
}

/// The nth of a list of types, which has four bits for each.
constexpr Element type_in(std::uint32_t list, int n) {
  return static_cast<Element>(list >> 4 * n & 15);
}

inline constexpr Element sum_type = sizeof(Real) == 8 ? Element::f64 : Element::f32;

template <class T>
RAPT_INLINE T load(const char* from) {
  return *reinterpret_cast<const T*>(from);
}

template <class T>
RAPT_INLINE void store(char* to, T value) {
  *reinterpret_cast<T*>(to) = value;
}

RAPT_INLINE float bfloat16_value(std::uint32_t bits) { return float_of_bits(bits << 16); }

inline constexpr std::uint32_t signs_of_halves = 0x80008000;

/// Sets the sign of each half whose exponent is all ones, by the carry of adding one to that.
template <bool is_bfloat16>
constexpr std::uint32_t mark_non_finite(std::uint32_t word) {
  return is_bfloat16 ? (word & 0x7f807f80) + 0x00800080 : (word & 0x7c007c00) + 0x04000400;
}

/// All the bits of each such half.
template <bool is_bfloat16>
constexpr std::uint32_t non_finite_halves(std::uint32_t word) {
  return ((mark_non_finite<is_bfloat16>(word) & signs_of_halves) >> 15) * 0xffff;
}

/// Puts the bits under a float's, and corrects the exponent's bias, which serves subnormals too.
RAPT_INLINE float float8_value(std::uint32_t bits) {
  const float value = float_of_bits((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120F;
  return (bits & 0x7f) == 0x7f ? float_of_bits(0x7fc00000) : value;
}

/// By way of a float's fraction, since the unit that converts integers is too slow for decoding.
RAPT_INLINE float int8_value(std::uint32_t bits) {
  return float_of_bits(((bits & 0xff) ^ 0x80) | 0x4b000000) - (0x1p23F + 128);
}

/// Drops the lowest `count` bits, rounding to nearest and ties to even.
RAPT_INLINE std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

RAPT_INLINE std::uint16_t bfloat16_bits(float x) {
  return static_cast<std::uint16_t>(isnan(x) ? 0x7fc0 : round_off(bits_of(x), 16));
}

/// The conversion saturates.
RAPT_INLINE std::uint8_t float8_bits(float x) {
  const std::uint32_t sign = bits_of(x) >> 31 << 7;
  if (isnan(x)) return static_cast<std::uint8_t>(sign | 0x7f);
  const float size = lesser(fabs(x), 448.0F);
  const std::uint32_t pattern = size < 0x1p-6F ? static_cast<std::uint32_t>(rint(size * 0x1p9F))
                                               : round_off(bits_of(size) - (120U << 23), 20);
  return static_cast<std::uint8_t>(sign | pattern);
}

/// The conversion saturates, and takes NaN as 0.
RAPT_INLINE std::int8_t nearest_int8(float x) {
  return static_cast<std::int8_t>(isnan(x) ? 0 : rint(clamped(x, -128.0F, 127.0F)));
}

/// These also take the 8-bit types of a cache.
template <class T = Real>
RAPT_INLINE T read_float(const char* from, Element type) {
  switch (type) {
    case Element::i8: return int8_value(load<std::uint8_t>(from));
    case Element::f8_e4m3: return float8_value(load<std::uint8_t>(from));
    case Element::f16: return float16_value(load<std::uint16_t>(from));
    case Element::bf16: return bfloat16_value(load<std::uint16_t>(from));
    case Element::f32: return load<float>(from);
    default: return static_cast<T>(load<double>(from));
  }
}

template <class T>
RAPT_INLINE void write_float(char* to, Element type, T value) {
  const auto narrow = static_cast<float>(value);
  switch (type) {
    case Element::i8: store(to, nearest_int8(narrow)); break;
    case Element::f8_e4m3: store(to, float8_bits(narrow)); break;
    case Element::f16: store(to, float16_bits(narrow)); break;
    case Element::bf16: store(to, bfloat16_bits(narrow)); break;
    case Element::f32: store(to, narrow); break;
    default: store<double>(to, value); break;
  }
}

/// Reads an integer or a bool. A uint64 beyond int64's range saturates.
RAPT_INLINE Index read_integer(const char* from, Element type) {
  switch (type) {
    case Element::i8: return load<std::int8_t>(from);
    case Element::i16: return load<std::int16_t>(from);
    case Element::i32: return load<std::int32_t>(from);
    case Element::i64: return load<std::int64_t>(from);
    case Element::u16: return load<std::uint16_t>(from);
    case Element::u32: return load<std::uint32_t>(from);
    case Element::u64:
      return static_cast<Index>(lesser(load<std::uint64_t>(from), ~std::uint64_t{0} >> 1));
    default: return load<std::uint8_t>(from);
  }
}

/// A head's sink, or the like. It is 0 if the array is absent.
RAPT_INLINE Real of_head(const Array& array, Index head) {
  return array.data == nullptr ? 0 : read_float(array.data + head * array.head_stride, array.type);
}

RAPT_INLINE double scale_of(const Scale& scale, int head) {
  const Array& own = scale.of_heads;
  if (own.data == nullptr) return scale.common;
  return read_float<double>(own.data + head * own.head_stride, own.type);
}

}  // namespace rapt::gpu
