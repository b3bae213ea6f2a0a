// What the machine has and can do.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cpu/backends.hpp"
#include "cpu/features.hpp"
#include "cpu/limits.hpp"
#include "dispatch/choose.hpp"
#include "python/bindings.hpp"
#include "python/threads.hpp"

namespace rapt::python {
namespace {

#if defined(__clang__)
constexpr const char* compiler = "Clang " __clang_version__;
#else
constexpr const char* compiler = "GCC " __VERSION__;
#endif

nb::list backend_reports() {
  nb::list reports;
  for (const Candidate& candidate : registry()) {
    const Backend& backend = candidate.backend();
    const nb::dict checks;
    const nb::dict reservations;
    for (const Family family : families) {
      if (backend.obstacle()) break;
      if (const auto reservation = backend.reservation(pass_of(family))) {
        reservations[nb::cast(name_of(pass_of(family)))] = *reservation;
        if (backend_from_environment() != backend.name()) continue;
      }
      const CheckResult& result = candidate.check(family);
      if (result.applies) checks[nb::cast(name_of(family))] = result.failure;
    }
    reports.append(nb::make_tuple(candidate.name(), candidate.obstacle(Family::forward), checks,
                                  reservations));
  }
  return reports;
}

}  // namespace

void bind_machine(nb::module_& module) {
  using Unlocked = nb::call_guard<WithoutGil>;
  module.attr("compiler") = compiler;
  module.def("cpu_features", cpu::features);
  module.def("backends", [] { return runnable(registry()); }, Unlocked());
  module.def("backend_reports", backend_reports);
  module.def("waive_self_checks", [](std::string_view backend) {
    for (const Candidate& candidate : registry()) {
      if (candidate.name() == backend) candidate.waive_checks();
    }
  });
  module.def(
      "check_scoped_backend", [](std::string_view name) { check_scoped_backend(registry(), name); },
      Unlocked());
  module.def(
      "measure_peak",
      [](const Threads& threads, bool is_bfloat16) {
        return cpu::measure_peak(is_bfloat16 ? DType::bf16 : DType::f32, threads.count(), threads);
      },
      Unlocked());
  module.def("multiplies_bfloat16",
             [] { return &cpu::fastest_kernels(DType::bf16) != &cpu::fastest_kernels(); });
  module.def(
      "measure_bandwidth",
      [](const Threads& threads) { return cpu::measure_bandwidth(threads.count(), threads); },
      Unlocked());
}

}  // namespace rapt::python
