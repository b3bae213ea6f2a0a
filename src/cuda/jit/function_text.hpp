// Prints mask and score functions as source, in terms of the headers in device/score. Sources are
// kept by FunctionPlan::form, so a printer may read nothing of a function that its form leaves out.
#pragma once

#include <string>
#include <vector>

#include "cuda/jit/function_plan.hpp"

namespace rapt::cuda {

/// `mask_function` and `mask_visibility`. Without a function, they show everything.
std::string print_mask(const expr::Graph& function, const FunctionPlan& plan);
std::string print_no_mask();

/// `score_function` and `score_derivative`, which adds to the gradients of the `wanted` tables. If
/// no pass will call that, `wanted` is null. Without a function, they change nothing.
std::string print_score(const expr::Graph& function, const FunctionPlan& plan,
                        const std::vector<bool>* wanted);
std::string print_no_score();

/// These call print_mask and print_score once for each form. Equal sources have one address, so
/// variants compare addresses.
const std::string& mask_source(const expr::Graph& function, const FunctionPlan& plan);
const std::string& score_source(const expr::Graph& function, const FunctionPlan& plan,
                                const std::vector<bool>* wanted);

/// Whether a function may read a table out of range, and whether it may fault at all, in any call.
bool may_miss_a_table(const expr::Graph& function);
bool may_fault(const expr::Graph& function, const FunctionPlan& plan);

}  // namespace rapt::cuda
