// The machine's GPUs: whether they can be served, and what their kernels have found.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/runtime/report.hpp"
#include "python/bindings.hpp"
#include "rapt/stream.hpp"

namespace rapt::python {
namespace {

nb::object fields_of(const std::optional<cuda::LibraryReport>& library) {
  if (!library) return nb::none();
  return nb::make_tuple(library->path, library->version);
}

nb::tuple cuda_report() {
  const cuda::Report report = cuda::report();
  nb::list gpus;
  for (const cuda::GpuReport& gpu : report.gpus) {
    gpus.append(nb::make_tuple(gpu.index, gpu.name, gpu.limits.architecture, gpu.memory_bytes,
                               gpu.multiprocessors, gpu.limits.shared_per_block, gpu.obstacle));
  }
  return nb::make_tuple(fields_of(report.driver), fields_of(report.nvrtc), gpus,
                        report.cache_folder, report.obstacle);
}

}  // namespace

void bind_cuda(nb::module_& module) {
  module.def("check", check, nb::call_guard<nb::gil_scoped_release>());
  module.def("cuda_report", cuda_report);
  module.def("set_nvrtc_folders", [](const std::vector<nb::bytes>& folders) {
    std::vector<std::string> paths;
    paths.reserve(folders.size());
    for (const nb::bytes& folder : folders) paths.emplace_back(folder.c_str(), folder.size());
    cuda::set_nvrtc_folders(std::move(paths));
  });
}

}  // namespace rapt::python
