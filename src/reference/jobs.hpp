// Each pass as a job, which takes the rows through definition.hpp one by one.
#pragma once

#include <memory>

#include "core/backend.hpp"

namespace rapt::reference {

std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs, int threads);
std::unique_ptr<Job> plan_tangent(const Problem& problem, const TangentArrays& arrays, int threads);
/// With `tangents`, it is the tangent of the backward pass.
std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                   const TangentArrays* tangents = nullptr);
std::unique_ptr<Job> plan_merge(const Merge& merge);
std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen, int threads);
std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                      int threads);

}  // namespace rapt::reference
