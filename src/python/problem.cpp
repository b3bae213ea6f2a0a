// A checked call, which Python can ask for the shapes of its results before it allocates them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/block_mask.hpp"
#include "python/options.hpp"
#include "python/run.hpp"

namespace rapt::python {
namespace {

using python::writable;
using MaybeArrays = std::vector<std::optional<Array>>;

std::vector<std::optional<MutableTensorView>> writable(const MaybeArrays& arrays) {
  std::vector<std::optional<MutableTensorView>> views;
  views.reserve(arrays.size());
  for (const auto& array : arrays) views.push_back(writable(array ? &*array : nullptr));
  return views;
}

Problem describe_held(const Inputs& inputs, const Options& options, bool will_run) {
  // Only building a mask takes long enough to be worth giving up the GIL.
  if (!will_run || !std::holds_alternative<Function>(options.mask)) {
    return describe(inputs, options, will_run ? Purpose::run : Purpose::explain);
  }
  const WithoutGil unlocked;
  return interruptibly([&] { return describe(inputs, options); });
}

class HeldProblem {
 public:
  HeldProblem(const Array& q, const Array& k, const Array& v, const HeldOptions& options,
              bool will_run)
      : problem_(describe_held(
            {q.view, k.view, v.view, options.offsets, options.cached, options.first_key},
            options.options, will_run)),
        inputs_{q, k, v},
        option_arrays_(options.held),
        mask_lender_(options.mask_lender),
        queue_(options.queue) {}

  HeldProblem(const Lender& lender, nb::handle q, nb::handle k, nb::handle v, HeldOptions& options,
              bool will_run)
      // Braces fix the order, so that the first bad array is the one named.
      : HeldProblem{options.view_query(lender, q), lender.view("k", k), lender.view("v", v),
                    options, will_run} {}

  const Problem& problem() const { return problem_; }

  std::optional<HeldBlockMask> block_mask() const {
    if (!problem_.masking.blocks) return std::nullopt;
    return HeldBlockMask{BlockMask(problem_.masking.blocks), mask_lender_};
  }

  nb::tuple explain(Name argument, Name scoped) const {
    const Overrides overrides = overrides_of(argument, scoped);
    const Explanation why = [&] {
      const WithoutGil unlocked;
      return explain_choice(registry(), problem_, forward_family(problem_), overrides);
    }();
    const nb::dict passed_over;
    for (const auto& other : why.passed_over) passed_over[other.backend.c_str()] = other.reason;
    return nb::make_tuple(why.backend, why.reason, passed_over);
  }

  /// What `forward` would return.
  std::string_view backward_backend(Name argument, Name scoped) const {
    const Overrides overrides = overrides_of(argument, scoped);
    const WithoutGil unlocked;
    const Backend& of_forward = choose(registry(), problem_, forward_family(problem_), overrides);
    return name_for_backward(registry(), problem_, of_forward, overrides);
  }

  std::vector<std::string_view> bias_gradient_types() const {
    std::vector<std::string_view> types;
    types.reserve(problem_.scoring.biases.size());
    for (const Operand& bias : problem_.scoring.biases) {
      types.push_back(name_of(gradient_type_of(problem_, bias)));
    }
    return types;
  }

  std::string_view forward(const Array& out, const Array* lse, const Array* statistics,
                           Name argument, Name scoped, const Threads& threads) const {
    const Outputs outputs =
        describe_outputs(problem_, out.writable(), writable(lse), writable(statistics));
    return run_forward(problem_, queue_, argument, scoped, threads,
                       [&](const Backend& backend, int count) {
                         return backend.plan_forward(problem_, outputs, count);
                       });
  }

  /// `forward` into new arrays of the library of `q`, unless `out` is given. Returns those that it
  /// made, as (out, lse).
  nb::tuple attend(const Lender& lender, nb::handle q, const Array* out, bool return_lse,
                   Name argument, Name scoped, const Threads& threads) const {
    const DType type = problem_.q.tensor.dtype;
    std::optional<Lender::Result> result;
    std::optional<Lender::Result> lse;
    if (out == nullptr) {
      out = &result.emplace(lender.allocate(q, type, problem_.out_shape(), type)).view;
    }
    if (return_lse) lse = lender.allocate(q, type, problem_.lse_shape(), problem_.sum_type());
    forward(*out, lse ? &lse->view : nullptr, nullptr, argument, scoped, threads);
    return nb::make_tuple(result ? lender.adopt(q, *result) : nb::none(),
                          lse ? lender.adopt(q, *lse) : nb::none());
  }

