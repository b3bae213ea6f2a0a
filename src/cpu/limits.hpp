// Measures what the machine can do, so that a benchmark can give each kernel's share of it.
#pragma once

#include "rapt/threads.hpp"

namespace rapt::cpu {

/// Float32 FLOP/s of multiply-adds with the widest instruction set. It takes about 30 ms.
double measure_peak(int threads, ParallelFor parallel_for);

/// Bytes per second read from a buffer much larger than the caches; the best of a few passes.
double measure_bandwidth(int threads, ParallelFor parallel_for);

}  // namespace rapt::cpu
