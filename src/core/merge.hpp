#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/problem.hpp"
#include "rapt/merge.hpp"

namespace rapt {

/// A valid merge of partial results.
struct Merge {
  struct Part {
    Operand out;
    Operand weight;  ///< The part's lse, or its two columns of statistics.
  };

  /// What the parts tell of the call that they answer: its batch, query heads, value size, type
  /// of sums and stream. It has no arrays.
  Problem call;
  std::vector<Part> parts;
  Outputs outputs;

  State state(const Part& part, Index entry) const {
    const Slice max = part.weight.slice(call.batch.shape, entry);
    Slice sum = outputs.statistics ? max : Slice{};
    if (sum) sum.data += sum.column_stride;
    return {part.out.slice(call.batch.shape, entry), max, sum};
  }
  SequenceOutputs outputs_of(Index entry) const {
    return outputs.sequence(call.batch, call.batch.placement(entry));
  }
};

/// What is merged, and where to.
struct MergeArrays {
  std::span<const TensorView> outputs;
  std::span<const TensorView> weights;  ///< Statistics if `statistics` is given, or else lses.
  MutableTensorView out;
  std::optional<MutableTensorView> statistics{};
};

Merge describe_merge(const MergeArrays& arrays, const MergeOptions& options);

}  // namespace rapt
