// Plans the CPU's jobs over the kernels of one instruction set.
#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

std::unique_ptr<Job> plan_forward(const Kernels& kernels, const Problem& problem,
                                  const Outputs& outputs, int threads);

std::unique_ptr<Job> plan_tangent(const Kernels& kernels, const Problem& problem,
                                  const TangentArrays& arrays, int threads);

std::unique_ptr<Job> plan_merge(const Kernels& kernels, const Merge& merge, int threads);

std::unique_ptr<Job> plan_weights(const Kernels& kernels, const Problem& problem,
                                  const ChosenWeights& chosen, int threads);

std::unique_ptr<Job> plan_key_weights(const Kernels& kernels, const Problem& problem,
                                      const KeyWeights& totals, int threads);

}  // namespace rapt::cpu
