#include "support/gradients.hpp"

#include <functional>

#include "base/text.hpp"
#include "core/argument.hpp"
#include "dispatch/choose.hpp"
#include "support/random_call.hpp"

namespace rapt::test {
namespace {

/// Calls `visit` with each gradient that is wanted.
void for_each_wanted(Gradients& gradients,
                     const std::function<void(std::optional<MutableTensorView>&)>& visit) {
  for (auto* each : {&gradients.q, &gradients.k, &gradients.v, &gradients.sinks}) {
    if (*each) visit(*each);
  }
  for (auto* list : {&gradients.bias, &gradients.tables}) {
    for (auto& each : *list) {
      if (each) visit(each);
    }
  }
}

}  // namespace

Gradients in_layout(Gradients gradients, Layout layout) {
  gradients.out = in_layout(gradients.out, layout);
  for (auto* each : {&gradients.q, &gradients.k, &gradients.v}) {
    if (*each) *each = in_layout(**each, layout);
  }
  return gradients;
}

std::vector<Wanted> wanted_of(const Call& call, const Gradients& gradients) {
  std::vector<Wanted> all = {
      {"dq", call.q, gradients.q}, {"dk", call.k, gradients.k}, {"dv", call.v, gradients.v}};
  for (std::size_t n = 0; n < call.options.bias.size(); ++n) {
    all.push_back({text("dbias", n), call.options.bias[n],
                   gradients.bias.empty() ? std::nullopt : gradients.bias[n]});
  }
  for (std::size_t n = 0; n < call.tables().size(); ++n) {
    all.push_back({text("dtable", n), call.tables()[n],
                   gradients.tables.empty() ? std::nullopt : gradients.tables[n]});
  }
  if (call.options.sinks) all.push_back({"dsinks", *call.options.sinks, gradients.sinks});
  return all;
}

Gradients all_gradients(Factory& make, const Call& call) {
  const DType dtype = call.sum_type();
  Gradients gradients{.out = make.normal(dtype, call.out_shape()),
                      .lse = make.normal(dtype, call.lse_shape()),
                      .q = make.poisoned(dtype, call.q.shape),
                      .k = make.poisoned(dtype, call.k.shape),
                      .v = make.poisoned(dtype, call.v.shape)};
  for (const TensorView& bias : call.options.bias) {
    gradients.bias.emplace_back(make.poisoned(dtype, bias.shape));
  }
  for (const TensorView& table : call.tables()) {
    gradients.tables.emplace_back();
    if (is_float(table.dtype)) gradients.tables.back() = make.poisoned(dtype, table.shape);
  }
  if (call.options.sinks) gradients.sinks = make.poisoned(dtype, call.options.sinks->shape);
  return gradients;
}

Gradients random_gradients(Factory& make, const Call& call) {
  Random& random = make.random();
  const auto type_like = [&](DType usual) {
    return random.chance(0.8) ? usual : float_type(random);
  };
  const double chance = random.pick({0.3, 0.7, 1.0});
  const auto maybe = [&](const Dims& shape, DType dtype) -> std::optional<MutableTensorView> {
    if (!random.chance(chance)) return {};
    return make.poisoned(dtype, shape, Strides::tangled);
  };

  Gradients gradients{
      .out = make.normal(type_like(call.q.dtype), call.out_shape(), Strides::broadcast),
      .q = maybe(call.q.shape, type_like(call.q.dtype)),
      .k = maybe(call.k.shape, type_like(call.k.dtype)),
      .v = maybe(call.v.shape, type_like(call.v.dtype))};
  if (random.chance(0.4)) {
    gradients.lse = make.normal(type_like(call.sum_type()), call.lse_shape(), Strides::broadcast);
  }
  const Problem problem = problem_of(call);
  for (Operand bias : problem.scoring.biases) {
    bias.tensor.dtype = type_like(bias.tensor.dtype);
    gradients.bias.push_back(maybe(bias.tensor.shape, gradient_type_of(problem, bias)));
  }
  if (random.chance(0.1)) gradients.bias.clear();
  if (const auto& sinks = call.options.sinks) gradients.sinks = maybe(sinks->shape, sinks->dtype);
  for (const TensorView& table : call.tables()) {
    gradients.tables.push_back(is_float(table.dtype) ? maybe(table.shape, type_like(table.dtype))
                                                     : std::nullopt);
  }
  return gradients;
}

Gradients renewed(Factory& make, Gradients gradients, std::optional<DType> dtype) {
  for_each_wanted(gradients, [&](std::optional<MutableTensorView>& gradient) {
    gradient = make.poisoned(dtype.value_or(gradient->dtype), gradient->shape, Strides::tangled);
  });
  return gradients;
}

Saved save(Factory& make, Call call, const std::string& backend) {
  const Result result = outputs_for(make, call, Strides::tangled);
  const MutableTensorView statistics =
      make.poisoned(call.sum_type(), joined(call.lse_shape(), {2}), Strides::tangled);
  call.options.statistics = statistics;
  run_into(result, call, backend);
  return {result.out, statistics};
}

void differentiate_into(const Gradients& gradients, const Saved& saved, const Call& call,
                        const std::string& backend) {
  Options options = call.options;
  options.backend = backend;
  const Inputs in = inputs_of(call);
  const Saved passed{in_layout(saved.out, options.layout), saved.statistics};
  if (in.offsets) {
    attention_packed_backward(in.q, in.k, in.v, in.offsets->queries, in.offsets->keys, passed,
                              in_layout(gradients, options.layout), options);
  } else {
    attention_backward(in.q, in.k, in.v, passed, in_layout(gradients, options.layout), options);
  }
}

Gradients differentiate(Factory& make, const Call& call, const Gradients& request,
                        const std::string& backend) {
  Gradients gradients = renewed(make, request);
  differentiate_into(gradients, save(make, call, backend), call, backend);
  return gradients;
}

BackwardPlan::BackwardPlan(const Gradients& gradients, const Saved& saved, const Call& call,
                           const std::string& backend, int threads)
    : problem_(problem_of(call)),
      arrays_(describe_backward(problem_,
                                {in_layout(saved.out, call.options.layout), saved.statistics},
                                in_layout(gradients, call.options.layout))),
      job_(choose(registry(), problem_, backward_family(problem_), {.argument = backend})
               .plan_backward(problem_, arrays_, threads)) {}

void run_shuffled(Factory& make, const Job& job) {
  std::byte* const workspace = make.poisoned_bytes(aligned(job.workspace_bytes())).data();
  for (int phase = 0; phase < job.phases(); ++phase) {
    for (const Index piece : make.random().permutation(job.pieces(phase))) {
      const auto worker = static_cast<int>(make.random().between(0, job.workers() - 1));
      job.run_piece(phase, piece, worker, workspace);
    }
  }
}

}  // namespace rapt::test
