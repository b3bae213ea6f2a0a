#include "cuda/report.hpp"

#include "cuda/driver.hpp"
#include "cuda/kernel_cache.hpp"
#include "rapt/error.hpp"

namespace rapt::cuda {
namespace {

GpuReport report_on(int index) {
  GpuReport gpu{};
  gpu.index = index;
  try {
    const Gpu& found = Gpu::at(index);
    gpu.name = found.name();
    gpu.memory_bytes = found.memory_bytes();
    gpu.multiprocessors = found.multiprocessors();
    gpu.limits = found.limits();
    gpu.obstacle = found.obstacle();
  } catch (const BackendError& error) {
    gpu.obstacle = error.what();
  }
  return gpu;
}

}  // namespace

Report report() {
  Report whole;
  if (const Driver& found = driver(); found.version)
    whole.driver = {found.api.library.path(), found.version->name()};
  if (const std::optional<Nvrtc>& found = found_nvrtc().nvrtc)
    whole.nvrtc = {found->api.library.path(), found->version.name()};
  for (int index = 0; index < gpu_count(); ++index) whole.gpus.push_back(report_on(index));
  whole.cache_folder = cache_folder();
  whole.obstacle = machine_obstacle();
  return whole;
}

}  // namespace rapt::cuda
