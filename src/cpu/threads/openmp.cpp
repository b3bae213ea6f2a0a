#include "cpu/threads/openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>

#include "cpu/threads/count.hpp"

namespace rapt::cpu {
namespace {

/// Whether Linux marks this process as forked and not replaced by exec. A fork handler alone would
/// miss a child that loads Rapt only after the fork.
bool was_forked() noexcept {
  constexpr unsigned long forked_without_exec = 0x40;
  // The flags are the ninth field. The second is a name in brackets, which may hold spaces.
  const std::string status = contents_of("/proc/self/stat");
  std::size_t at = status.rfind(')');
  for (int field = 3; field <= 9 && at != std::string::npos; ++field) at = status.find(' ', at + 1);
  return at != std::string::npos &&
         (std::strtoul(status.c_str() + at, nullptr, 10) & forked_without_exec) != 0;
}

std::atomic<bool> forked = was_forked();

const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

/// The function that `library` calls by this name. A preloaded runtime, such as Intel's, takes the
/// place of the one that the library was linked with, and only it knows the CPUs of its threads.
void* bound_in(void* library, const char* name) {
  void* linked = dlsym(library, name);
  if (linked == nullptr) return nullptr;
  void* preloaded = dlsym(RTLD_DEFAULT, name);
  return preloaded != nullptr ? preloaded : linked;
}

}  // namespace

std::optional<BorrowedOpenMp> BorrowedOpenMp::of_library(const char* path) {
  // The handle is kept for good, so that the runtime cannot be unloaded under us.
  void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return {};
  // The runtimes of GCC, LLVM and Intel all have these entry points.
  void* parallel = bound_in(library, "GOMP_parallel");
  void* count_cpus = bound_in(library, "omp_get_num_procs");
  if (parallel == nullptr || count_cpus == nullptr) return {};
  return BorrowedOpenMp(reinterpret_cast<Parallel>(parallel),
                        reinterpret_cast<CountCpus>(count_cpus));
}

bool BorrowedOpenMp::is_safe() { return !forked; }

void BorrowedOpenMp::run(int host_threads, int count, Task task) const {
  // Indices are claimed, as a runtime may grant fewer threads than it is asked for.
  std::atomic<int> next = 0;
  auto serve = [&] {
    for (int index = next++; index < count; index = next++) task(index);
  };
  parallel_([](void* body) { (*static_cast<decltype(serve)*>(body))(); }, &serve,
            std::max(host_threads, count), 0);
}

}  // namespace rapt::cpu
