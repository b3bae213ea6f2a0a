#pragma once

#include "core/problem.hpp"
#include "rapt/plan.hpp"

namespace rapt {

/// Moves a problem and its outputs to other arrays. On an error neither changes.
void rebind(Problem& problem, Outputs& outputs, const Arrays& arrays);

}  // namespace rapt
