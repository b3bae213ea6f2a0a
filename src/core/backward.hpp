#pragma once

#include <vector>

#include "core/problem.hpp"

namespace rapt {

/// What a problem's backward pass reads and writes, beyond the problem's own inputs.
struct BackwardArrays {
  Operand out;
  Operand statistics;
  bool has_lse = false;  ///< Whether `statistics` is an lse. See Saved::lse.
  Operand grad_out;
  Operand grad_lse;

  MutableOperand grad_q;
  MutableOperand grad_k;
  MutableOperand grad_v;
  std::vector<MutableOperand> grad_biases;  ///< One for each bias, absent if not wanted.
  std::vector<MutableOperand> grad_tables;  ///< One for each table, absent if not wanted.
  MutableOperand grad_sinks;
  bool is_deterministic = false;  ///< See Gradients::deterministic.

  SequenceGradients sequence(const Batch& batch, const Placement& placement) const;

  /// The gradients that are wanted.
  std::vector<const MutableOperand*> wanted() const;
};

/// The axes along which one element of a bias serves several scores.
struct Sharing {
  unsigned batch_axes = 0;  ///< A bit for each.
  bool heads = false;
  bool queries = false;
  bool keys = false;

  bool any() const { return batch_axes != 0 || heads || queries || keys; }
};

Sharing sharing_of(const Problem& problem, const Operand& bias);

/// The bias's own type, unless its gradient is a sum and that type is too narrow to sum in.
DType gradient_type_of(const Problem& problem, const Operand& bias);

}  // namespace rapt
