#include "stretch.hpp"

#include "core/argument.hpp"
#include "dispatch/choose.hpp"
#include "dispatch/run.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

Problem problem_of(const Stretch& stretch) {
  Inputs inputs = inputs_of(stretch.call);
  inputs.first_key = stretch.first_key;
  return describe(inputs, stretch.call.options);
}

}  // namespace

PartialResult partial_result_for(Factory& make, const Call& call) {
  return {make.poisoned(call.sum_type(), call.out_shape(), Strides::tangled),
          make.poisoned(call.sum_type(), joined(call.lse_shape(), {2}), Strides::tangled)};
}

void Stretch::attend_into(const PartialResult& result, const std::string& backend) const {
  const Problem problem = problem_of(*this);
  const Outputs outputs = describe_outputs(problem, result.out, {}, result.statistics);
  run_alone(*choose(registry(), problem, forward_family(problem), {.argument = backend})
                 .plan_forward(problem, outputs, 1));
}

void Stretch::differentiate_into(const Gradients& gradients, const PartialResult& merged,
                                 const std::string& backend) const {
  const Problem problem = problem_of(*this);
  const BackwardArrays arrays =
      describe_backward(problem, {merged.out, merged.statistics}, gradients);
  run_alone(*choose(registry(), problem, backward_family(problem), {.argument = backend})
                 .plan_backward(problem, arrays, 1));
}

Stretch stretch_of(Call whole, Range keys) {
  Options& options = whole.options;
  options.layout = Layout::bshd;
  if (options.q_start.index() == 0) options.q_start = whole.key_tokens() - whole.query_tokens();
  const auto cut = [&](TensorView& array) {
    if (array.shape[array.rank() - 1] > 1) array = narrow(array, -1, keys);
  };
  if (options.key_mask) cut(*options.key_mask);
  if (auto* mask = std::get_if<TensorView>(&options.mask)) cut(*mask);
  for (TensorView& bias : options.bias) cut(bias);
  whole.k = narrow(whole.k, -3, keys);
  whole.v = narrow(whole.v, -3, keys);
  return {std::move(whole), keys.begin};
}

}  // namespace rapt::test
