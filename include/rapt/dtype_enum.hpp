// The part of rapt/dtype.hpp that GPU kernels read too. It may include nothing but <cstdint>.
#pragma once

#include <cstdint>

namespace rapt {

/// The type of an array's elements.
enum class DType : std::uint8_t {
  boolean,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  f16,
  bf16,
  f32,
  f64,
  f8_e4m3,  ///< float8_e4m3fn, which has no infinity. Only a KV cache may hold it.
};

}  // namespace rapt
