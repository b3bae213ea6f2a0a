#include "cuda/runtime/report.hpp"

#include "cuda/jit/kernel_cache.hpp"
#include "cuda/runtime/driver.hpp"

namespace rapt::cuda {
namespace {

GpuReport report_on(const Gpu& gpu) {
  return {.index = gpu.index(),
          .name = gpu.name(),
          .memory_bytes = gpu.memory_bytes(),
          .multiprocessors = gpu.limits().multiprocessors,
          .limits = gpu.limits(),
          .obstacle = gpu.obstacle()};
}

}  // namespace

Report report() {
  Report whole;
  if (const Driver& found = driver(); found.version)
    whole.driver = {found.api.library.path(), found.version->name()};
  if (const std::optional<Nvrtc>& found = found_nvrtc().nvrtc)
    whole.nvrtc = {found->api.library.path(), found->version.name()};
  for (int index = 0; index < gpu_count(); ++index) whole.gpus.push_back(report_on(Gpu::at(index)));
  whole.cache_folder = cache_folder();
  whole.obstacle = machine_obstacle();
  return whole;
}

}  // namespace rapt::cuda
