#include "python/threads.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "cpu/threads/pool.hpp"
#include "dispatch/run.hpp"
#include "python/bindings.hpp"

namespace rapt::python {
namespace {

/// Guarded by the GIL.
std::optional<cpu::BorrowedOpenMp> torch_openmp;

/// OpenMP's count belongs to each thread, so it is read afresh.
int threads_of_torch() {
  static nb::handle get_num_threads;
  if (!get_num_threads) {
    static const nb::handle name = interned("torch");
    const nb::handle torch = PyDict_GetItem(PyImport_GetModuleDict(), name.ptr());
    // PyTorch lacks the function while it is still being imported.
    if (!torch || !nb::hasattr(torch, "get_num_threads")) return 0;
    const nb::bytes library(
        nb::module_::import_("os").attr("fsencode")(torch.attr("_C").attr("__file__")));
    torch_openmp = cpu::BorrowedOpenMp::of_library(library.c_str());
    get_num_threads = nb::object(torch.attr("get_num_threads")).release();
  }
  return nb::cast<int>(get_num_threads());
}

}  // namespace

Threads::Threads()
    : torch_threads_(threads_of_torch()),
      openmp_(torch_threads_ > 0 && cpu::BorrowedOpenMp::is_safe() ? torch_openmp : std::nullopt) {}

cpu::ThreadCount Threads::count_on(std::optional<int> cpus) const {
  if (torch_threads_ == 0) return cpu::thread_count();
  return cpu::thread_count({{torch_threads_, "torch.get_num_threads()"}}, cpus);
}

void Threads::run(const Job& job) const {
  if (openmp_) {
    rapt::run(job, *this);
  } else {
    rapt::run(job, cpu::pool_for(job.is_brief()));
  }
}

void Threads::operator()(int count, Task task) const {
  if (openmp_) {
    openmp_->run(torch_threads_, count, task);
  } else {
    cpu::run_on_pool(count, task);
  }
}

void bind_threads(nb::module_& module) {
  nb::class_<Threads>(module, "Threads")
      .def(nb::init<>())
      .def_prop_ro("count", &Threads::count)
      .def_prop_ro("usable_cpus", &Threads::usable_cpus)
      .def_prop_ro("source", &Threads::source)
      .def_prop_ro("borrowed", &Threads::borrowed);
  module.def(
      "set_num_threads",
      [](std::optional<long long> count) {
        if (count) cpu::check_thread_count("the thread count n", *count);
        set_num_threads(count);
      },
      nb::arg().none());
}

}  // namespace rapt::python
