#pragma once

#include <memory>
#include <vector>

#include "core/backend.hpp"
#include "core/cache_write.hpp"

namespace rapt::cuda {

/// cuda-sm80 and cuda-generic, fastest first. Listing them touches no GPU.
std::vector<const Backend*> backends();

/// One pair of kernels serves every GPU. Throws BackendError if they cannot run.
std::unique_ptr<Job> plan_write(const CacheWrite& write);

}  // namespace rapt::cuda
