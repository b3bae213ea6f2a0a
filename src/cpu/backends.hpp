#pragma once

#include <vector>

#include "core/backend.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// Every CPU back end, fastest first, whether or not this machine can run it.
std::vector<const Backend*> backends();

/// The float kernels of the first one that it can run.
const Kernels& widest_kernels();

}  // namespace rapt::cpu
