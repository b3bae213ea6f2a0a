// A score function's derivatives at one point, by numbers. They share nothing with the symbolic
// ones that the kernels run, so each checks the other.
#pragma once

#include <span>

#include "core/operand.hpp"
#include "expr/evaluate.hpp"
#include "reference/dual.hpp"

namespace rapt::reference {

/// A function that has been evaluated, with a sound answer. Each span has an entry for each node.
struct Tape {
  const expr::Graph& graph;
  std::span<const expr::Outcome> outcomes;
  std::span<double> tangents;
  std::span<Dual> gradients;

  /// Finds each node's tangent from those of the score and the tables, and returns the answer's.
  double push_forward(double of_score, std::span<const Operand> of_tables) const;

  /// Carries `gradient` back from the answer, and returns what reaches the score. What reaches a
  /// table is added to its entry of `tables`, if it has one. A Dual needs `push_forward` first.
  template <class Number>
  Number backpropagate(Number gradient, std::span<const MutableOperand> tables) const;
};

}  // namespace rapt::reference
