// The merging of partial results.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "dispatch/adapters.hpp"
#include "python/options.hpp"
#include "python/run.hpp"

namespace rapt::python {
namespace {

void merge_held(const std::vector<Array>& outputs, const std::vector<Array>& weights,
                const Array& out, const Array& lse, const Array* statistics, bool heads_first,
                Name scoped, const Threads& threads, Queue* queue) {
  const Overrides overrides = overrides_of({}, scoped);
  const WithoutGil unlocked;
  merge({views_of(outputs), views_of(weights), out.writable(), writable(statistics)},
        {.layout = layout_of(heads_first), .lse = lse.writable(), .stream = stream_of(queue)},
        overrides, threads.count(), threads);
  if (queue != nullptr) queue->finish(out.view.device);
}

}  // namespace

void bind_merge(nb::module_& module) {
  const auto any = nb::arg();
  const auto maybe = nb::arg().none();
  module.def("merge", merge_held, any, any, any, any, maybe, any, maybe, any, maybe);
}

}  // namespace rapt::python
