#include "emulator/matrices.hpp"

#include <cstddef>

#include "emulator/numbers.hpp"

namespace rapt::emulator {
namespace {

template <float value_of(std::uint32_t)>
void multiply_add_as(const std::array<Fragments, warp_size>& lanes) {
  float a[16][16];
  float b[16][8];
  for (std::size_t lane = 0; lane < warp_size; ++lane) {
    const std::size_t g = lane / 4;
    const std::size_t pair = lane % 4 * 2;
    for (std::size_t word = 0; word < 4; ++word) {
      float* two = &a[g + word % 2 * 8][pair + word / 2 * 8];
      two[0] = value_of(lanes[lane].a[word] & 0xffff);
      two[1] = value_of(lanes[lane].a[word] >> 16);
    }
    for (std::size_t half = 0; half < 4; ++half) {
      b[pair + half % 2 + half / 2 * 8][g] = value_of(lanes[lane].b >> (16 * half) & 0xffff);
    }
  }

  for (std::size_t row = 0; row < 16; ++row) {
    using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
    Four sums[2] = {};
    for (std::size_t k = 0; k < 16; ++k) {
      sums[0] += a[row][k] * *reinterpret_cast<const Four*>(&b[k][0]);
      sums[1] += a[row][k] * *reinterpret_cast<const Four*>(&b[k][4]);
    }
    for (std::size_t column = 0; column < 8; ++column) {
      lanes[row % 8 * 4 + column / 2].c[row / 8 * 2 + column % 2] += sums[column / 4][column % 4];
    }
  }
}

}  // namespace

void multiply_add(const std::array<Fragments, warp_size>& lanes, bool is_bfloat16) {
  if (is_bfloat16) {
    multiply_add_as<value_of_bfloat16>(lanes);
  } else {
    multiply_add_as<value_of_float16>(lanes);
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
