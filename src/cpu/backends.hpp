#pragma once

#include <vector>

#include "core/backend.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// Every CPU back end, fastest first, whether or not this machine can run it.
std::vector<const Backend*> backends();

/// The kernels of the first one that it can run.
const Kernels& fastest_kernels(DType operands = DType::f32);

/// Those with the widest vectors of float32 or float64. To find them asks nothing of the system.
const Kernels& widest_kernels(DType real);

}  // namespace rapt::cpu
