// Times each micro-kernel alone, on one thread, for each instruction set that this machine has.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>

#include "base/float_mode.hpp"
#include "cases.hpp"
#include "cpu/backends.hpp"
#include "cpu/features.hpp"

namespace rapt::bench {
namespace {

bool can_run(std::string_view backend) {
  return std::ranges::any_of(cpu::backends(), [&](const Backend* each) {
    return each->name() == backend && !each->obstacle();
  });
}

bool can_run(const Case& each) {
  if (each.feature == nullptr) return true;
  const std::string_view feature = each.feature;
  return feature == "amx_tile" ? can_run("cpu-amx") : cpu::has_feature(feature);
}

void measure(benchmark::State& state, const Case& each) {
  struct alignas(4096) Memory {
    std::array<std::byte, memory_bytes> bytes{};
  };
  constexpr int batch = 256;
  const auto memory = std::make_unique<Memory>();
  const FloatMode mode(Subnormals::flush);
  double units = 0;
  while (state.KeepRunningBatch(batch)) {
    units += each.run(static_cast<int>(state.range(0)), batch, memory->bytes.data());
  }
  state.counters[each.unit] = {units, benchmark::Counter::kIsRate};
}

void add(const std::string& backend, const Cases& cases) {
  if (!can_run(backend)) return;
  for (const Case& each : std::span(cases.first, cases.count)) {
    if (!can_run(each)) continue;
    benchmark::RegisterBenchmark((backend + "/" + each.name).c_str(), measure, each)
        ->ArgName("channels")
        ->Arg(64)
        ->Arg(128);
  }
}

}  // namespace
}  // namespace rapt::bench

int main(int count, char** arguments) {
  using namespace rapt::bench;
  benchmark::Initialize(&count, arguments);
  if (benchmark::ReportUnrecognizedArguments(count, arguments)) return 2;
#if defined(__x86_64__)
  add("cpu-avx512", avx512::cases);
  add("cpu-avx2", avx2::cases);
#elif defined(__aarch64__)
  add("cpu-neon", neon::cases);
#endif
  add("cpu-generic", generic::cases);
  return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 1;
}
