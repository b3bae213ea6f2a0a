#pragma once

#include "dispatch/perform.hpp"

namespace rapt::test {

/// Plans for several threads, and then runs their tasks on this one, the last first.
struct SerialHost {
  int threads = 1;
  Overrides overrides{};
  int* tasks_run = nullptr;

  template <class PlanFor>
  auto plan(const PlanFor& plan_for) const {
    return plan_for(threads);
  }

  void run(const Job& job) const {
    rapt::run(job, [&](int count, Task task) {
      if (tasks_run != nullptr) *tasks_run = count;
      while (count > 0) task(--count);
    });
  }

  void merge(const MergeArrays& arrays, const MergeOptions& options) const {
    const Merge parts = describe_merge(arrays, options);
    perform(*this, parts.call, parts);
  }
};

}  // namespace rapt::test
