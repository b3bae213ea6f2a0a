// The source of a mask or score function, printed once for each form of function and then kept.
#pragma once

#include <string>
#include <vector>

#include "cuda/jit/function_plan.hpp"

namespace rapt::cuda {

/// As print_mask and print_score. Equal sources have one address, so variants compare addresses.
const std::string& mask_source(const expr::Graph& function, const FunctionPlan& plan);
const std::string& score_source(const expr::Graph& function, const FunctionPlan& plan,
                                const std::vector<bool>* wanted);

}  // namespace rapt::cuda
