// Cuts a forward pass into pieces. It is a pure function of sizes, and reads no array.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// The same block of rows in one or more KV heads of one sequence.
struct Piece {
  Index placement;
  Range kv_heads;
  Range rows;
  double cost;  ///< An estimate, in multiply-adds of whole vectors.
};

struct Schedule {
  std::vector<Piece> pieces;  ///< In the order in which workers should claim them.
  Index most_rows = 0;
  int workers = 1;
};

Schedule schedule_forward(const Problem& problem, KernelShape shape, int threads);

}  // namespace rapt::cpu
