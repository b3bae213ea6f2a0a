#include "dispatch/self_check.hpp"

#include <vector>

#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "core/validate.hpp"
#include "dispatch/run.hpp"
#include "dispatch/sample.hpp"
#include "reference/reference.hpp"

namespace rapt {
namespace {

/// Two tiles, a full strip and a ragged one, a ragged head size, and every option.
Problem small_problem(Sample& sample, DType dtype) {
  constexpr Index queries = 26;
  constexpr Index keys = 70;
  constexpr Index heads = 2;
  constexpr Index channels = 19;
  const Inputs inputs{sample.array(dtype, {queries, heads, channels}),
                      sample.array(dtype, {keys, 1, channels}),
                      sample.array(dtype, {keys, 1, channels})};
  Options options{.causal = true,
                  .window = {.left = 20},
                  .key_mask = sample.array(DType::boolean, {keys}),
                  .mask = sample.array(DType::boolean, {queries, keys}),
                  .bias = {sample.array(dtype, {queries, keys})},
                  .scale = 1.0,
                  .softcap = 5.0,
                  .alibi = sample.array(dtype, {heads}),
                  .sinks = sample.array(dtype, {heads}),
                  .dropout = 0.125,
                  .seed = 1};
  // Functions are slow in the reference, and never see the type of q.
  if (size_of(dtype) == 2) return describe(inputs, options);

  using Arg = const Expr&;
  const Table table(sample.array(dtype, {heads, 8}));
  options.score_mod = [&](Arg score, Arg /*b*/, Arg h, Arg p, Arg j) {
    return score + tanh(score) * table(h, (p - j) % 8);
  };
  Problem problem = describe(inputs, options);
  const Function mask = [](Arg /*b*/, Arg h, Arg p, Arg j) { return (h + p + j) % 5 != 0; };
  problem.masking.blocks = build_blocks(mask.graph(), problem);
  return problem;
}

/// One ragged batch over a paged cache. Its sequences stream one, two and seven rows, and one has
/// too many to stream. The first one's window lies across two splits, which are merged.
Problem decoding_problem(Sample& sample, DType q_type, DType stored) {
  static constexpr std::array<Index, 5> offsets = {0, 1, 3, 10, 19};
  static constexpr std::array<Index, 4> lengths = {1030, 70, 7, 9};
  static constexpr std::array<Index, 4> pages = {1, 0, 1, 0};
  constexpr Index page_size = 13;
  constexpr Index most_pages = 80;
  const CacheScale scale = size_of(stored) == 1 ? CacheScale(1 / Sample::byte_range) : CacheScale();
  const Cached cached{{lengths.data(), {4}},
                      {.page_table = TensorView(pages.data(), {4, most_pages}, {1, 0}),
                       .cu_seqlens_q = TensorView(offsets.data(), {5}),
                       .k_scale = scale,
                       .v_scale = scale,
                       .new_token_mask = sample.array(DType::boolean, {9, 9})}};
  const Inputs inputs{sample.array(q_type, {offsets.back(), 1, 19}),
                      sample.array(stored, {2, page_size, 1, 19}),
                      sample.array(stored, {2, page_size, 1, 67}), std::nullopt, cached};
  return describe(inputs,
                  {.causal = true, .window = {.left = 10}, .sinks = sample.array(q_type, {1})});
}

std::optional<std::string> check_forward(const Backend& backend, const Problem& problem,
                                         Sample& sample, double tolerance) {
  const auto results_of = [&](const Backend& which) {
    const Outputs outputs = run_forward(which, problem, sample, problem.q.tensor.dtype);
    return Results{outputs.out, outputs.lse, outputs.statistics};
  };
  const Results got = results_of(backend);
  return difference(got, results_of(reference::backend()), tolerance);
}

/// Of their code, only what follows the score stage is not attention's, and it never sees q's type.
std::optional<std::string> check_weights(const Backend& backend, const Problem& problem,
                                         Sample& sample, double tolerance) {
  const Selection selection{.rows = {{25, 0, 7}}};
  const auto results_of = [&](const Backend& which) {
    const DType dtype = problem.sum_type();
    const ChosenWeights chosen = describe_weights(
        problem, selection, sample.array(dtype, weights_shape(problem, selection)));
    const KeyWeights totals =
        describe_key_weights(problem, sample.array(dtype, key_weights_shape(problem)));
    run_alone(*which.plan_weights(problem, chosen, 1));
    run_alone(*which.plan_key_weights(problem, totals, 1));
    return Results{{"weights", chosen.out.tensor, {}}, {"key_weights", totals.out.tensor, {}}};
  };
  const Results got = results_of(backend);
  return difference(got, results_of(reference::backend()), tolerance);
}

std::optional<std::string> check_both_loops(const Backend& backend, const Problem& problem,
                                            Sample& sample, double tolerance) {
  const DType dtype = problem.q.tensor.dtype;
  std::optional<std::string> failure = check_forward(backend, problem, sample, tolerance);
  if (!failure && dtype == problem.sum_type())
    failure = check_weights(backend, problem, sample, tolerance);
  for (const DType stored : {dtype, DType::i8, DType::f8_e4m3}) {
    if (failure || (stored != dtype && dtype != DType::f32)) break;
    failure = check_forward(backend, decoding_problem(sample, dtype, stored), sample, tolerance);
    if (failure) failure = text("over a ", stored, " cache, ", *failure);
  }
  return failure;
}

/// New arrays for every gradient, which follow from those of out and lse in `gradients`.
Gradients with_new_arrays(Gradients gradients, const Problem& problem, Sample& sample) {
  const DType dtype = problem.q.tensor.dtype;
  gradients.q = sample.array(dtype, problem.q.tensor.shape);
  gradients.k = sample.array(dtype, problem.k.tensor.shape);
  gradients.v = sample.array(dtype, problem.v.tensor.shape);
  gradients.bias = {sample.array(problem.sum_type(), problem.scoring.biases[0].tensor.shape)};
  gradients.sinks = sample.array(dtype, problem.scoring.sinks.tensor.shape);
  for (const TensorView& table : problem.scoring.tables()) {
    gradients.tables.emplace_back(sample.array(dtype, table.shape));
  }
  return gradients;
}

Gradients upstream_of(const Problem& problem, Sample& sample) {
  return {.out = sample.array(problem.q.tensor.dtype, problem.out_shape()),
          .lse = sample.array(problem.sum_type(), problem.lse_shape())};
}

Results gradients_in(const BackwardArrays& arrays) {
  Results results;
  for (const MutableOperand* gradient : arrays.wanted()) results.push_back(*gradient);
  return results;
}

std::optional<std::string> check_backward(const Backend& backend, const Problem& problem,
                                          Sample& sample, double tolerance) {
  const Outputs saved = run_forward(reference::backend(), problem, sample, problem.q.tensor.dtype);
  const Gradients upstream = upstream_of(problem, sample);
  const auto results_of = [&](const Backend& which) {
    const BackwardArrays arrays =
        describe_backward(problem, {saved.out.tensor, saved.statistics.tensor},
                          with_new_arrays(upstream, problem, sample));
    run_alone(*which.plan_backward(problem, arrays, 1));
    return gradients_in(arrays);
  };
  const Results got = results_of(backend);
  return difference(got, results_of(reference::backend()), tolerance);
}

/// Both tangent passes, with a tangent on every input.
std::optional<std::string> check_tangents(const Backend& backend, const Problem& problem,
                                          Sample& sample, double tolerance) {
  const DType dtype = problem.q.tensor.dtype;
  const Outputs saved = run_forward(reference::backend(), problem, sample, dtype);
  const Gradients upstream = upstream_of(problem, sample);
  const auto like = [&](const TensorView& input) { return sample.array(dtype, input.shape); };
  Tangents tangents{.q = like(problem.q.tensor),
                    .k = like(problem.k.tensor),
                    .v = like(problem.v.tensor),
                    .bias = {like(problem.scoring.biases[0].tensor)},
                    .sinks = like(problem.scoring.sinks.tensor),
                    .out = {},
                    .lse = {}};
  for (const TensorView& table : problem.scoring.tables())
    tangents.tables.emplace_back(like(table));
  const auto results_of = [&](const Backend& which) {
    tangents.out = like(saved.out.tensor);
    tangents.lse = sample.array(problem.sum_type(), problem.lse_shape());
    const BackwardTangentArrays arrays =
        describe_backward_tangents(problem, {saved.out.tensor, saved.statistics.tensor}, tangents,
                                   with_new_arrays(upstream, problem, sample));
    run_alone(*which.plan_tangent(problem, arrays.tangents, 1));
    run_alone(*which.plan_backward_tangent(problem, arrays, 1));
    Results results = gradients_in(arrays.backward);
    results.insert(results.begin(), {arrays.tangents.dot_out, arrays.tangents.dot_lse});
    return results;
  };
  const Results got = results_of(backend);
  // In 16 bits these go on from two rounded arrays, and each is a sum of several rounded products.
  return difference(got, results_of(reference::backend()),
                    (size_of(dtype) == 2 ? 4 : 1) * tolerance);
}

}  // namespace

std::string_view name_of(Family family) {
  constexpr std::array<std::string_view, families.size()> names = {
      "forward", "forward float64", "backward", "backward float64", "tangent", "tangent float64"};
  return names[static_cast<std::size_t>(family)];
}

bool is_float64(Family family) {
  return family == Family::forward_float64 || family == Family::backward_float64 ||
         family == Family::tangent_float64;
}

Pass pass_of(Family family) {
  return family == Family::forward || family == Family::forward_float64 ? Pass::forward
                                                                        : Pass::backward;
}

Family forward_family(const Problem& problem) {
  return problem.sum_type() == DType::f64 ? Family::forward_float64 : Family::forward;
}

Family backward_family(const Problem& problem) {
  return problem.sum_type() == DType::f64 ? Family::backward_float64 : Family::backward;
}

Family tangent_family(const Problem& problem) {
  return problem.sum_type() == DType::f64 ? Family::tangent_float64 : Family::tangent;
}

CheckResult self_check(const Backend& backend, Family family) {
  // A 16-bit result may differ by a single step of its type.
  constexpr std::array<std::pair<DType, double>, 4> tolerances = {
      {{DType::f32, 1e-4}, {DType::f16, 0x1p-10}, {DType::bf16, 0x1p-7}, {DType::f64, 1e-12}}};
  const FloatMode mode(Subnormals::keep);
  for (const auto& [dtype, tolerance] : tolerances) {
    if ((dtype == DType::f64) != is_float64(family)) continue;
    Sample sample;
    const Problem problem = small_problem(sample, dtype);
    if (backend.refusal(problem)) return {.applies = false};
    const auto check = family == forward_family(problem)    ? check_both_loops
                       : family == backward_family(problem) ? check_backward
                                                            : check_tangents;
    if (auto failure = check(backend, problem, sample, tolerance))
      return {.failure = std::move(failure)};
  }
  return {};
}

}  // namespace rapt
