// A checked call, which Python can ask for the shapes of its results before it allocates them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "core/validate.hpp"
#include "dispatch/choose.hpp"
#include "dispatch/run.hpp"
#include "python/array.hpp"
#include "python/block_mask.hpp"
#include "python/cache.hpp"
#include "python/function.hpp"
#include "python/interrupt.hpp"
#include "python/lender.hpp"
#include "python/queue.hpp"
#include "python/threads.hpp"

namespace rapt::python {
namespace {

using Name = std::optional<std::string_view>;

/// Options, and the arrays that they view.
struct HeldOptions {
  Options options;
  std::optional<Offsets> offsets;
  std::optional<Cached> cached;
  std::optional<Index> first_key;
  std::vector<Array> held;
  nb::object mask_lender;
  nb::object queue;  ///< Null on the CPU.

  TensorView hold(const Array& array) { return held.emplace_back(array).view; }

  void set_queue(nb::object held_queue) {
    queue = std::move(held_queue);
    options.stream = nb::cast<Queue&>(queue).stream();
  }

  /// Views q. Only a call on a GPU goes back to Python, for its queue.
  Array view_query(const Lender& lender, nb::handle q) {
    Array array = lender.view("q", q);
    if (array.view.device.kind != DeviceKind::cpu) set_queue(lender.queue(q));
    return array;
  }
};

template <auto option>
void set_array(HeldOptions& self, const Array& array) {
  self.options.*option = self.hold(array);
}

template <auto option, class Value>
void set_value(HeldOptions& self, Value value) {
  self.options.*option = value;
}

template <auto option>
void set_function(HeldOptions& self, const HeldFunction& function) {
  self.options.*option = function.function;
  self.held.insert(self.held.end(), function.tables.begin(), function.tables.end());
}

void set_cache(HeldOptions& self, const Array& lengths, const Array* page_table,
               const Array* cu_seqlens_q, const HeldScale& k_scale, const HeldScale& v_scale,
               const Array* new_token_mask) {
  const auto hold = [&](const Array* array) {
    return array == nullptr ? std::nullopt : std::optional(self.hold(*array));
  };
  for (const HeldScale* scale : {&k_scale, &v_scale}) hold(std::get_if<Array>(scale));
  self.cached = {self.hold(lengths),
                 {hold(page_table), hold(cu_seqlens_q), scale_of(k_scale), scale_of(v_scale),
                  hold(new_token_mask)}};
}

void bind_options(const nb::module_& module) {
  using Side = std::optional<Index>;
  const auto maybe = nb::arg().none();
  nb::class_<HeldOptions>(module, "Options")
      .def("__init__",
           [](HeldOptions* self, bool heads_first, bool causal) {
             new (self) HeldOptions{};
             self->options.layout = heads_first ? Layout::bhsd : Layout::bshd;
             self->options.causal = causal;
           })
      .def("set_offsets",
           [](HeldOptions& self, const Array& queries, const Array& keys) {
             self.offsets = {self.hold(queries), self.hold(keys)};
           })
      .def("set_cache", set_cache, nb::arg(), maybe, maybe, maybe, maybe, maybe)
      .def("set_first_key", [](HeldOptions& self, Index j) { self.first_key = j; })
      .def("set_window",
           [](HeldOptions& self, std::pair<Side, Side> sides) {
             self.options.window = {sides.first, sides.second};
           })
      .def("set_q_start", set_value<&Options::q_start, Index>)
      .def("set_q_starts", set_array<&Options::q_start>)
      .def("set_key_mask", set_array<&Options::key_mask>)
      .def("set_mask", set_array<&Options::mask>)
      .def("set_mask_function", set_function<&Options::mask>)
      .def("set_block_mask",
           [](HeldOptions& self, const HeldBlockMask& blocks) {
             self.options.mask = blocks.mask;
             self.mask_lender = blocks.lender;
           })
      .def("set_score_function", set_function<&Options::score_mod>)
      .def("add_bias", [](HeldOptions& self,
                          const Array& bias) { self.options.bias.push_back(self.hold(bias)); })
      .def("set_dropout",
           [](HeldOptions& self, double chance, std::int64_t seed) {
             self.options.dropout = chance;
             self.options.seed = static_cast<std::uint64_t>(seed);
           })
      .def("set_unread_dropout",
           [](HeldOptions& self, double chance, const Array& seed) {
             self.options.dropout = chance;
             self.options.seed_array = self.hold(seed);
           })
      .def("set_queue", &HeldOptions::set_queue)
      .def("set_scale", set_value<&Options::scale, double>)
      .def("set_softcap", set_value<&Options::softcap, double>)
      .def("set_alibi", set_array<&Options::alibi>)
      .def("set_sinks", set_array<&Options::sinks>);
}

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
  const nb::gil_scoped_release unlocked;
  return interruptibly([&] { return describe(inputs, options); });
}

/// Runs the job that `plan(backend, threads)` gives, on the back end that suits a forward pass.
template <class PlanFor>
std::string_view run_forward(const Problem& problem, const nb::object& held_queue, Name argument,
                             Name scoped, const Threads& threads, const PlanFor& plan) {
  const Overrides overrides{argument, scoped, backend_from_environment()};
  const Queue* const queue = held_queue ? nb::cast<const Queue*>(held_queue) : nullptr;
  // A GPU's first choice compiles the kernels of its self-check.
  const nb::gil_scoped_release unlocked;
  const Backend& backend = choose(registry(), problem, forward_family(problem), overrides);
  const auto job = threads.plan([&](int count) { return plan(backend, count); });
  interruptibly([&] { run(*job, threads); });
  if (queue != nullptr) queue->finish(problem.device());
  problem.raise_fault();
  return backend.name();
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
    const Overrides overrides{argument, scoped, backend_from_environment()};
    const Explanation why = [&] {
      const nb::gil_scoped_release unlocked;
      return explain_choice(registry(), problem_, forward_family(problem_), overrides);
    }();
    const nb::dict passed_over;
    for (const auto& other : why.passed_over) passed_over[other.backend.c_str()] = other.reason;
    return nb::make_tuple(why.backend, why.reason, passed_over);
  }

