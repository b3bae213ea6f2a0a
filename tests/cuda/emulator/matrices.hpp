// The instructions that spread a matrix over the lanes of a warp.
#pragma once

#include <array>
#include <cstdint>

#include "emulator/launch.hpp"

namespace rapt::emulator {

/// Where one lane keeps its operands of `multiply_add_matrices`.
struct Fragments {
  float* c;
  const std::uint32_t* a;
  std::uint64_t b;
};

/// Each sum of 16 products is rounded at every step, and then added to c. Tensor cores keep more
/// bits and truncate, so their last bits differ.
void multiply_add(const std::array<Fragments, warp_size>& lanes, bool is_bfloat16);

/// The 16 bytes at the place that each lane gave to `load_matrices`.
using Rows = std::array<std::array<std::uint16_t, 8>, warp_size>;

/// Writes the four words that a lane receives.
void deal_rows(const Rows& rows, bool transposed, int lane, std::uint32_t* to);

}  // namespace rapt::emulator
