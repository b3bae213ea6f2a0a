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

/// Rounds as tensor cores do. They form exact products, align a group of them and c to the largest
/// exponent among those, drop the bits past a fixed number, add exactly, and round toward zero.
/// From Hopper on a group is all 16 products, and keeps 25 bits of fraction; before that it is 8,
/// and keeps 24. The figures are those that Microsoft's MMA-Sim gives.
void multiply_add(const std::array<Fragments, warp_size>& lanes, bool is_bfloat16,
                  int architecture);

/// The 16 bytes at the place that each lane gave to `load_matrices`.
using Rows = std::array<std::array<std::uint16_t, 8>, warp_size>;

/// Writes the four words that a lane receives.
void deal_rows(const Rows& rows, bool transposed, int lane, std::uint32_t* to);

}  // namespace rapt::emulator
