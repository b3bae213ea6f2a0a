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

constexpr std::int16_t exponent_of_zero = -1000;
constexpr std::int16_t exponent_of_non_finite = 3000;

inline std::int16_t exponent_of(float x, int least) {
  const auto biased = static_cast<int>(std::bit_cast<std::uint32_t>(x) >> 23 & 0xff);
  const int exponent = biased == 0xff ? exponent_of_non_finite : std::max(biased - 127, least);
  return static_cast<std::int16_t>(std::bit_cast<std::uint32_t>(x) << 1 == 0 ? exponent_of_zero
                                                                             : exponent);
}

inline float power_of_two(int exponent) { return std::bit_cast<float>((exponent + 127) << 23); }

/// The same sums as `add_group`, in float32 and integers, which are many times faster. That is
/// exact unless a sum's largest term is near an end of float32's range, or the sum may be -0. Then
/// this returns false, and has changed nothing.
__attribute__((target_clones("avx512f", "avx2", "default"))) bool add_row_quickly(
    std::array<float, square_size>& c, const Factor& a, int row, const Factor& b) {
  std::int16_t largest[square_size];
  for (int n = 0; n < square_size; ++n) largest[n] = exponent_of(c[n], -126);
  for (int k = 0; k < product_depth; ++k) {
    for (int n = 0; n < square_size; ++n) {
      largest[n] =
          std::max(largest[n], static_cast<std::int16_t>(a.exponents[k][row] + b.exponents[k][n]));
    }
  }
  int misfits = 0;
  int exponents[square_size];
  for (int n = 0; n < square_size; ++n) {
    const int is_zero = static_cast<int>(largest[n] < exponent_of_zero / 2) &
                        static_cast<int>(std::bit_cast<std::uint32_t>(c[n]) == 0);
    exponents[n] = is_zero != 0 ? 0 : largest[n];
    misfits |= static_cast<int>(std::abs(exponents[n]) > 100);
  }
  if (misfits != 0) return false;

  // A term is less than 2^27, so an int holds eight of them and c, but not sixteen.
  float scales[square_size];
  int sums[2][square_size];
  for (int n = 0; n < square_size; ++n) {
    scales[n] = power_of_two(25 - exponents[n]);
    sums[0][n] = static_cast<int>(c[n] * scales[n]);
    sums[1][n] = 0;
  }
  for (int half = 0; half < 2; ++half) {
    for (int n = 0; n < square_size; ++n) {
#pragma GCC unroll 8
      for (int k = 8 * half; k < 8 * half + 8; ++k) {
        sums[half][n] += static_cast<int>(a.values[k][row] * b.values[k][n] * scales[n]);
      }
    }
  }
  for (int n = 0; n < square_size; ++n) {
    const double sum = static_cast<double>(sums[0][n]) + sums[1][n];
    const auto cut = std::bit_cast<double>(std::bit_cast<std::uint64_t>(sum) & ~0ULL << 29);
    c[n] = static_cast<float>(cut) * power_of_two(exponents[n] - 25);
  }
  return true;
}

void add_row(std::array<float, square_size>& c, const Factor& a, int row, const Factor& b) {
  Operand<16> left;
  for (std::size_t k = 0; k < product_depth; ++k) {
    left.values[0][k] = a.values[k][row];
    left.units[0][k] = unit_of(a.values[k][row], a.least_normal);
  }
  for (std::size_t first = 0; first < square_size; first += columns) {
    Operand<columns> right;
    for (std::size_t k = 0; k < product_depth; ++k) {
      for (std::size_t n = 0; n < columns; ++n) {
        right.values[k][n] = b.values[k][first + n];
        right.units[k][n] = unit_of(b.values[k][first + n], b.least_normal);
      }
    }
    float sums[columns];
    std::copy_n(&c[first], columns, sums);
    add_group(sums, left, 0, right, 0, product_depth, 0x1p25);
    std::copy_n(sums, columns, &c[first]);
  }
}

__attribute__((target_clones("avx512f", "avx2", "default"))) void decode(Factor& factor,
                                                                         const Bits& bits,
                                                                         bool is_bfloat16) {
  for (int k = 0; k < product_depth; ++k) {
    for (int n = 0; n < square_size; ++n) {
      const float x = is_bfloat16 ? value_of_bfloat16(bits[k][n]) : value_of_float16(bits[k][n]);
      factor.values[k][n] = x;
      factor.exponents[k][n] = exponent_of(x, is_bfloat16 ? -126 : -14);
    }
  }
}

}  // namespace

Factor::Factor(const Bits& bits, bool is_bfloat16)
    : least_normal(is_bfloat16 ? 0x1p-126 : 0x1p-14) {
  decode(*this, bits, is_bfloat16);
}

void multiply_add(Square& c, const Factor& a, const Factor& b) {
  for (int row = 0; row < square_size; ++row) {
    if (!add_row_quickly(c[row], a, row, b)) add_row(c[row], a, row, b);
  }
}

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

void collect_rows(Rows& rows, int lane, const std::uint32_t* from) {
  const int pair = lane % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix) {
    rows[8 * matrix + lane / 4][pair] = from[matrix] & 0xffff;
    rows[8 * matrix + lane / 4][pair + 1] = from[matrix] >> 16;
  }
}

}  // namespace rapt::emulator
