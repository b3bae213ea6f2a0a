#pragma once

#include <optional>

#include "core/backend.hpp"
#include "cpu/threads/count.hpp"
#include "cpu/threads/openmp.hpp"

namespace rapt::python {

/// The threads of one call: PyTorch's where they can be borrowed, and otherwise Rapt's. Make it
/// while holding the GIL. It is a ParallelFor, which needs no GIL.
class Threads {
 public:
  Threads();

  int count() const { return count_on(pool_cpus()).count; }
  std::string_view source() const { return count_on(pool_cpus()).source; }
  int usable_cpus() const { return cpu::usable_cpus(pool_cpus()); }
  bool borrowed() const { return openmp_.has_value(); }

  /// The job that `plan_for` gives for count() threads. Finding the usable CPUs takes a system
  /// call, which a job too small to share among PyTorch's threads is spared.
  template <class PlanFor>
  auto plan(const PlanFor& plan_for) const {
    if (torch_threads_ == 0) return plan_for(count());
    const int most = count_on(torch_threads_).count;
    auto job = plan_for(most);
    if (job->workers() == 1) return job;
    if (const int usable = count(); usable < most) job = plan_for(usable);
    return job;
  }

  void run(const Job& job) const;
  void operator()(int count, Task task) const;

 private:
  cpu::ThreadCount count_on(std::optional<int> cpus) const;

  std::optional<int> pool_cpus() const {
    return openmp_ ? std::optional(openmp_->cpus()) : std::nullopt;
  }

  int torch_threads_;  ///< torch.get_num_threads(), or 0 if PyTorch has not been imported.
  std::optional<cpu::BorrowedOpenMp> openmp_;
};

}  // namespace rapt::python
