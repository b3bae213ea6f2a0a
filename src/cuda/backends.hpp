#pragma once

#include <memory>
#include <vector>

#include "core/append.hpp"
#include "core/backend.hpp"
#include "core/cache_write.hpp"

namespace rapt::cuda {

/// cuda-sm80 and cuda-generic, fastest first. Listing them touches no GPU.
std::vector<const Backend*> backends();

/// The same kernels serve every GPU. These throw BackendError if they cannot run.
std::unique_ptr<Job> plan_write(const CacheWrite& write);
std::unique_ptr<Job> plan_append(const Append& step);

}  // namespace rapt::cuda
