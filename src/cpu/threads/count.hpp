// How many threads a call may use.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace rapt::cpu {

inline constexpr int max_threads = 4096;

struct ThreadCount {
  int count;
  std::string_view source;  ///< What decided it, in words.
};

/// The count given to set_num_threads. Otherwise that of the host framework or, if there is none,
/// OMP_NUM_THREADS; either is capped by the usable CPUs.
ThreadCount thread_count(std::optional<ThreadCount> host = {}, std::optional<int> pool_cpus = {});

/// Throws unless `count` is a possible number of threads.
void check_thread_count(std::string_view name, long long count);

/// The CPUs in this thread's affinity mask, or fewer if a container's quota pays for fewer.
/// A borrowed pool knows its own CPUs, which then stand in for the mask.
int usable_cpus(std::optional<int> pool_cpus = {});

/// The first 4 KiB of a file in which Linux describes the process, or nothing if it is unreadable.
std::string contents_of(const std::string& path);

/// The tightest CPU quota, rounded up, on the control groups listed in the file `membership` and
/// on their parents. `mount` is where the hierarchies are. Both versions are understood.
std::optional<int> cgroup_cpus(const std::string& membership, const std::string& mount);

}  // namespace rapt::cpu
