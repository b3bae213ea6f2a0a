// The backward pass of a score function, as another expression.
#pragma once

#include <vector>

#include "expr/graph.hpp"

namespace rapt::expr {

/// The chain rule, with PyTorch's choices where there is no slope: 0 for abs at 0, and half to each
/// side of a tied minimum or maximum.
struct Derivative {
  /// What one pair adds to the gradient of the entry that `read` reads.
  struct Term {
    Id read;
    Id gradient;
  };

  Graph graph;  ///< The function's own nodes, under their own numbers, and then the rest.
  Id grad_out;  ///< A second node of the kind `score`, which stands for the answer's gradient.
  Id by_score;
  std::vector<Term> by_reads;
};

/// `wanted` tells for each table whether its reads are to have terms. Where `grad_out` is 0, so is
/// every gradient, whatever the function's nodes hold there.
Derivative differentiate(const Graph& function, const std::vector<bool>& wanted);

}  // namespace rapt::expr
