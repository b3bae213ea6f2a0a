#include "support/stretches.hpp"
#include "support/hosts.hpp"

#include <algorithm>

#include "core/argument.hpp"
#include "dispatch/run.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

/// The part of an array whose last axis is over keys, unless that broadcasts.
template <class Void>
BasicTensorView<Void> over_keys(const BasicTensorView<Void>& array, Range keys) {
  return array.shape[array.rank() - 1] == 1 ? array : narrow(array, -1, keys);
}

void add_into(const MutableTensorView& sum, const TensorView& term) {
  for_each_index(term.shape, [&](const Dims& at) { set(sum, at, get(sum, at) + get(term, at)); });
}

int any_threads(Factory& make) { return make.random().pick({1, 2, 5}); }

}  // namespace

Stretches::Stretches(Factory& make, Call whole) : make_(make), whole_(std::move(whole)) {
  const Index keys = whole_.key_tokens();
  std::vector<Index> cuts{0, 0, keys};
  for (Index n = make.random().between(1, 3); n > 0; --n) {
    cuts.push_back(make.random().between(0, keys));
  }
  std::ranges::sort(cuts);
  for (std::size_t n = 0; n + 1 < cuts.size(); ++n) {
    const Range own{cuts[n], cuts[n + 1]};
    Call call = whole_;
    call.k = narrow(call.k, -3, own);
    call.v = narrow(call.v, -3, own);
    call.out_type = call.sum_type();
    Options& options = call.options;
    if (options.q_start.index() == 0) options.q_start = keys - call.query_tokens();
    if (options.key_mask) options.key_mask = over_keys(*options.key_mask, own);
    if (const auto array = call.mask_array()) options.mask = over_keys(*array, own);
    for (TensorView& bias : options.bias) bias = over_keys(bias, own);
    if (n > 0) options.sinks.reset();
    stretches_.push_back({std::move(call), own});
  }
}

Problem Stretches::Stretch::problem() const {
  Inputs inputs = inputs_of(call);
  inputs.first_key = keys.begin;
  return describe(inputs, call.options);
}

Result Stretches::run(const Stretch& stretch, const std::string& backend,
                      const std::optional<MutableTensorView>& statistics) const {
  const Result result = outputs_for(make_, stretch.call, Strides::tangled);
  const Problem problem = stretch.problem();
  const Outputs outputs = describe_outputs(problem, in_layout(result.out, whole_.options.layout),
                                           result.lse, statistics);
  run_alone(*choose(registry(), problem, forward_family(problem), {.argument = backend})
                 .plan_forward(problem, outputs, any_threads(make_)));
  return result;
}

Result Stretches::merged_by_lse(const std::string& backend) const {
  const Layout layout = whole_.options.layout;
  std::vector<TensorView> outputs;
  std::vector<TensorView> lses;
  for (const Index n : make_.random().permutation(std::ssize(stretches_))) {
    const Result part = run(stretches_[n], backend, {});
    outputs.emplace_back(in_layout(part.out, layout));
    lses.emplace_back(part.lse);
  }
  const Result result = outputs_for(make_, whole_, Strides::tangled);
  merge(outputs, lses, in_layout(result.out, layout), {layout, result.lse, backend});
  return result;
}

Result Stretches::merged_as_states(const std::string& backend,
                                   const MutableTensorView& statistics) const {
  const Layout layout = whole_.options.layout;
  const Result sum = run(stretches_.front(), backend, statistics);
  for (const Stretch& stretch : std::span(stretches_).subspan(1)) {
    const MutableTensorView more =
        make_.poisoned(statistics.dtype, statistics.shape, Strides::tangled);
    const MutableTensorView out = in_layout(sum.out, layout);
    const std::array<TensorView, 2> outputs{out,
                                            in_layout(run(stretch, backend, more).out, layout)};
    const std::array<TensorView, 2> weights{statistics, more};
    SerialHost{any_threads(make_), {backend}}.merge({outputs, weights, out, statistics},
                                                    {layout, sum.lse});
  }
  return {make_.copy(sum.out, whole_.out_type.value_or(whole_.q.dtype)), sum.lse};
}

Gradients Stretches::differentiate(const Gradients& asked, const Saved& saved,
                                   const std::string& backend) const {
  const Layout layout = whole_.options.layout;
  Gradients sums = renewed(make_, asked);
  for (const Wanted& wanted : wanted_of(whole_, sums)) {
    if (wanted.gradient) fill(*wanted.gradient, 0);
  }
  for (const Stretch& stretch : stretches_) {
    const Gradients terms = renewed(make_, all_gradients(make_, stretch.call));
    Gradients passed = terms;
    passed.out = in_layout(asked.out, layout);
    passed.lse = asked.lse;
    for (auto* each : {&passed.q, &passed.k, &passed.v}) *each = in_layout(present(*each), layout);
    const Problem problem = stretch.problem();
    const BackwardArrays arrays =
        describe_backward(problem, {in_layout(saved.out, layout), saved.statistics}, passed);
    run_alone(*choose(registry(), problem, backward_family(problem), {.argument = backend})
                   .plan_backward(problem, arrays, any_threads(make_)));

    const std::vector<Wanted> totals = wanted_of(whole_, sums);
    std::size_t n = 0;
    for (const auto& [name, input, term] : wanted_of(stretch.call, terms)) {
      const std::optional<MutableTensorView>& total = totals[n++].gradient;
      if (!term) continue;
      MutableTensorView sum = present(total);
      if (name == "dk" || name == "dv") sum = narrow(sum, -3, stretch.keys);
      if (name.starts_with("dbias")) sum = over_keys(sum, stretch.keys);
      add_into(sum, *term);
    }
  }
  return sums;
}

}  // namespace rapt::test
