// Attention weights, of chosen rows or summed for each key.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "python/interrupt.hpp"
#include "python/options.hpp"
#include "python/run.hpp"

namespace rapt::python {
namespace {

/// `choice` is None, a slice, or an iterable of integers, and `axis` counts from q's last.
std::optional<std::vector<Index>> numbers_of(nb::handle choice, const TensorView& q, int axis) {
  if (choice.is_none()) return std::nullopt;
  const Index count = q.rank() < axis ? 0 : q.shape[q.rank() - axis];
  std::vector<Index> numbers;
  if (nb::isinstance<nb::slice>(choice)) {
    const auto [start, stop, step, size] = nb::borrow<nb::slice>(choice).compute(count);
    for (Index n = 0; n < static_cast<Index>(size); ++n) numbers.push_back(start + n * step);
    return numbers;
  }
  for (const nb::handle item : choice) {
    const Index number = numbers.emplace_back(nb::cast<Index>(item));
    if (number < -count || number >= count) break;  // It will be refused, and a range may be vast.
  }
  return numbers;
}

/// rapt::key_weights if `per_key`, and otherwise rapt::weights. Unless `out` is given, it returns a
/// new array of the library of `q`.
nb::object weigh(const Lender& lender, nb::handle q, nb::handle k, HeldOptions& held, bool per_key,
                 nb::handle rows, nb::handle heads, const Array* out, Name argument, Name scoped,
                 const Threads& threads) {
  const Array queries = held.view_query(lender, q);
  const Array keys = lender.view("k", k);
  const bool heads_first = held.options.layout == Layout::bhsd;
  const Selection selection{numbers_of(rows, queries.view, heads_first ? 2 : 3),
                            numbers_of(heads, queries.view, heads_first ? 3 : 2)};
  const Problem problem = [&] {
    const WithoutGil unlocked;
    return interruptibly(
        [&] { return describe_without_values(queries.view, keys.view, held.options, selection); });
  }();
  std::optional<Lender::Result> result;
  if (out == nullptr) {
    const Dims shape = per_key ? key_weights_shape(problem) : weights_shape(problem, selection);
    out = &result.emplace(lender.allocate(q, queries.view.dtype, shape, problem.sum_type())).view;
  }
  const auto run_with = [&](const auto plan, const auto& target) {
    run_forward(
        problem, held.queue, argument, scoped, threads,
        [&](const Backend& backend, int count) { return (backend.*plan)(problem, target, count); });
  };
  if (per_key) {
    run_with(&Backend::plan_key_weights, describe_key_weights(problem, out->writable()));
  } else {
    run_with(&Backend::plan_weights, describe_weights(problem, selection, out->writable()));
  }
  return result ? lender.adopt(q, *result) : nb::none();
}

}  // namespace

void bind_weights(nb::module_& module) {
  const auto any = nb::arg();
  const auto maybe = nb::arg().none();
  module.def("weigh", weigh, any, any, any, any, any, maybe, maybe, maybe, maybe, maybe, any);
}

}  // namespace rapt::python