  std::vector<std::string_view> bias_gradient_types() const {
    std::vector<std::string_view> types;
    types.reserve(problem_.scoring.biases.size());
    for (const Operand& bias : problem_.scoring.biases) {
      types.push_back(name_of(gradient_type_of(problem_, bias)));
    }
    return types;
  }

  /// For each bias, whether its gradient's elements are sums over several pairs.
  std::vector<bool> shared_biases() const {
    std::vector<bool> shared;
    shared.reserve(problem_.scoring.biases.size());
    for (const Operand& bias : problem_.scoring.biases) {
      shared.push_back(sharing_of(problem_, bias).any());
    }
    return shared;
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
                const MaybeArrays& grad_tables, std::string_view name,
                const Threads& threads) const {
    Gradients gradients{.out = grad_out.view,
                        .q = writable(grad_q),
                        .k = writable(grad_k),
                        .v = writable(grad_v),
                        .bias = writable(grad_biases),
                        .sinks = writable(grad_sinks),
                        .tables = writable(grad_tables)};
    if (grad_lse != nullptr) gradients.lse = grad_lse->view;
    const BackwardArrays arrays =
        describe_backward(problem_, {out.view, statistics.view}, gradients);
    const nb::gil_scoped_release unlocked;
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
  HeldOptions held{};
  held.options.layout = heads_first ? Layout::bhsd : Layout::bshd;
  held.options.causal = causal;
  held.options.scale = scale;
  if (q_start) held.options.q_start = *q_start;
  const HeldProblem problem(lender, q, k, v, held, true);
  return problem.attend(lender, q, nullptr, false, {}, scoped, Threads(torch_threads))[0];
}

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
    const nb::gil_scoped_release unlocked;
    return describe_without_values(queries.view, keys.view, held.options, selection);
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

void bind_problem(nb::module_& module) {
  bind_options(module);
  const auto maybe = nb::arg().none();
  module.def("attend_plainly", attend_plainly, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), maybe, maybe, maybe, nb::arg());
  module.def("weigh", weigh, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), maybe, maybe,
             maybe, maybe, maybe, nb::arg());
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
      .def_prop_ro("shared_biases", &HeldProblem::shared_biases)
      .def("explain", &HeldProblem::explain, maybe, maybe)
      .def("forward", &HeldProblem::forward, nb::arg(), maybe, maybe, maybe, maybe, nb::arg())
      .def("attend", &HeldProblem::attend, nb::arg(), nb::arg(), maybe, nb::arg(), maybe, maybe,
           nb::arg())
      .def("backward", &HeldProblem::backward, nb::arg(), nb::arg(), nb::arg(), maybe, maybe, maybe,
           maybe, nb::arg(), maybe, nb::arg(), nb::arg(), nb::arg());
}

}  // namespace rapt::python
