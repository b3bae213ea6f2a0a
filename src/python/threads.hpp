#pragma once

#include <optional>

#include "cpu/threads/count.hpp"
#include "cpu/threads/openmp.hpp"

namespace rapt::python {

/// The threads of one call: PyTorch's where they can be borrowed, and otherwise Rapt's. Make it
/// while holding the GIL. It is a ParallelFor, which needs no GIL.
class Threads {
 public:
  /// `torch_threads` is torch.get_num_threads(), or 0 if PyTorch has not been imported.
  explicit Threads(int torch_threads);

  int count() const { return count_.count; }
  std::string_view source() const { return count_.source; }
  int usable_cpus() const { return cpu::usable_cpus(pool_cpus()); }
  bool borrowed() const { return openmp_.has_value(); }

  void operator()(int count, Task task) const;

 private:
  std::optional<int> pool_cpus() const {
    return openmp_ ? std::optional(openmp_->cpus()) : std::nullopt;
  }

  int torch_threads_;
  std::optional<cpu::BorrowedOpenMp> openmp_;
  cpu::ThreadCount count_;
};

}  // namespace rapt::python
