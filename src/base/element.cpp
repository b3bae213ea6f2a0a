#include "base/element.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace rapt {
namespace {

template <class T>
T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

/// Drops the lowest `count` bits, rounding to nearest and ties to even.
std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

struct Traits {
  int size;
  std::string_view name;
};

Traits traits_of(DType dtype) {
  switch (dtype) {
    case DType::boolean: return {1, "bool"};
    case DType::i8: return {1, "int8"};
    case DType::i16: return {2, "int16"};
    case DType::i32: return {4, "int32"};
    case DType::i64: return {8, "int64"};
    case DType::u8: return {1, "uint8"};
    case DType::u16: return {2, "uint16"};
    case DType::u32: return {4, "uint32"};
    case DType::u64: return {8, "uint64"};
    case DType::f16: return {2, "float16"};
    case DType::bf16: return {2, "bfloat16"};
    case DType::f32: return {4, "float32"};
    case DType::f64: return {8, "float64"};
    case DType::f8_e4m3: return {1, "float8_e4m3fn"};
  }
  return {1, "of no known type"};
}

}  // namespace

int size_of(DType dtype) noexcept { return traits_of(dtype).size; }
std::string_view name_of(DType dtype) noexcept { return traits_of(dtype).name; }
bool is_float(DType dtype) noexcept { return dtype >= DType::f16 && dtype <= DType::f64; }
bool is_integer(DType dtype) noexcept { return dtype >= DType::i8 && dtype <= DType::u64; }

Float16 Float16::from(float value) noexcept {
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(value) & 0x7fffffff;
  const int exponent = static_cast<int>(bits >> 23) - 127;
  std::uint32_t magnitude = 0;
  if (std::isnan(value)) {
    magnitude = 0x7e00;
  } else if (exponent >= -14) {
    magnitude = std::min(round_off(bits - ((127U - 15) << 23), 13), 0x7c00U);
  } else if (exponent >= -25) {  // Subnormal: a count of steps of 2^-24.
    magnitude = round_off((bits & 0x7fffff) | 0x800000, -1 - exponent);
  }
  return {static_cast<std::uint16_t>(magnitude | (std::signbit(value) ? 0x8000U : 0U))};
}

Float16::operator float() const noexcept {
  const int exponent = (bits >> 10) & 0x1f;
  const int fraction = bits & 0x3ff;
  float magnitude = 0;
  if (exponent == 0) {
    magnitude = std::ldexp(static_cast<float>(fraction), -24);
  } else if (exponent < 31) {
    magnitude = std::ldexp(static_cast<float>(fraction + 1024), exponent - 25);
  } else {
    using Limits = std::numeric_limits<float>;
    magnitude = fraction == 0 ? Limits::infinity() : Limits::quiet_NaN();
  }
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

BFloat16 BFloat16::from(float value) noexcept {
  if (std::isnan(value)) return {0x7fc0};
  return {static_cast<std::uint16_t>(round_off(std::bit_cast<std::uint32_t>(value), 16))};
}

BFloat16::operator float() const noexcept {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
}

double read_float(const std::byte* from, DType dtype) noexcept {
  switch (dtype) {
    case DType::f16: return static_cast<float>(read<Float16>(from));
    case DType::bf16: return static_cast<float>(read<BFloat16>(from));
    case DType::f32: return read<float>(from);
    default: return read<double>(from);
  }
}

void write_float(std::byte* to, DType dtype, double value) noexcept {
  switch (dtype) {
    case DType::f16: write(to, Float16::from(static_cast<float>(value))); break;
    case DType::bf16: write(to, BFloat16::from(static_cast<float>(value))); break;
    case DType::f32: write(to, static_cast<float>(value)); break;
    default: write(to, value);
  }
}

std::int64_t read_integer(const std::byte* from, DType dtype) noexcept {
  switch (dtype) {
    case DType::i8: return read<std::int8_t>(from);
    case DType::i16: return read<std::int16_t>(from);
    case DType::i32: return read<std::int32_t>(from);
    case DType::i64: return read<std::int64_t>(from);
    case DType::u16: return read<std::uint16_t>(from);
    case DType::u32: return read<std::uint32_t>(from);
    case DType::u64:
      return static_cast<std::int64_t>(std::min<std::uint64_t>(
          read<std::uint64_t>(from), std::numeric_limits<std::int64_t>::max()));
    default: return read<std::uint8_t>(from);
  }
}

}  // namespace rapt
