// The operations of rapt/_calls/operations.py. Each describes its call, finds room for the results,
// and performs it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/validate_cache.hpp"
#include "dispatch/perform.hpp"
#include "python/arguments.hpp"
#include "python/huge_pages.hpp"
#include "python/interrupt.hpp"
#include "python/threads.hpp"

namespace rapt::python {
namespace {

/// The ContextVar that rapt.use_backend sets. It is never freed.
nb::handle scoped_backend() {
  static const nb::handle variable = PyContextVar_New("rapt_backend", Py_None);
  return variable;
}

/// Whether Ctrl-C may stop the work, which starts afresh if the program then goes on. Work that
/// writes in place cannot be repeated.
enum class Repeatable : bool { no, yes };

/// The host of a call from Python. Make it while holding the GIL, without which another thread
/// could change the environment.
class Host {
 public:
  Overrides overrides;

  explicit Host(const Arguments& call, Repeatable repeatable = Repeatable::yes)
      : queue_(call.queue()), device_(call.first_view().device), repeatable_(repeatable) {
    PyObject* scoped = nullptr;
    if (PyContextVar_Get(scoped_backend().ptr(), nullptr, &scoped) != 0) throw nb::python_error();
    scoped_ = nb::steal(scoped);
    overrides = {call.backend, nb::cast<std::optional<std::string_view>>(scoped_),
                 backend_from_environment()};
  }

  template <class PlanFor>
  auto plan(const PlanFor& plan_for) const {
    return threads_.plan(plan_for);
  }

  void run(const Job& job) const {
    if (repeatable_ == Repeatable::yes) {
      interruptibly([&] { threads_.run(job); });
    } else {
      threads_.run(job);
    }
    if (queue_ != nullptr) queue_->finish(device_);
  }

  /// A GPU's first choice compiles the kernels of its self-check, so even that is without the GIL.
  template <class... What>
  decltype(auto) perform(const What&... what) const {
    const WithoutGil unlocked;
    return rapt::perform(*this, what...);
  }

  const Backend& choose_for(const Problem& problem) const {
    const WithoutGil unlocked;
    return backend_for<Outputs>(problem, overrides);
  }

 private:
  Threads threads_;
  nb::object scoped_;
  const Queue* queue_;
  Device device_;
  Repeatable repeatable_;
};

/// One result of a call: the array that was given for it, or else a new one.
class Result {
 public:
  Result(const Arguments& call, const std::optional<TensorView>& given, const Dims& shape,
         DType dtype)
      : call_(call) {
    if (!given) made_ = call.lender().allocate(call.first(), call.first_view(), shape, dtype);
    view = writable(given ? *given : made_.view.view);
    if (!given) prefer_huge_pages(view);
  }

  MutableTensorView view;

  /// Swaps the two axes before the last of a new tensor, which costs less than making a view.
  void transpose() {
    static const nb::handle name = interned("transpose_");
    const int outer = view.rank() - 3;
    call_python(made_.array.attr(name), outer, outer + 1);
    std::swap(view.shape[outer], view.shape[outer + 1]);
    std::swap(view.strides[outer], view.strides[outer + 1]);
  }

  /// `key` is that of the array, if one was given.
  nb::object finish(const char* key) const {
    if (made_.array) return call_.lender().adopt(call_.first(), made_);
    nb::object given = call_.call()[key];
    call_python(call_.lender().kind().attr("mark_written"), given);
    return given;
  }

