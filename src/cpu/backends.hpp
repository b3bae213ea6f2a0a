#pragma once

#include <vector>

#include "core/backend.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// Every CPU back end, fastest first, whether or not this machine can run it.
std::vector<const Backend*> backends();

/// The kernels of the first one that it can run, for operands that are not float64.
const Kernels& fastest_kernels(DType operands = DType::f32);

}  // namespace rapt::cpu
