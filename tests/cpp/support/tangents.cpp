#include "support/tangents.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/element.hpp"
#include "dispatch/perform.hpp"
#include "support/accuracy.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

Tangents draw_tangents(Factory& make, const Call& call, double chance, Strides strides) {
  const auto maybe = [&](const TensorView& input) -> std::optional<TensorView> {
    if (!is_float(input.dtype) || !make.random().chance(chance)) return {};
    return make.normal(input.dtype, input.shape, strides);
  };
  Tangents tangents{.q = maybe(call.q),
                    .k = maybe(call.k),
                    .v = maybe(call.v),
                    .out = make.poisoned(call.sum_type(), call.out_shape()),
                    .lse = make.poisoned(call.sum_type(), call.lse_shape())};
  for (const TensorView& bias : call.options.bias) tangents.bias.push_back(maybe(bias));
  for (const TensorView& table : call.tables()) tangents.tables.push_back(maybe(table));
  if (call.options.sinks) tangents.sinks = maybe(*call.options.sinks);
  return tangents;
}

Saved saved_in_layout(const Saved& saved, Layout layout) {
  return {test::in_layout(saved.out, layout), saved.statistics};
}

template <class Target>
void plan_and_shuffle(Factory& make, const Problem& problem, const Target& target,
                      const std::string& backend, int threads) {
  run_shuffled(make, *job_for(backend_for<Target>(problem, {.argument = backend}), problem, target,
                              threads));
}

}  // namespace

Tangents all_tangents(Factory& make, const Call& call) {
  return draw_tangents(make, call, 1, Strides::contiguous);
}

Tangents random_tangents(Factory& make, const Call& call) {
  Random& random = make.random();
  Tangents tangents = draw_tangents(make, call, random.pick({0.3, 0.7, 1.0}), Strides::broadcast);
  if (random.chance(0.1)) tangents.bias.clear();
  if (random.chance(0.1)) tangents.tables.clear();
  tangents.out =
      make.poisoned(random.chance(0.7) ? call.q.dtype : float_type(random), call.out_shape());
  return tangents;
}

Tangents renewed(Factory& make, Tangents tangents) {
  for (MutableTensorView* result : {&tangents.out, &tangents.lse}) {
    *result = make.poisoned(result->dtype, result->shape, Strides::tangled);
  }
  return tangents;
}

Tangents in_layout(Tangents tangents, Layout layout) {
  tangents.out = in_layout(tangents.out, layout);
  for (auto* each : {&tangents.q, &tangents.k, &tangents.v}) {
    if (*each) *each = in_layout(**each, layout);
  }
  return tangents;
}

void push_forward_into(const Tangents& tangents, const Saved& saved, const Call& call,
                       const std::string& backend) {
  Options options = call.options;
  options.backend = backend;
  const Inputs in = inputs_of(call);
  const Saved passed = saved_in_layout(saved, options.layout);
  const Tangents direction = in_layout(tangents, options.layout);
  if (in.offsets) {
    attention_packed_tangent(in.q, in.k, in.v, in.offsets->queries, in.offsets->keys, passed,
                             direction, options);
  } else {
    attention_tangent(in.q, in.k, in.v, passed, direction, options);
  }
}

void differentiate_into(const Gradients& gradients, const Tangents& tangents, const Saved& saved,
                        const Call& call, const std::string& backend) {
  Options options = call.options;
  options.backend = backend;
  const Inputs in = inputs_of(call);
  const Saved passed = saved_in_layout(saved, options.layout);
  const Tangents direction = in_layout(tangents, options.layout);
  const Gradients wanted = in_layout(gradients, options.layout);
  if (in.offsets) {
    attention_packed_backward_tangent(in.q, in.k, in.v, in.offsets->queries, in.offsets->keys,
                                      passed, direction, wanted, options);
  } else {
    attention_backward_tangent(in.q, in.k, in.v, passed, direction, wanted, options);
  }
}

std::vector<Wanted> results_in(const Call& call, const Moved& moved) {
  std::vector<Wanted> all{{"out", moved.tangents.out, moved.tangents.out},
                          {"lse", moved.tangents.lse, moved.tangents.lse}};
  if (!moved.gradients) return all;
  for (const Wanted& wanted : wanted_of(call, *moved.gradients)) all.push_back(wanted);
  return all;
}

