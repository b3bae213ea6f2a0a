#pragma once

#include "rapt/threads.hpp"

namespace rapt::cpu {

/// A ParallelFor on Rapt's own threads, which start when first needed. The caller works too, so
/// the call finishes even if no thread can be started, or all are busy with other callers. It is
/// safe to use again in a forked child.
void run_on_pool(int count, Task task);

}  // namespace rapt::cpu
