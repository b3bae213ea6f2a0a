// Arrays and numbers, in the form in which a kernel's parameter holds them.
#pragma once

#include <cstdint>

#include "portable/types.hpp"

namespace rapt::gpu {

/// Indexed [entry][head][row][column]. Strides are in bytes, and 0 along a broadcast axis.
struct Array {
  char* data;  ///< Null if the array is absent or empty.
  Index entry_stride;
  Index head_stride;
  Index row_stride;
  Index column_stride;
  Element type;
  int batch_strides;  ///< With several batch axes, the word at which their strides begin.
};

/// The words that an Array takes among a kernel's arguments, one for each member.
inline constexpr int words_per_array = 7;

/// What the stored numbers of K or V are multiplied by: `common`, and each head's if it has one.
struct Scale {
  double common;
  Array of_heads;
};

/// In both precisions, so that a kernel reads either straight from its parameter.
struct Number {
  double wide;
  float narrow;
};

/// Divides numbers from 0 up to 2^31 by a multiplication.
struct Divisor {
  int value;
  std::uint32_t multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    int shift = 31;
    while ((Index{1} << (shift - 31)) < value) ++shift;
    return {value, static_cast<std::uint32_t>(((Index{1} << shift) + value - 1) / value), shift};
  }

  constexpr int quotient(int n) const {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(n)} * multiplier >> shift);
  }
};

}  // namespace rapt::gpu
