#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "rapt/dtype_enum.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// Bytes in one element.
[[gnu::always_inline]] constexpr int size_of(DType dtype) noexcept {
  if (dtype == DType::f32 || dtype == DType::i32 || dtype == DType::u32) return 4;
  if (dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::i16 || dtype == DType::u16)
    return 2;
  return dtype == DType::f64 || dtype == DType::i64 || dtype == DType::u64 ? 8 : 1;
}

/// The name that NumPy and PyTorch use, such as "bfloat16".
std::string_view name_of(DType dtype) noexcept;

/// An IEEE 754 half-precision number. It is storage only: convert it to compute.
struct Float16 {
  std::uint16_t bits;

  /// Rounds to nearest, ties to even.
  static Float16 from(float value) noexcept;
  explicit operator float() const noexcept;
};

/// The upper half of a float. It is storage only: convert it to compute.
struct BFloat16 {
  std::uint16_t bits;

  /// Rounds to nearest, ties to even.
  static BFloat16 from(float value) noexcept;
  explicit operator float() const noexcept;
};

/// A float8_e4m3fn number, for KV caches. It is storage only: convert it to compute.
struct Float8E4M3 {
  std::uint8_t bits;

  /// Rounds to nearest, ties to even. It has no infinity, so it saturates at ±448.
  static Float8E4M3 from(float value) noexcept;
  explicit operator float() const noexcept;
};

/// A C++ type that has a DType.
template <class T>
concept Element = (std::is_integral_v<T> && sizeof(T) <= 8) || std::is_same_v<T, Float16> ||
                  std::is_same_v<T, BFloat16> || std::is_same_v<T, Float8E4M3> ||
                  std::is_same_v<T, float> || std::is_same_v<T, double>;

template <Element T>
constexpr DType dtype_of() noexcept {
  if (std::is_same_v<T, bool>) return DType::boolean;
  if (std::is_same_v<T, Float16>) return DType::f16;
  if (std::is_same_v<T, BFloat16>) return DType::bf16;
  if (std::is_same_v<T, Float8E4M3>) return DType::f8_e4m3;
  if (std::is_same_v<T, float>) return DType::f32;
  if (std::is_same_v<T, double>) return DType::f64;
  switch (sizeof(T)) {
    case 1: return std::is_signed_v<T> ? DType::i8 : DType::u8;
    case 2: return std::is_signed_v<T> ? DType::i16 : DType::u16;
    case 4: return std::is_signed_v<T> ? DType::i32 : DType::u32;
    default: return std::is_signed_v<T> ? DType::i64 : DType::u64;
  }
}

}  // namespace rapt
#pragma GCC visibility pop
