// Each problem of a GPU's self-check costs a compile, which its first call must wait for. So a
// family has one or two. They prove the compiler, the driver, the products and the
// softmax, which all the variants share, and leave their other code to the tests.
#include <algorithm>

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

/// A step of paged decoding for two sequences, one of which has its keys split and merged. Each
/// ends within a page.
Problem decoding_problem(Sample& sample, DType dtype, const Stream& stream) {
  constexpr Index channels = 24;
  const auto integers = [&](const Dims& shape, std::initializer_list<std::int32_t> numbers) {
    const MutableTensorView array = sample.array(DType::i32, shape);
    std::ranges::copy(numbers, static_cast<std::int32_t*>(array.data));
    return array;
  };
  Inputs inputs{sample.array(dtype, {2, 1, 4, channels}),
                sample.array(dtype, {4, 100, 1, channels}),
                sample.array(dtype, {4, 100, 1, channels})};
  inputs.cached =
      Cached{integers({2}, {290, 37}), {.page_table = integers({2, 3}, {2, 0, 3, 1, 0, 0})}};
  return describe(inputs, {.causal = true, .scale = 2.0, .stream = stream});
}

/// `problem` is the small one.
Results results_of(const Backend& backend, const Problem& problem, Sample& sample, Family family) {
  const DType dtype = problem.q.tensor.dtype;
  const Outputs saved = run_forward(backend, problem, sample, dtype);
  if (family == forward_family(problem)) {
    const Outputs decoded =
        run_forward(backend, decoding_problem(sample, dtype, problem.stream), sample, dtype);
    return {saved.out, saved.lse, saved.statistics, decoded.out, decoded.lse};
  }

  const Gradients gradients{.out = sample.array(dtype, problem.out_shape()),
                            .q = sample.array(dtype, problem.q.tensor.shape),
                            .k = sample.array(dtype, problem.k.tensor.shape),
                            .v = sample.array(dtype, problem.v.tensor.shape)};
  const BackwardArrays arrays =
      describe_backward(problem, {saved.out.tensor, saved.statistics.tensor}, gradients);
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
  for (const auto& [dtype, tolerance] : tolerances) {
    if ((dtype == DType::f64) != is_float64(family)) continue;
    Sample on_host;
    const Problem wanted = small_problem(on_host, dtype, {});
    // The same sizes and alignment tell whether it applies, before anything wakes the GPU.
    Problem moved = wanted;
    moved.q.tensor.device = device;
    if (backend.refusal(moved)) continue;

    cuda::Gpu& gpu = cuda::Gpu::at(device.index);
    cuda::check_not_capturing(gpu, stream);
    Sample on_gpu(device);
    const Problem problem = small_problem(on_gpu, dtype, stream);
    Results got;
    std::optional<std::string> failure;
    try {
      got = results_of(backend, problem, on_gpu, family);
    } catch (const BackendError& error) {
      failure = error.what();
    }
    // An error here has broken the context, and is no reason to try another back end.
    gpu.wait_for(stream.handle);
    if (failure) return {.failure = std::move(failure)};
    return {.failure = difference(got, results_of(reference::backend(), wanted, on_host, family),
                                  tolerance)};
  }
  return {.applies = false};
}

}  // namespace rapt
