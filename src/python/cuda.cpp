// The machine's GPUs: whether they can be served, what their kernels have found, and those kernels
// as the project's tools see them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/text.hpp"
#include "cuda/jit/kernel_cache.hpp"
#include "cuda/plan/named_variant.hpp"
#include "cuda/plan/proofs.hpp"
#include "cuda/plan/tiling_table.hpp"
#include "cuda/runtime/report.hpp"
#include "python/array.hpp"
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

DType cache_type_named(std::string_view name) {
  return name == name_of(DType::f8_e4m3) ? DType::f8_e4m3 : dtype_named(name);
}

Pass pass_named(std::string_view name) {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    if (name == name_of(pass)) return pass;
  }
  fail("the pass is '", name, "'; expected forward or backward");
}

nb::tuple values_of(const cuda::TileShape& shape) {
  if (!shape.is_persistent()) return nb::make_tuple(shape.warps, shape.strips, shape.tile);
  return nb::make_tuple(shape.warps, shape.strips, shape.tile, shape.stages, shape.registers,
                        static_cast<int>(shape.takes_turns), static_cast<int>(shape.waits_late));
}

class CudaKernel {
 public:
  CudaKernel(int architecture, std::string kernel, std::string_view query_type,
             std::string_view cache_type, int key_size, int value_size,
             std::vector<std::string> options, std::string family)
      : names_{architecture,
               std::move(kernel),
               dtype_named(query_type),
               cache_type_named(cache_type),
               {key_size, value_size},
               std::move(options),
               std::move(family)} {
    variant_named(names_);  // Bad names fail here, and not at their first use.
  }

  cuda::Variant variant() const { return variant_named(names_); }

  nb::tuple compile() const {
    const cuda::Compiled compiled = cuda::compile(source_of(variant()), names_.architecture);
    return nb::make_tuple(nb::bytes(compiled.cubin.data(), compiled.cubin.size()), compiled.log);
  }

  std::string precompile() const {
    const cuda::Recipe recipe = recipe_for(source_of(variant()), names_.architecture);
    cuda::Compiled compiled = cuda::compile(recipe);
    cuda::CacheEntry(recipe).write(compiled);
    return std::move(compiled.log);
  }

  nb::list legal_shapes() const {
    nb::list shapes;
    for (const cuda::TileShape& shape : cuda::legal_shapes(names_)) shapes.append(values_of(shape));
    return shapes;
  }

 private:
  cuda::VariantNames names_;
};

}  // namespace

void bind_cuda(nb::module_& module) {
  module.def("check", check, nb::call_guard<WithoutGil>());
  module.def("cuda_report", cuda_report);
  module.def("set_nvrtc_folders", [](const std::vector<nb::bytes>& folders) {
    std::vector<std::string> paths;
    paths.reserve(folders.size());
    for (const nb::bytes& folder : folders) paths.emplace_back(folder.c_str(), folder.size());
    cuda::set_nvrtc_folders(std::move(paths));
  });
  module.def("proof_row", [](std::string_view pass) { return cuda::proof_row(pass_named(pass)); });
  module.def("use_proofs", cuda::use_proofs);
  module.def("use_tiling_table", cuda::use_tiling_table);
  nb::class_<CudaKernel>(module, "CudaKernel")
      .def(nb::init<int, std::string, std::string_view, std::string_view, int, int,
                    std::vector<std::string>, std::string>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("family") = "sm80")
      .def("compile", &CudaKernel::compile)
      .def("precompile", &CudaKernel::precompile)
      .def_prop_ro("shape", [](const CudaKernel& self) { return values_of(self.variant().tiling); })
      .def_prop_ro("legal_shapes", &CudaKernel::legal_shapes)
      .def_prop_ro("shared_bytes",
                   [](const CudaKernel& self) { return self.variant().shared_bytes(); })
      .def_prop_ro("source", [](const CudaKernel& self) { return source_of(self.variant()).text; });
}

}  // namespace rapt::python
