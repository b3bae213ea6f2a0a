#include "cpu/threads/count.hpp"

#if defined(__linux__)
#include <sched.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/allocation.hpp"
#include "base/text.hpp"
#include "rapt/threads.hpp"

namespace rapt {
namespace cpu {
namespace {

constinit std::atomic<int> chosen_count = 0;

/// The CPUs that one control group pays for. "max", -1 and a missing file all mean no limit.
std::optional<int> quota_of(const std::string& group, bool version_2) {
  const std::string numbers = version_2 ? contents_of(group + "/cpu.max")
                                        : contents_of(group + "/cpu.cfs_quota_us") +
                                              contents_of(group + "/cpu.cfs_period_us");
  char* rest = nullptr;
  const double quota = std::strtod(numbers.c_str(), &rest);
  const double period = std::strtod(rest, nullptr);
  if (quota <= 0 || period <= 0) return {};
  return static_cast<int>(std::min<double>(std::ceil(quota / period), max_threads));
}

int affinity_cpus() {
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

/// OpenMP allows a list, one count for each level of nesting, and ignores what it cannot read.
std::optional<ThreadCount> from_environment() {
  const char* value = std::getenv("OMP_NUM_THREADS");
  const long count = value == nullptr ? 0 : std::strtol(value, nullptr, 10);
  if (count < 1) return {};
  return ThreadCount{static_cast<int>(std::min<long>(count, max_threads)), "OMP_NUM_THREADS"};
}

}  // namespace

std::string contents_of(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) return {};
  std::array<char, 4096> bytes{};
  const std::size_t size = std::fread(bytes.data(), 1, bytes.size(), file);
  std::fclose(file);
  return {bytes.data(), size};
}

std::optional<int> cgroup_cpus(const std::string& membership, const std::string& mount) {
  std::optional<int> tightest;
  const std::string lines = contents_of(membership);
  for (std::size_t begin = 0, end = 0; (end = lines.find('\n', begin)) != std::string::npos;
       begin = end + 1) {
    // Each line is "number:controllers:path". Version 2 names no controllers.
    const std::size_t first = lines.find(':', begin);
    const std::size_t second = lines.find(':', first + 1);
    if (first >= end || second >= end) continue;
    const std::string controllers = lines.substr(first + 1, second - first - 1);
    const bool version_2 = controllers.empty();
    if (!version_2 && text(",", controllers, ",").find(",cpu,") == std::string::npos) continue;

    std::string path = lines.substr(second + 1, end - second - 1) + "/";
    for (std::size_t slash = 0; (slash = path.rfind('/')) != std::string::npos;) {
      path.resize(slash);
      const auto quota = quota_of(text(mount, version_2 ? "" : "/cpu", path), version_2);
      if (quota) tightest = std::min(*quota, tightest.value_or(*quota));
    }
  }
  return tightest;
}

int usable_cpus(std::optional<int> pool_cpus) {
  static const std::optional<int> quota = cgroup_cpus("/proc/self/cgroup", "/sys/fs/cgroup");
  return std::min(pool_cpus ? *pool_cpus : affinity_cpus(), quota.value_or(max_threads));
}

ThreadCount thread_count(std::optional<ThreadCount> host, std::optional<int> pool_cpus) {
  if (const int chosen = chosen_count; chosen > 0) return {chosen, "set_num_threads"};
  const std::optional<ThreadCount> wanted = host ? host : from_environment();
  const int cpus = usable_cpus(pool_cpus);
  if (wanted && wanted->count <= cpus) return *wanted;
  return {cpus, "the CPUs that this process may use"};
}

void check_thread_count(std::string_view name, long long count) {
  if (count < 1 || count > max_threads) {
    fail(name, " is ", count, "; expected 1 to ", max_threads, " threads");
  }
}

}  // namespace cpu

void set_num_threads(std::optional<int> count) {
  if (count) reporting_allocation([&] { cpu::check_thread_count("the thread count", *count); });
  cpu::chosen_count = count.value_or(0);
}

int get_num_threads() {
  return reporting_allocation("to count the CPUs", [] { return cpu::thread_count().count; });
}

}  // namespace rapt
