// The derivatives of a score function, as other expressions.
#pragma once

#include <optional>
#include <span>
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

/// The forward-mode derivative: the answer's tangent is slope · (the score's tangent) + drift.
///
/// Both parts are ordinary score functions, so whatever runs or differentiates a function serves
/// them too. Their tables are the function's, and then the tangents that were given, in order.
struct Linearisation {
  Graph slope;
  std::optional<Graph> drift;  ///< Absent if no table's tangent reaches the answer.
};

/// `tangents` has no entry, or one for each table, of that table's shape and type.
Linearisation linearise(const Graph& function, std::span<const std::optional<TensorView>> tangents);

}  // namespace rapt::expr
