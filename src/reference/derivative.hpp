// A score function's derivative at one point, by numbers. It shares nothing with the symbolic
// derivative that the kernels run, so each checks the other.
#pragma once

#include <span>

#include "core/operand.hpp"
#include "expr/evaluate.hpp"

namespace rapt::reference {

/// Carries `gradient` back from a sound answer through the nodes' `outcomes`, and returns what
/// reaches the score. What reaches a table is added to its entry of `tables`, if it has one.
/// `gradients` is scratch, with room for each node.
double backpropagate(const expr::Graph& graph, std::span<const expr::Outcome> outcomes,
                     double gradient, std::span<const MutableOperand> tables,
                     std::span<double> gradients);

}  // namespace rapt::reference
