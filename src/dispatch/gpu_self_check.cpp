// Each problem of a GPU's self-check costs a compile, which its first call must wait for. So a
// family has at most three. They prove the compiler, the driver, the products and the softmax,
// which all the variants share, and leave their other code to the tests.
#include <algorithm>
#include <cstring>
#include <vector>

#include "base/float_mode.hpp"
#include "core/validate.hpp"
#include "cuda/plan/queue.hpp"
#include "dispatch/run.hpp"
#include "dispatch/sample.hpp"
#include "dispatch/self_check.hpp"
#include "rapt/error.hpp"
#include "reference/reference.hpp"

namespace rapt {
namespace {

/// Two blocks of rows and of keys, each with a ragged end, and a head size that is padded.
Problem small_problem(Sample& sample, DType dtype, const Stream& stream) {
  constexpr Index queries = 70;
  constexpr Index keys = 90;
  constexpr Index channels = 24;
  const Inputs inputs{sample.array(dtype, {queries, 2, channels}),
                      sample.array(dtype, {keys, 1, channels}),
                      sample.array(dtype, {keys, 1, channels})};
  return describe(inputs, {.causal = true,
                           .key_mask = sample.array(DType::boolean, {keys}),
                           .scale = 0.5,
                           .stream = stream});
}

/// For two persistent blocks, whose rings have up to four stages. Going forward, there are three
/// work items of 192 rows or four of 128, and the longest has five tiles of 128 keys. Going
/// backward, each of those tiles is a work item, of up to eight steps of 64 queries, and all five
/// add to the last tile of dQ. Most tiles are full, and both head sizes reach into a second slab of
/// channels. The scale makes a few keys carry each row, so that a lost tile shows.
Problem pipelined_problem(Sample& sample, DType dtype, const Stream& stream) {
  constexpr Index queries = 200;
  constexpr Index keys = 530;
  constexpr Index channels = 120;
  const Inputs inputs{sample.array(dtype, {queries, 2, channels}),
                      sample.array(dtype, {keys, 1, channels}), sample.array(dtype, {keys, 1, 72})};
  return describe(inputs, {.causal = true, .scale = 0.7, .stream = stream});
}

/// Each query of a step of decoding has four rows.
struct DecodingStep {
  Index queries;
  std::int32_t keys;  ///< Of its longer sequence, up to 1,100.
};

/// Paged decoding for two sequences, one of which has its keys split and merged. Each ends within a
/// page.
Problem decoding_problem(Sample& sample, DType dtype, DecodingStep step, const Stream& stream) {
  constexpr Index channels = 24;
  constexpr Index page_size = 100;
  const auto integers = [&](const Dims& shape, std::initializer_list<std::int32_t> numbers) {
    const MutableTensorView array = sample.array(DType::i32, shape);
    std::ranges::copy(numbers, static_cast<std::int32_t*>(array.data));
    return array;
  };
  Inputs inputs{sample.array(dtype, {2, step.queries, 4, channels}),
                sample.array(dtype, {12, page_size, 1, channels}),
                sample.array(dtype, {12, page_size, 1, channels})};
  const MutableTensorView pages = integers({2, 11}, {2, 0, 3, 11, 5, 9, 4, 10, 7, 6, 8,  //
                                                     1, 0, 0, 0,  0, 0, 0, 0,  0, 0, 0});
  inputs.cached = Cached{integers({2}, {step.keys, 37}), {.page_table = pages}};
  return describe(inputs, {.causal = true, .scale = 2.0, .stream = stream});
}

/// What a back end is checked on.
struct Exam {
  const Backend& backend;
  Problem (*problem)(Sample& sample, DType dtype, const Stream& stream);
  std::vector<DecodingStep> steps;
};

Exam exam_for(const Backend& backend, Family family) {
  // No back end has persistent kernels for the tangent passes.
  if (family == Family::tangent || family == Family::tangent_float64)
    return {backend, small_problem, {}};

  constexpr DecodingStep narrow{.queries = 1, .keys = 290};
  // Its 20 rows go to `decode_wide`, in six splits.
  constexpr DecodingStep wide{.queries = 5, .keys = 1090};
  const Backend* const persistent = backend.on_two_blocks();
  if (persistent != nullptr) return {*persistent, pipelined_problem, {narrow, wide}};
  return {backend, small_problem, {narrow}};
}

Gradients gradients_for(const Problem& problem, Sample& sample) {
  const DType dtype = problem.q.tensor.dtype;
  return {.out = sample.array(dtype, problem.out_shape()),
          .q = sample.array(dtype, problem.q.tensor.shape),
          .k = sample.array(dtype, problem.k.tensor.shape),
          .v = sample.array(dtype, problem.v.tensor.shape)};
}

/// The reference's forward pass over the exam's problem, as arrays of `sample`.
Saved saved_by_reference(const Exam& exam, DType dtype, Sample& sample) {
  Sample on_host;
  const Outputs right =
      run_forward(reference::backend(), exam.problem(on_host, dtype, {}), on_host, dtype);
  const auto copy = [&](const MutableTensorView& from) {
    const MutableTensorView to = sample.array(from.dtype, from.shape);
    std::memcpy(to.data, from.data, cuda::count_of(from.shape) * size_of(from.dtype));
    return to;
  };
  return {copy(right.out.tensor), copy(right.statistics.tensor)};
}

/// Both tangent passes, with no kernel of the forward pass.
Results tangents_of(const Backend& backend, const Exam& exam, const Problem& problem,
                    Sample& sample) {
  const DType dtype = problem.q.tensor.dtype;
  const Saved saved = saved_by_reference(exam, dtype, sample);
  const Tangents tangents{.q = sample.array(dtype, problem.q.tensor.shape),
                          .k = sample.array(dtype, problem.k.tensor.shape),
                          .v = sample.array(dtype, problem.v.tensor.shape),
                          .out = sample.array(dtype, problem.out_shape()),
                          .lse = sample.array(problem.sum_type(), problem.lse_shape())};
  const BackwardTangentArrays arrays =
      describe_backward_tangents(problem, saved, tangents, gradients_for(problem, sample));
  run_alone(*backend.plan_tangent(problem, arrays.tangents, 1));
  run_alone(*backend.plan_backward_tangent(problem, arrays, 1));
  return {arrays.tangents.dot_out, arrays.tangents.dot_lse, arrays.backward.grad_q,
          arrays.backward.grad_k, arrays.backward.grad_v};
}

/// `problem` is the exam's.
Results results_of(const Backend& backend, const Exam& exam, const Problem& problem, Sample& sample,
                   Family family) {
  if (family == tangent_family(problem)) return tangents_of(backend, exam, problem, sample);
  const DType dtype = problem.q.tensor.dtype;
  const Outputs saved = run_forward(backend, problem, sample, dtype);
  if (pass_of(family) == Pass::forward) {
    Results results{saved.out, saved.lse, saved.statistics};
    for (const DecodingStep step : exam.steps) {
      const Problem decoding = decoding_problem(sample, dtype, step, problem.stream);
      const Outputs decoded = run_forward(backend, decoding, sample, dtype);
      results.insert(results.end(), {decoded.out, decoded.lse});
    }
    return results;
  }

  const BackwardArrays arrays = describe_backward(
      problem, {saved.out.tensor, saved.statistics.tensor}, gradients_for(problem, sample));
  run_alone(*backend.plan_backward(problem, arrays, 1));
  return {arrays.grad_q, arrays.grad_k, arrays.grad_v};
}

}  // namespace

CheckResult self_check_on_gpu(const Backend& backend, Family family, Device device,
                              const Stream& stream) {
  // Tensor cores round the weights to 16 bits, as well as the results.
  constexpr std::array<std::pair<DType, double>, 3> tolerances = {
      {{DType::f32, 1e-4}, {DType::bf16, 0x1p-5}, {DType::f64, 1e-12}}};
  const FloatMode mode(Subnormals::keep);
  const Exam exam = exam_for(backend, family);
  for (const auto& [dtype, tolerance] : tolerances) {
    if ((dtype == DType::f64) != is_float64(family)) continue;
    Sample on_host;
    const Problem wanted = exam.problem(on_host, dtype, {});
    // The same sizes and alignment tell whether it applies, before anything wakes the GPU.
    Problem moved = wanted;
    moved.q.tensor.device = device;
    if (backend.refusal(moved)) continue;

    cuda::Gpu& gpu = cuda::Gpu::at(device.index);
    cuda::check_not_capturing(gpu, stream);
    Sample on_gpu(device);
    const Problem problem = exam.problem(on_gpu, dtype, stream);
    Results got;
    std::optional<std::string> failure;
    try {
      got = results_of(exam.backend, exam, problem, on_gpu, family);
    } catch (const BackendError& error) {
      failure = error.what();
    }
    // An error here has broken the context, and is no reason to try another back end.
    gpu.wait_for(stream.handle);
    if (failure) return {.failure = std::move(failure)};
    const Results right = results_of(reference::backend(), exam, wanted, on_host, family);
    return {.failure = difference(got, right, tolerance)};
  }
  return {.applies = false};
}

}  // namespace rapt