 private:
  const Arguments& call_;
  Lender::Result made_;
};

Result out_of(const Arguments& call, Dims shape, DType usual) {
  const bool transposes = call.transposes_out && !call.out;
  if (transposes) std::swap(shape[shape.size() - 3], shape[shape.size() - 2]);
  Result out(call, call.out, shape, call.out_type ? dtype_named(*call.out_type) : usual);
  if (transposes) out.transpose();
  return out;
}

/// Only building a mask takes long enough to be worth giving up the GIL.
template <class Describe>
Problem described(const Arguments& call, const Describe& describe) {
  if (!std::holds_alternative<Function>(call.options.mask)) return describe();
  const WithoutGil unlocked;
  return interruptibly(describe);
}

Problem problem_of(const Arguments& call, Purpose purpose = Purpose::run) {
  return described(call, [&] { return describe(call.inputs(), call.options, purpose); });
}

/// The block mask that the call has built of its function, or None.
nb::object built_mask(const Arguments& call, const Problem& problem) {
  if (call.mask_owner()) return call.queue() == nullptr ? call.mask_owner() : nb::none();
  if (!problem.masking.blocks || call.mask_bytes) return nb::none();
  return nb::cast(HeldBlockMask{BlockMask(problem.masking.blocks)});
}

/// Gives out, or (out, lse). A call that saves gives (out, lse or None, statistics, the back end
/// for the backward pass, the block mask that it built).
nb::object attend(const Arguments& call, bool saves) {
  const Problem problem = problem_of(call);
  const Result out = out_of(call, problem.out_shape(), problem.q.tensor.dtype);
  std::optional<Result> lse;
  std::optional<Result> statistics;
  if (call.returns_lse) lse.emplace(call, call.lse, problem.lse_shape(), problem.sum_type());
  if (saves)
    statistics.emplace(call, call.statistics, problem.statistics_shape(), problem.sum_type());
  const auto view_in = [](const std::optional<Result>& result) {
    return result ? std::optional(result->view) : std::nullopt;
  };
  const Host host(call);
  const Backend& backend =
      host.perform(problem, describe_outputs(problem, out.view, view_in(lse), view_in(statistics)));
  if (!statistics)
    return lse ? nb::make_tuple(out.finish("out"), lse->finish("_lse")) : out.finish("out");
  return nb::make_tuple(
      out.finish("out"), lse ? lse->finish("_lse") : nb::none(), statistics->finish("_statistics"),
      name_for_backward(registry(), problem, backend, host.overrides), built_mask(call, problem));
}

/// Performs a pass that follows a forward one. Without a `backend`, it takes the one that a forward
/// pass would name.
template <class Target>
void perform_after_forward(const Arguments& call, const Problem& problem, const Target& target,
                           std::optional<std::string_view> backend = {}) {
  Host host(call);
  if (!backend) {
    const Backend& of_forward = host.choose_for(problem);
    const WithoutGil unlocked;
    backend = name_for_backward(registry(), problem, of_forward, host.overrides);
  }
  host.overrides = {backend};
  host.perform(problem, target);
}

/// Gives (dq, dk, dv).
nb::object differentiate_from_lse(const Arguments& call) {
  const Problem problem = problem_of(call);
  const auto like = [&](const Operand& input) {
    return Result(call, {}, input.tensor.shape, input.tensor.dtype);
  };
  const Result q = like(problem.q);
  const Result k = like(problem.k);
  const Result v = like(problem.v);
  const Saved saved{.out = required(call.result), .statistics = {}, .lse = required(call.lse)};
  const Gradients gradients{
      .out = required(call.grad_out), .lse = call.grad_lse, .q = q.view, .k = k.view, .v = v.view};
  perform_after_forward(call, problem, describe_backward(problem, saved, gradients));
  return nb::make_tuple(q.finish("q"), k.finish("k"), v.finish("v"));
}

/// `given` is (tangent_for, the tangent of out, that of lse). tangent_for(key, n) gives the tangent
/// of an entry, or of the nth in its list, or None if that is zero.
Tangents tangents_of(Arguments& call, const nb::tuple& given) {
  const auto of = [&](const char* key, int n = 0) -> std::optional<TensorView> {
    const nb::object array = call_python(given[0], key, n);
    return array.is_none() ? std::nullopt : std::optional(call.view("a tangent", array));
  };
  Tangents tangents{.q = of("q"),
                    .k = of("k"),
                    .v = of("v"),
                    .out = writable(call.view("the tangent of out", given[1])),
                    .lse = writable(call.view("the tangent of lse", given[2]))};
  if (call.options.sinks) tangents.sinks = of("sinks");
  for (int n = 0; n < std::ssize(call.options.bias); ++n) tangents.bias.push_back(of("bias", n));
  for (int n = 0; n < std::ssize(call.score_tables); ++n) {
    tangents.tables.push_back(of("_score_tables", n));
  }
  return tangents;
}

/// The tangent pass, which overwrites the last two of `tangents`.
void push_forward(Arguments& call, nb::handle out, nb::handle statistics, const nb::tuple& tangents,
                  std::optional<std::string_view> backend) {
  const Problem problem = problem_of(call);
  const Saved saved{call.view("out", out), call.view("statistics", statistics)};
  perform_after_forward(call, problem,
                        describe_tangents(problem, saved, tangents_of(call, tangents)), backend);
}

/// gradient_for(key, n, type) gives the array for the gradient of an entry, or of the nth in its
/// list, or None if that is not wanted. `type` is None where any will do. Given the `tangents`
/// that `push_forward` has been through, those arrays get the gradients' tangents.
void differentiate(Arguments& call, nb::handle out, nb::handle statistics, nb::handle grad_out,
                   nb::handle grad_lse, nb::handle gradient_for,
                   std::optional<std::string_view> backend, bool is_deterministic,
                   const std::optional<nb::tuple>& tangents) {
  static const std::array keys = {interned("q"), interned("k"), interned("v")};
  const Problem problem = problem_of(call);
  const auto wanted = [&](const auto& key, int n = 0, std::optional<std::string_view> type = {}) {
    const nb::object array = call_python(gradient_for, key, n, type);
    std::optional<MutableTensorView> gradient;
    if (!array.is_none())
      prefer_huge_pages(gradient.emplace(writable(call.view("a gradient", array))));
    return gradient;
  };
  const Saved saved{call.view("out", out), call.view("statistics", statistics)};
  Gradients gradients{.out = call.view("the gradient of out", grad_out),
                      .q = wanted(keys[0]),
                      .k = wanted(keys[1]),
                      .v = wanted(keys[2]),
                      .deterministic = is_deterministic};
  if (!grad_lse.is_none()) gradients.lse = call.view("the gradient of lse", grad_lse);
  if (call.options.sinks) gradients.sinks = wanted("sinks");
  for (int n = 0; const Operand& bias : problem.scoring.biases) {
    gradients.bias.push_back(wanted("bias", n++, name_of(gradient_type_of(problem, bias))));
  }
  for (int n = 0; n < std::ssize(call.score_tables); ++n) {
    gradients.tables.push_back(wanted("_score_tables", n));
  }
  if (tangents) {
    const Tangents along = tangents_of(call, *tangents);
    perform_after_forward(call, problem,
                          describe_backward_tangents(problem, saved, along, gradients), backend);
  } else {
    perform_after_forward(call, problem, describe_backward(problem, saved, gradients), backend);
  }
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

Problem problem_without_values(const Arguments& call, const Selection& selection = {}) {
  return described(call, [&] {
    return describe_without_values(required(call.q), required(call.k), call.options, selection);
  });
}

nb::object weigh_rows(const Arguments& call, nb::handle rows, nb::handle heads) {
  const bool heads_first = call.options.layout == Layout::bhsd;
  const Selection selection{numbers_of(rows, call.first_view(), heads_first ? 2 : 3),
                            numbers_of(heads, call.first_view(), heads_first ? 3 : 2)};
  const Problem problem = problem_without_values(call, selection);
  const Result out = out_of(call, weights_shape(problem, selection), problem.sum_type());
  Host(call).perform(problem, describe_weights(problem, selection, out.view));
  return out.finish("out");
}

nb::object weigh_keys(const Arguments& call) {
  const Problem problem = problem_without_values(call);
  const Result out = out_of(call, key_weights_shape(problem), problem.sum_type());
  Host(call).perform(problem, describe_key_weights(problem, out.view));
  return out.finish("out");
}

/// If it is given statistics to write, the parts' `lses` are their statistics too.
nb::object merge_parts(const Arguments& call, const std::vector<Index>& lse_shape) {
  const TensorView& first = call.first_view();
  const Result out = out_of(call, first.shape, first.dtype);
  const DType sum_type = call.lses.at(0).dtype == DType::f64 ? DType::f64 : DType::f32;
  const Result lse(call, call.lse, Dims(std::span(lse_shape)), sum_type);
  MergeArrays arrays{call.outputs, call.lses, out.view};
  if (call.statistics) arrays.statistics = writable(*call.statistics);
  const Merge parts = describe_merge(
      arrays, {.layout = call.options.layout, .lse = lse.view, .stream = call.options.stream});
  Host(call, Repeatable::no).perform(parts.call, parts);
  return nb::make_tuple(out.finish("out"), lse.finish("_lse"));
}

void mark_written(const Arguments& call, const char* key) {
  call_python(call.lender().kind().attr("mark_written"), call.call()[key]);
}

void mark_caches_written(const Arguments& call) {
  for (const char* key : {"k_cache", "v_cache"}) mark_written(call, key);
}

/// Rotates, appends and attends, and gives (out, lse). All that can be refused is, before the
/// write.
nb::object append_and_attend(const Arguments& call) {
  Lender::Result workspace;
  const Append step = describe_append(
      {required(call.q), required(call.k_cache), required(call.v_cache), call.k}, call.append,
      call.options, [&](Index bytes) {
        workspace = call.lender().allocate(call.first(), call.first_view(), {bytes}, DType::u8);
        return writable(workspace.view.view).data;
      });
  const Host host(call);
  host.perform(step);
  Options options = call.options;
  options.key_mask = step.key_mask;
  const Problem problem = describe(step.attention, options);
  const Result out(call, {}, problem.out_shape(), problem.q.tensor.dtype);
  const Result lse(call, {}, problem.lse_shape(), problem.sum_type());
  const Outputs outputs = describe_outputs(problem, out.view, lse.view, {});
  if (call.k) {
    const CacheWrite write =
        describe_write(writable(step.attention.k), writable(step.attention.v), step.k,
                       required(call.v), step.slots, {.stream = options.stream});
    host.choose_for(problem);
    Host(call, Repeatable::no).perform(write);
    mark_caches_written(call);
  }
  host.perform(problem, outputs);
  return nb::make_tuple(out.finish("out"), lse.finish("_lse"));
}

/// Python has found token scales to be writable.
CacheScale scale_to_write(const CacheScale& scale) {
  const std::optional<TensorView> array = token_scales_in(scale);
  return array ? CacheScale(writable(*array)) : scale;
}

void write_tokens(const Arguments& call) {
  const WriteOptions options{call.options.layout, scale_to_write(call.cache.k_scale),
                             scale_to_write(call.cache.v_scale), call.options.stream};
  const CacheWrite write =
      describe_write(writable(required(call.k_cache)), writable(required(call.v_cache)),
                     required(call.k), required(call.v), required(call.slots), options);
  const Host host(call, Repeatable::no);
  check_writes_with_kernels(registry(), call.first_view().device, host.overrides);
  host.perform(write);
  mark_caches_written(call);
  if (token_scales_in(options.k_scale)) mark_written(call, "k_scale");
  if (token_scales_in(options.v_scale)) mark_written(call, "v_scale");
}

/// Checks a call of attention, and runs nothing. Gives (the shape of out, whether any row may see a
/// key, the block mask of its function if it `builds` that).
nb::tuple check_call(const Arguments& call, bool builds) {
  const Problem problem = problem_of(call, builds ? Purpose::run : Purpose::explain);
  return nb::make_tuple(to_tuple(problem.out_shape()), problem.may_see_keys(),
                        built_mask(call, problem));
}

nb::tuple explain_call(const Arguments& call) {
  const Problem problem = problem_of(call, Purpose::explain);
  const Host host(call);
  const Explanation why = [&] {
    const WithoutGil unlocked;
    return explain_choice(registry(), problem, forward_family(problem), host.overrides);
  }();
  const nb::dict passed_over;
  for (const auto& other : why.passed_over) passed_over[other.backend.c_str()] = other.reason;
  return nb::make_tuple(why.backend, why.reason, passed_over);
}

}  // namespace

void bind_operations(nb::module_& module) {
  const auto any = nb::arg();
  const auto maybe = nb::arg().none();
  module.attr("scoped_backend") = scoped_backend();
  module.def("attend", attend, any, nb::arg("saves") = false);
  module.def("differentiate", differentiate, any, any, any, any, maybe, any, maybe, any,
             nb::arg("tangents") = nb::none());
  module.def("push_forward", push_forward, any, any, any, any, maybe);
  module.def("differentiate_from_lse", differentiate_from_lse);
  module.def("weigh_rows", weigh_rows, any, maybe, maybe);
  module.def("weigh_keys", weigh_keys);
  module.def("merge", merge_parts);
  module.def("append_and_attend", append_and_attend);
  module.def("write_cache", write_tokens);
  module.def("check_call", check_call);
  module.def("explain", explain_call);
}

}  // namespace rapt::python