Moved run_tangents(Factory& make, const Call& call, const Tangents& direction,
                   const std::optional<Gradients>& asked, const std::string& backend,
                   std::optional<int> threads) {
  Moved moved{save(make, call, backend), renewed(make, direction), {}};
  if (asked) moved.gradients = renewed(make, *asked);
  if (!threads) {
    push_forward_into(moved.tangents, moved.saved, call, backend);
    if (moved.gradients)
      differentiate_into(*moved.gradients, moved.tangents, moved.saved, call, backend);
    return moved;
  }
  const Layout layout = call.options.layout;
  const Problem problem = problem_of(call);
  const Saved saved = saved_in_layout(moved.saved, layout);
  const Tangents tangents = in_layout(moved.tangents, layout);
  plan_and_shuffle(make, problem, describe_tangents(problem, saved, tangents), backend, *threads);
  if (!moved.gradients) return moved;
  const Gradients gradients = in_layout(*moved.gradients, layout);
  plan_and_shuffle(make, problem, describe_backward_tangents(problem, saved, tangents, gradients),
                   backend, *threads);
  return moved;
}

TangentExpectation::TangentExpectation(const Call& call, const Tangents& direction,
                                       const std::optional<Gradients>& asked)
    : call_(call), exact_(evaluate_tangents(call, direction, asked)) {}

testing::AssertionResult TangentExpectation::admits(const Moved& got) const {
  const auto is_narrow = [&](const std::optional<TensorView>& array) {
    return array && epsilon_of(array->dtype) > epsilon_of(call_.sum_type());
  };
  const double rounding = is_narrow(call_.q) ? epsilon_of(call_.q.dtype) / 2 : 0;
  std::vector<TangentEvaluation> from_stored;
  if (is_narrow(call_.q) || is_narrow(got.saved.out) || is_narrow(got.tangents.out)) {
    from_stored.push_back(evaluate_tangents(call_, got.tangents, got.gradients, got.saved.out));
  }
  if (is_narrow(call_.q) && got.gradients && got.gradients->out.dtype != call_.q.dtype) {
    Factory make;
    Gradients rounded = *got.gradients;
    rounded.out = make.copy(rounded.out, call_.q.dtype);
    from_stored.push_back(evaluate_tangents(call_, got.tangents, rounded, got.saved.out));
  }
  // Float64 is doubled, since the formula errs as much as the result that it judges.
  const bool is_wide = call_.sum_type() == DType::f64;
  const double epsilon = epsilon_of(call_.sum_type()) * (is_wide ? 2 : 1);
  const bool moves_narrow_table = std::ranges::any_of(got.tangents.tables, is_narrow);

  for (std::size_t n = 0; const auto& [name, input, result] : results_in(call_, got)) {
    const Motion& exact = exact_.results[n++];
    if (!result) continue;
    const TensorView actual = present(result);
    const double own_size = name == "dsinks" ? largest_finite(values_of(input)) : 0;
    double share = 4 * epsilon * (1 + exact_.score_size + own_size);
    if (is_wide && (moves_narrow_table || (name.starts_with("dtable") && is_narrow(input)))) {
      share += epsilon_of(DType::f32);
    }
    Tolerance bound{.name = "the tangent of " + name,
                    .exact = exact.values,
                    .precision = call_.sum_type(),
                    .stable_term = share * largest_finite(exact.magnitude)};
    for (const TangentEvaluation& evaluation : from_stored) {
      const Motion& other = evaluation.results[n - 1];
      const double stored = epsilon_of(actual.dtype) / 2;
      bound.plain_term =
          std::max(bound.plain_term, (1 + stored) * largest_distance(other.values, exact.values) +
                                         rounding * largest_finite(other.terms));
    }
    if (std::isinf(bound.plain_term))
      return testing::AssertionFailure() << "out or its tangent is not finite";
    for (const double magnitude : exact.magnitude) bound.is_zero.push_back(magnitude == 0);
    if (const testing::AssertionResult verdict = bound.admits(actual); !verdict) return verdict;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult has_accurate_tangents(Factory& make, const Call& call,
                                               const Tangents& direction,
                                               const std::optional<Gradients>& asked,
                                               std::optional<int> threads) {
  const TangentExpectation expected(call, direction, asked);
  for (const std::string& backend : backends_for(call)) {
    const Moved got = run_tangents(make, call, direction, asked, backend, threads);
    testing::AssertionResult verdict = expected.admits(got);
    if (!verdict) return verdict << " on " << backend;
    for (const Wanted& wanted : results_in(call, got)) {
      if (!wanted.gradient || make.gaps_are_untouched(*wanted.gradient)) continue;
      return testing::AssertionFailure() << backend << " wrote in the gaps of " << wanted.name;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult same_bits(const Call& call, const Moved& actual, const Moved& expected) {
  const testing::AssertionResult verdict =
      same_bits(Result{actual.tangents.out, actual.tangents.lse},
                Result{expected.tangents.out, expected.tangents.lse});
  if (!verdict || !actual.gradients) return verdict;
  return same_bits(call, *actual.gradients, present(expected.gradients));
}

}  // namespace rapt::test
