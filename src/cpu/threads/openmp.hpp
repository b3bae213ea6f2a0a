#pragma once

#include <optional>

#include "rapt/threads.hpp"

namespace rapt::cpu {

/// The OpenMP threads of a library that is already loaded, borrowed without linking to OpenMP.
/// Its threads spin between the host's operations, and a second pool would fight them for cores.
class BorrowedOpenMp {
 public:
  /// The runtime that the shared object at `path` uses, if it is loaded and has one.
  static std::optional<BorrowedOpenMp> of_library(const char* path);

  /// False in a forked child, where GCC's runtime would wait for threads that are gone.
  static bool is_safe();

  /// The CPUs that its threads may use. The caller's own affinity does not tell, as OMP_PROC_BIND
  /// pins the caller to one of them.
  int cpus() const { return count_cpus_(); }

  /// A ParallelFor. The team has the host's usual size at least, since GCC's runtime ends the
  /// threads that a smaller team leaves out, and must then start them again.
  void run(int host_threads, int count, Task task) const;

 private:
  using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

  using CountCpus = int (*)();

  BorrowedOpenMp(Parallel parallel, CountCpus count_cpus)
      : parallel_(parallel), count_cpus_(count_cpus) {}

  Parallel parallel_;
  CountCpus count_cpus_;
};

}  // namespace rapt::cpu
