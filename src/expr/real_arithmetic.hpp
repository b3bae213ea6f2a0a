// The operations on floats that need the host's library, beside those of portable/arithmetic.hpp.
#pragma once

#include <cmath>

#include "portable/arithmetic.hpp"
#include "rapt/dtype.hpp"

namespace rapt::arithmetic {

/// The nearest value of a float type. As in PyTorch, the 16-bit types are reached through float32.
inline double round_to(double x, DType dtype) {
  switch (dtype) {
    case DType::f16: return static_cast<float>(Float16::from(static_cast<float>(x)));
    case DType::bf16: return static_cast<float>(BFloat16::from(static_cast<float>(x)));
    case DType::f32: return static_cast<float>(x);
    default: return x;
  }
}

inline double to_float(Index a, DType dtype) {
  // By way of a double, a large integer would be rounded twice.
  return dtype == DType::f64 ? static_cast<double>(a) : round_to(static_cast<float>(a), dtype);
}

inline double real_floor_divide(double a, double b) {
  return real_floor_divide(a, b, std::fmod(a, b));
}

/// Halves go to the even neighbour, whatever the thread's rounding mode.
inline double round(double x) {
  const double away = std::round(x);
  return std::abs(away - x) == 0.5 ? 2 * std::round(x / 2) : away;
}

}  // namespace rapt::arithmetic
