#include "cpu/limits.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "cpu/backends.hpp"

namespace rapt::cpu {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

double measure_peak(DType operands, int threads, ParallelFor parallel_for) {
  const Kernels& kernels = fastest_kernels(operands);
  std::vector<double> flops(threads);
  const auto rate_over = [&](double seconds) {
    const auto start = Clock::now();
    parallel_for(threads, [&](int worker) {
      double done = 0;
      while (seconds_since(start) < seconds) done += kernels.burn_flops(10'000);
      flops[worker] = done;
    });
    return std::accumulate(flops.begin(), flops.end(), 0.0) / seconds_since(start);
  };
  rate_over(0.005);  // Wakes the threads, and lets the cores settle at their vector clock.
  return rate_over(0.025);
}

double measure_bandwidth(int threads, ParallelFor parallel_for) {
  struct alignas(4096) Chunk {
    std::array<std::byte, std::size_t{4} << 20> bytes;
  };
  const int count = std::max(128, 4 * threads);
  const std::unique_ptr<Chunk[]> chunks(new Chunk[count]);
  const auto rate_of = [&](const auto& visit) {
    std::atomic<int> next = 0;
    const auto start = Clock::now();
    parallel_for(threads, [&](int /*worker*/) {
      for (int i = next++; i < count; i = next++) visit(chunks[i].bytes.data());
    });
    return static_cast<double>(count * sizeof(Chunk)) / seconds_since(start);
  };

  // Pages that were never written are all one page of zeros, which the cache would hold.
  rate_of([](std::byte* chunk) { std::memset(chunk, 1, sizeof(Chunk)); });
  const auto read = fastest_kernels().read_memory;
  double best = 0;
  for (const int streams : {1, 2, 4, 8, 1, 2, 4, 8}) {
    best = std::max(best, rate_of([=](std::byte* chunk) { read(chunk, sizeof(Chunk), streams); }));
  }
  return best;
}

}  // namespace rapt::cpu
