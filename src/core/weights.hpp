// Attention weights: what their two passes write, and its validation.
#pragma once

#include <vector>

#include "core/problem.hpp"
#include "rapt/weights.hpp"

namespace rapt {

/// Where the weights of some rows and heads go. The lists lie on the host whatever the device.
/// Their numbers are in range and in the caller's order, and may repeat.
struct ChosenWeights {
  std::vector<Index> rows;
  std::vector<Index> heads;
  MutableOperand out;  ///< Indexed [place in `heads`][place in `rows`][key].
};

/// Where each key's total weight goes.
struct KeyWeights {
  MutableOperand out;  ///< Indexed [KV head][key], with no columns.
};

/// A dense problem that has no values. k stands in for v, so that it is valid for any back end.
/// A mask function is built only as far as `selection` needs, so run it for no other.
Problem describe_without_values(const TensorView& q, const TensorView& k, const Options& options,
                                const Selection& selection = {});

/// Throws if the selection is out of range.
Dims weights_shape(const Problem& problem, const Selection& selection);
Dims key_weights_shape(const Problem& problem);

ChosenWeights describe_weights(const Problem& problem, const Selection& selection,
                               const MutableTensorView& out);
KeyWeights describe_key_weights(const Problem& problem, const MutableTensorView& out);

}  // namespace rapt
