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

inline constexpr int square_size = 64;
inline constexpr int product_depth = 16;

/// The sums of a warpgroup's product, by row and column.
using Square = std::array<std::array<float, square_size>, square_size>;

/// Either operand of a warpgroup's product, with the summed axis first.
template <class T>
using Steps = std::array<std::array<T, square_size>, product_depth>;
using Bits = Steps<std::uint16_t>;

struct Factor {
  Factor(const Bits& bits, bool is_bfloat16);

  alignas(64) Steps<float> values;
  Steps<std::int16_t> exponents;  ///< Far below all others for 0, and far above if not finite.
  double least_normal;
};

/// Rounds as the other `multiply_add` does on Hopper.
void multiply_add(Square& c, const Factor& a, const Factor& b);

/// The 16 bytes at the place that each lane gave to `load_matrices`.
using Rows = std::array<std::array<std::uint16_t, 8>, warp_size>;

/// Writes the four words that a lane receives.
void deal_rows(const Rows& rows, bool transposed, int lane, std::uint32_t* to);

/// The reverse, for rows that are not transposed.
void collect_rows(Rows& rows, int lane, const std::uint32_t* from);

}  // namespace rapt::emulator