  void backward(const Array& out, const Array& statistics, const Array& grad_out,
                const Array* grad_lse, const Array* grad_q, const Array* grad_k,
                const Array* grad_v, const MaybeArrays& grad_biases, const Array* grad_sinks,
                const MaybeArrays& grad_tables, std::string_view name, const Threads& threads,
                bool deterministic) const {
    Gradients gradients{.out = grad_out.view,
                        .q = writable(grad_q),
                        .k = writable(grad_k),
                        .v = writable(grad_v),
                        .bias = writable(grad_biases),
                        .sinks = writable(grad_sinks),
                        .tables = writable(grad_tables),
                        .deterministic = deterministic};
    if (grad_lse != nullptr) gradients.lse = grad_lse->view;
    const BackwardArrays arrays =
        describe_backward(problem_, {out.view, statistics.view}, gradients);
    const WithoutGil unlocked;
    const Backend& backend = choose(registry(), problem_, backward_family(problem_), {name});
    const auto job = backend.plan_backward(problem_, arrays, threads.count());
    interruptibly([&] { run(*job, threads); });
    problem_.raise_fault();
  }

 private:
  Problem problem_;
  std::array<Array, 3> inputs_;
  std::vector<Array> option_arrays_;
  nb::object mask_lender_;
  nb::object queue_;
};

/// A call with none but these options, in one crossing from Python.
nb::object attend_plainly(const Lender& lender, nb::handle q, nb::handle k, nb::handle v,
                          bool heads_first, bool causal, std::optional<Index> q_start,
                          std::optional<double> scale, Name scoped, int torch_threads) {
  HeldOptions held(heads_first, causal);
  held.options.scale = scale;
  if (q_start) held.options.q_start = *q_start;
  const HeldProblem problem(lender, q, k, v, held, true);
  return problem.attend(lender, q, nullptr, false, {}, scoped, Threads(torch_threads))[0];
}

}  // namespace

void bind_problem(nb::module_& module) {
  const auto maybe = nb::arg().none();
  module.def("attend_plainly", attend_plainly, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), maybe, maybe, maybe, nb::arg());
  nb::class_<HeldProblem>(module, "Problem")
      .def(nb::init<const Lender&, nb::handle, nb::handle, nb::handle, HeldOptions&, bool>())
      .def(nb::init<const Array&, const Array&, const Array&, const HeldOptions&, bool>())
      .def_prop_ro("block_mask", &HeldProblem::block_mask)
      .def_prop_ro("may_see_keys",
                   [](const HeldProblem& self) { return self.problem().may_see_keys(); })
      .def_prop_ro("out_shape",
                   [](const HeldProblem& self) { return to_tuple(self.problem().out_shape()); })
      .def_prop_ro("lse_shape",
                   [](const HeldProblem& self) { return to_tuple(self.problem().lse_shape()); })
      .def_prop_ro("query_type",
                   [](const HeldProblem& self) { return name_of(self.problem().q.tensor.dtype); })
      .def_prop_ro("sum_type",
                   [](const HeldProblem& self) { return name_of(self.problem().sum_type()); })
      .def_prop_ro(
          "statistics_shape",
          [](const HeldProblem& self) { return to_tuple(self.problem().statistics_shape()); })
      .def_prop_ro("bias_gradient_types", &HeldProblem::bias_gradient_types)
      .def("explain", &HeldProblem::explain, maybe, maybe)
      .def("backward_backend", &HeldProblem::backward_backend, maybe, maybe)
      .def("forward", &HeldProblem::forward, nb::arg(), maybe, maybe, maybe, maybe, nb::arg())
      .def("attend", &HeldProblem::attend, nb::arg(), nb::arg(), maybe, nb::arg(), maybe, maybe,
           nb::arg())
      .def("backward", &HeldProblem::backward, nb::arg(), nb::arg(), nb::arg(), maybe, maybe, maybe,
           maybe, nb::arg(), maybe, nb::arg(), nb::arg(), nb::arg(),
           nb::arg("deterministic") = false);
}

}  // namespace rapt::python
