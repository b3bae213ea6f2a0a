#pragma once

#include <vector>

#include "expr/graph.hpp"

namespace rapt::expr {

/// Which nodes decide something that a last bit could flip, such as a bucket's number. They must be
/// exactly what PyTorch computes. What depends on the score is never that exact anyway.
std::vector<bool> find_decisive(const Graph& graph);

}  // namespace rapt::expr
