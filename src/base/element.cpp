#include "base/element.hpp"

#include <algorithm>
#include <limits>

#include "base/formats.hpp"

namespace rapt {

using formats::load;
using formats::narrow;
using formats::widen;

std::string_view name_of(DType dtype) noexcept {
  switch (dtype) {
    case DType::boolean: return "bool";
    case DType::i8: return "int8";
    case DType::i16: return "int16";
    case DType::i32: return "int32";
    case DType::i64: return "int64";
    case DType::u8: return "uint8";
    case DType::u16: return "uint16";
    case DType::u32: return "uint32";
    case DType::u64: return "uint64";
    case DType::f16: return "float16";
    case DType::bf16: return "bfloat16";
    case DType::f32: return "float32";
    case DType::f64: return "float64";
    case DType::f8_e4m3: return "float8_e4m3fn";
  }
  return "of no known type";
}

bool is_float(DType dtype) noexcept { return dtype >= DType::f16 && dtype <= DType::f64; }
bool is_integer(DType dtype) noexcept { return dtype >= DType::i8 && dtype <= DType::u64; }

Float16 Float16::from(float value) noexcept { return narrow<Float16>(value); }
Float16::operator float() const noexcept { return widen(*this); }

BFloat16 BFloat16::from(float value) noexcept { return narrow<BFloat16>(value); }
BFloat16::operator float() const noexcept { return widen(*this); }

Float8E4M3 Float8E4M3::from(float value) noexcept { return narrow<Float8E4M3>(value); }
Float8E4M3::operator float() const noexcept { return widen(*this); }

double read_float(const std::byte* from, DType dtype) noexcept {
  return formats::with_type(dtype, [&]<class T>() -> double { return widen(load<T>(from)); });
}

void write_float(std::byte* to, DType dtype, double value) noexcept {
  formats::with_type(dtype, [&]<class T>() { formats::store(to, narrow<T>(value)); });
}

std::int64_t read_integer(const std::byte* from, DType dtype) noexcept {
  switch (dtype) {
    case DType::i8: return load<std::int8_t>(from);
    case DType::i16: return load<std::int16_t>(from);
    case DType::i32: return load<std::int32_t>(from);
    case DType::i64: return load<std::int64_t>(from);
    case DType::u16: return load<std::uint16_t>(from);
    case DType::u32: return load<std::uint32_t>(from);
    case DType::u64:
      return static_cast<std::int64_t>(std::min<std::uint64_t>(
          load<std::uint64_t>(from), std::numeric_limits<std::int64_t>::max()));
    default: return load<std::uint8_t>(from);
  }
}

}  // namespace rapt
