#include "emulator/matrices.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "emulator/numbers.hpp"

namespace rapt::emulator {
namespace {

constexpr std::size_t columns = 8;

/// The power of 2 that a number's exponent stands for, which for a subnormal one is `least_normal`.
/// It is 0 for 0, which takes no part in the alignment, and infinite if the number is not finite.
double unit_of(double x, double least_normal) {
  const auto power = std::bit_cast<double>(std::bit_cast<std::uint64_t>(x) & 0x7ffULL << 52);
  return x == 0 ? 0 : std::max(power, least_normal);
}

template <std::size_t width>
struct Operand {
  double values[16][width];
  double units[16][width];
};

float toward_zero(double x) {
  const auto nearest = static_cast<float>(x);
  const bool is_beyond = std::fabs(double{nearest}) > std::fabs(x) && std::fabs(x) < 0x1p128;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(nearest) - (is_beyond ? 1 : 0));
}

/// Adds the products from `first` up to `end` to a row of c. A double holds all of this exactly.
__attribute__((target_clones("avx2", "default"))) void add_group(
    float (&c)[columns], const Operand<16>& a, std::size_t row, const Operand<columns>& b,
    std::size_t first, std::size_t end, double kept_fraction) {
  double largest[columns];
  double exact[columns];
  for (std::size_t n = 0; n < columns; ++n) {
    largest[n] = std::max(unit_of(c[n], 0x1p-126), 0x1p-300);
    exact[n] = c[n];
  }
  for (std::size_t k = first; k < end; ++k) {
    for (std::size_t n = 0; n < columns; ++n) {
      largest[n] = std::max(largest[n], a.units[row][k] * b.units[k][n]);
      exact[n] += a.values[row][k] * b.values[k][n];
    }
  }
  double scales[columns];
  double sums[columns];
  for (std::size_t n = 0; n < columns; ++n) {
    scales[n] = kept_fraction / largest[n];
    sums[n] = std::trunc(c[n] * scales[n]);
  }
  for (std::size_t k = first; k < end; ++k) {
    for (std::size_t n = 0; n < columns; ++n) {
      sums[n] += std::trunc(a.values[row][k] * b.values[k][n] * scales[n]);
    }
  }
  for (std::size_t n = 0; n < columns; ++n) {
    c[n] =
        std::isfinite(exact[n]) ? toward_zero(sums[n] / scales[n]) : static_cast<float>(exact[n]);
  }
}

}  // namespace

void multiply_add(const std::array<Fragments, warp_size>& lanes, bool is_bfloat16,
                  int architecture) {
  const auto set = [&](auto& operand, std::size_t row, std::size_t column, std::uint64_t bits) {
    const double x =
        is_bfloat16 ? value_of_bfloat16(bits & 0xffff) : value_of_float16(bits & 0xffff);
    operand.values[row][column] = x;
    operand.units[row][column] = unit_of(x, is_bfloat16 ? 0x1p-126 : 0x1p-14);
  };
  Operand<16> a;
  Operand<columns> b;
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    const std::size_t g = lane / 4;
    const std::size_t pair = lane % 4 * 2;
    for (std::size_t half = 0; half < 8; ++half) {
      set(a, g + half / 2 % 2 * 8, pair + half % 2 + half / 4 * 8,
          lanes[lane].a[half / 2] >> (half % 2 * 16));
    }
    for (std::size_t half = 0; half < 4; ++half) {
      set(b, pair + half % 2 + half / 2 * 8, g, lanes[lane].b >> (16 * half));
    }
  }

  const std::size_t group = architecture >= 90 ? 16 : 8;
  const double kept_fraction = architecture >= 90 ? 0x1p25 : 0x1p24;
  for (std::size_t row = 0; row < 16; ++row) {
    const auto element = [&](std::size_t n) -> float& {
      return lanes[row % 8 * 4 + n / 2].c[row / 8 * 2 + n % 2];
    };
    float c[columns];
    for (std::size_t n = 0; n < columns; ++n) c[n] = element(n);
    for (std::size_t k = 0; k < 16; k += group)
      add_group(c, a, row, b, k, k + group, kept_fraction);
    for (std::size_t n = 0; n < columns; ++n) element(n) = c[n];
  }
}

void deal_rows(const Rows& rows, bool transposed, int lane, std::uint32_t* to) {
  const int g = lane / 4;
  const int pair = lane % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int across) -> std::uint32_t {
      return transposed ? rows[8 * matrix + across][g] : rows[8 * matrix + g][across];
    };
    to[matrix] = element(pair) | element(pair + 1) << 16;
  }
}

}  // namespace rapt::emulator
