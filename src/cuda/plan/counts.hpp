// The arithmetic that sizes launches.
#pragma once

#include <functional>
#include <numeric>

#include "base/index.hpp"
#include "rapt/tensor.hpp"

namespace rapt::cuda {

inline Index count_of(const Dims& shape) {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies{});
}

inline Index blocks_for(Index count, Index per_block) {
  return (count + per_block - 1) / per_block;
}

constexpr int round_up(int x, int unit) { return (x + unit - 1) / unit * unit; }

}  // namespace rapt::cuda
