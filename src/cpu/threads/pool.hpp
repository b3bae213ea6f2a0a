#pragma once

#include <chrono>
#include <thread>

#include "rapt/threads.hpp"

namespace rapt::cpu {

/// Waking a sleeping thread takes about this long, so waiting this long first at most doubles the
/// cost, and calls that follow each other closely find the threads awake.
inline constexpr std::chrono::microseconds patience{50};

template <class Condition>
void spin_until(const Condition& condition) {
  // The shortest waits are over sooner than the clock could be read and the core yielded.
  for (int turn = 0; turn < 2000; ++turn) {
    if (condition()) return;
  }
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

/// A ParallelFor on Rapt's own threads, which start when first needed. The caller works too, so
/// the call finishes even if no thread can be started, or all are busy with other callers. It is
/// safe to use again in a forked child.
void run_on_pool(int count, Task task);

/// A ParallelFor for brief jobs. It uses the pool only while such jobs follow each other closely
/// enough to keep its threads awake, and otherwise runs every task on the caller.
void run_on_pool_if_awake(int count, Task task);

/// The ParallelFor that suits a job.
inline auto* pool_for(bool is_brief) { return is_brief ? run_on_pool_if_awake : run_on_pool; }

}  // namespace rapt::cpu
