#pragma once

#include "core/problem.hpp"
#include "cuda/plan/queue.hpp"
#include "portable/calls.hpp"

namespace rapt::cuda {

/// How the problem's tokens divide into sequences. If the host has left anything unchecked, this
/// queues the kernel that checks it and writes the placements.
gpu::Batch place_sequences(Queue& queue, const Problem& problem);

}  // namespace rapt::cuda
