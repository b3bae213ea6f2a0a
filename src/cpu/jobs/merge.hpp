#pragma once

#include <memory>

#include "core/backend.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

std::unique_ptr<Job> plan_merge(const Kernels& kernels, const Merge& merge, int threads);

}  // namespace rapt::cpu
