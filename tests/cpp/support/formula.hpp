// Attention as a framework would compute it unfused: whole rows of scores, rounded after each step.
// It shows how much error a type must be allowed. As it shares no indexing with the library, it
// also checks the reference.
#pragma once

#include <optional>
#include <vector>

#include "support/call.hpp"

namespace rapt::test {

struct Derivative {
  std::vector<double> values;
  /// The same sums on absolute values. In place of dS they have A = P (F |dO||V|ᵀ + |dlse|), where
  /// F is what dropout multiplies by. Where F is 0, the row's mean of the first term stands in.
  std::vector<double> magnitude;
};

/// Arrays are in row-major order.
struct Evaluation {
  std::vector<double> out;
  std::vector<double> lse;
  std::vector<double> out_magnitude;    ///< P|V|.
  std::vector<Derivative> derivatives;  ///< Of q, k, v, each bias, each table, and any sinks.
  /// The largest mean, under a row's weights, of the sizes of its ALiBi, bias and sink terms, and
  /// of what a score function changes.
  double added_size = 0;
  /// scale · largest ‖q‖ · largest ‖k‖.
  double product_size = 0;
};

/// There are derivatives if `given` has the gradient of out.
Evaluation evaluate(const Call& call, DType precision, const std::optional<Gradients>& given = {});

/// Whether query `i` of head `h` sees key `j`.
bool sees(const Call& call, const Member& member, Index h, Index i, Index j);

}  // namespace rapt::test
