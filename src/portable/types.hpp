// The types that the host and the device share. Both the host's compiler and NVRTC read this
// folder, so it uses nothing of the standard library but <cstdint>.
#pragma once

#include <cstdint>

#include "rapt/dtype_enum.hpp"

namespace rapt {

using Index = std::int64_t;

inline constexpr Index lowest_integer = -0x7fffffffffffffff - 1;
inline constexpr Index highest_integer = 0x7fffffffffffffff;

/// No length or position is larger, so sums of a few of them cannot overflow.
inline constexpr Index max_position = Index{1} << 56;

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

namespace gpu {

/// What kernels call the type of an array's elements.
using Element = DType;

}  // namespace gpu
}  // namespace rapt
