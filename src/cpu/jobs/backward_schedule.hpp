// Cuts a backward pass into phases of pieces. It is a pure function of sizes, and reads no array.
//
// dQ sums over keys and dK over rows, so the cells of one KV head depend on each other. Where there
// are heads enough, each goes whole to one worker. Otherwise its cells run as a wavefront: a phase
// holds one diagonal, whose cells share no row and no key. Either way each sum has the same order,
// keys forwards and rows backwards. Backwards, the diagonals follow a causal or windowed band.
#pragma once

#include <vector>

#include "core/backward.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// One KV head of one sequence, or all those of a small one that shares no gradient.
struct Unit {
  Index placement;
  Index kv_head;
  Index replica = 0;  ///< Which copy of the shared gradients it adds to: see BiasGradients.
  Index kv_heads = 1;
};

struct BackwardPiece {
  Range units;  ///< Run one after another.

  /// A cell of a wavefront has rows and keys, and its unit's sums lie in shared memory.
  bool is_cell = false;
  Range rows{};
  Range keys{};
  std::size_t sums_offset = 0;

  double cost = 0;
};

struct BackwardSchedule {
  std::vector<Unit> units;
  std::vector<std::vector<BackwardPiece>> phases;
  int workers = 1;
  bool is_brief = false;
  Index replicas = 1;
  Index most_keys = 0;  ///< Among the units that run whole.
  std::size_t shared_bytes = 0;
};

/// The bytes of a unit's sums in a wavefront: those of its keys, and after them those of its rows.
std::size_t wavefront_sum_bytes(const Kernels& kernels, HeadSizes sizes, Index rows, Index keys);

BackwardSchedule schedule_backward(const Problem& problem, const BackwardArrays& arrays,
                                   const Kernels& kernels, int threads, bool is_tangent = false);

}  // namespace rapt::cpu
