// Measures what the machine can do, so that a benchmark can give each kernel's share of it.
#pragma once

#include "rapt/dtype.hpp"
#include "rapt/threads.hpp"

namespace rapt::cpu {

/// FLOP/s of the multiply-adds that the fastest kernels use for this type. It takes about 30 ms.
double measure_peak(DType operands, int threads, ParallelFor parallel_for);

/// Bytes per second read from a buffer much larger than the caches; the best of a few passes.
double measure_bandwidth(int threads, ParallelFor parallel_for);

}  // namespace rapt::cpu
