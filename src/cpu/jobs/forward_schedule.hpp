// Cuts a forward pass, or its tangent, into pieces. It is a pure function of sizes, and reads no
// array.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// A sequence with too few rows to share out, whose keys are cut into splits. Each split leaves a
/// state, and the states are merged in order.
struct SplitSequence {
  Index placement;
  Index first_key;  ///< Splits start at multiples of their size, whatever the threads.
  Index split_keys;
  Index splits;
  Index first_state;  ///< Counted in rows, over all such sequences.

  Range keys_of(Index split) const {
    return {first_key + split * split_keys, first_key + (split + 1) * split_keys};
  }
};

/// The same block of rows in one or more KV heads of one sequence, or several whole sequences.
struct Piece {
  Index placement;
  Range kv_heads;
  Range rows;
  double cost;         ///< An estimate, in multiply-adds of whole vectors.
  Index together = 1;  ///< See Block.

  /// If the sequence is split: its place in Schedule::split, and the splits of this piece.
  Index split = -1;
  Range splits{0, 1};

  Index sequences = 1;  ///< Those after the first have the next placements, and run all their rows.
};

struct Schedule {
  std::vector<Piece> pieces;  ///< In the order in which workers should claim them.
  std::vector<SplitSequence> split;
  Index state_rows = 0;
  Index most_rows = 0;
  int workers = 1;
  bool is_brief = false;
};

Schedule schedule_forward(const Problem& problem, KernelShape shape, int threads);

/// The tangent pass has more to do for each pair, and splits no keys.
Schedule schedule_tangent(const Problem& problem, KernelShape shape, int threads);

/// Calls visit(placement, sequence, block) for each sequence of a piece that is not split.
template <class Visit>
void for_each_block(const Problem& problem, const Piece& piece, const Visit& visit) {
  for (Index n = 0; n < piece.sequences; ++n) {
    const Placement placement = problem.batch.placement(piece.placement + n);
    const Sequence s = problem.sequence(placement);
    const Range rows = n == 0 ? piece.rows : Range{0, s.rows()};
    visit(placement, s, Block{piece.kv_heads, rows, {0, s.keys}, piece.together});
  }
}

}  // namespace rapt::cpu
