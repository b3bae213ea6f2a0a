// Runs a planned job. The caller then raises its problem's fault, if there is one.
#pragma once

#include "base/allocation.hpp"
#include "core/backend.hpp"
#include "rapt/threads.hpp"

namespace rapt {

/// Allocates nothing. `workspace` is aligned, and as large as the job asks. Under a Watch it may
/// throw Interrupted.
void run(const Job& job, std::byte* workspace, ParallelFor parallel_for);

/// The same with a workspace that the job allocates.
void run(const Job& job, ParallelFor parallel_for);

/// The same on this thread alone.
void run_alone(const Job& job);

}  // namespace rapt
