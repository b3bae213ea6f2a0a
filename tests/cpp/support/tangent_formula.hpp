// Both tangent passes in float64, with every derivative worked by hand. The reference has dual
// numbers instead, so the two share no rule.
#pragma once

#include <optional>
#include <vector>

#include "support/call.hpp"

namespace rapt::test {

/// The tangent of one array, in row-major order.
struct Motion {
  std::vector<double> values;
  std::vector<double> magnitude;  ///< The whole formula on absolute values.
  std::vector<double> terms;      ///< The absolute values of just the last product's terms, summed.
};

struct TangentEvaluation {
  std::vector<Motion> results;  ///< Of out and lse, and then of the gradients of wanted_of.
  double score_size;            ///< N of accuracy.hpp.
};

/// There are gradients if `given` has that of out. With `stored_out`, the formula goes on from that
/// and from `tangents.out` in place of its own, as kernels do.
TangentEvaluation evaluate_tangents(const Call& call, const Tangents& tangents,
                                    const std::optional<Gradients>& given,
                                    const std::optional<TensorView>& stored_out = {});

}  // namespace rapt::test
