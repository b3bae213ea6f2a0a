#pragma once

#include "core/backend.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

std::unique_ptr<Job> plan_weights(const Kernels& kernels, const Problem& problem,
                                  const ChosenWeights& chosen, int threads);

std::unique_ptr<Job> plan_key_weights(const Kernels& kernels, const Problem& problem,
                                      const KeyWeights& totals, int threads);

}  // namespace rapt::cpu
