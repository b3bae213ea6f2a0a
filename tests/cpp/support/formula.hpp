// Attention as a framework would compute it unfused: whole rows of scores, rounded after each step.
// It shows how much error a type must be allowed. As it shares no indexing with the library, it
// also checks the reference.
#pragma once

#include <vector>

#include "support/call.hpp"

namespace rapt::test {

/// Arrays are in row-major order.
struct Evaluation {
  std::vector<double> out;
  std::vector<double> lse;
  std::vector<double> out_magnitude;  ///< P|V|.
  /// The largest mean, under a row's weights, of the sizes of its ALiBi, bias and sink terms.
  double added_size = 0;
  /// scale · largest ‖q‖ · largest ‖k‖.
  double product_size = 0;
};

Evaluation evaluate(const Call& call, DType precision);

/// Whether query `i` of head `h` sees key `j`.
bool sees(const Call& call, const Member& member, Index h, Index i, Index j);

}  // namespace rapt::test
