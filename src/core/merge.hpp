#pragma once

#include <vector>

#include "core/problem.hpp"
#include "rapt/merge.hpp"

namespace rapt {

/// A valid merge of partial results.
struct Merge {
  struct Part {
    Operand out;
    Operand lse;
  };

  /// What the parts tell of the call that they answer: its batch, query heads, value size, type
  /// of sums and stream. It has no arrays.
  Problem call;
  std::vector<Part> parts;
  Outputs outputs;

  State state(const Part& part, Index entry) const {
    return {part.out.slice(call.batch.shape, entry), part.lse.slice(call.batch.shape, entry), {}};
  }
  SequenceOutputs outputs_of(Index entry) const {
    return outputs.sequence(call.batch, call.batch.placement(entry));
  }
};

Merge describe_merge(const std::vector<TensorView>& outputs, const std::vector<TensorView>& lses,
                     const MutableTensorView& out, const MergeOptions& options);

}  // namespace rapt
