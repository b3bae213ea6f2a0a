#include "dispatch/self_check.hpp"

#include <cmath>
#include <deque>
#include <vector>

#include "core/element.hpp"
#include "core/float_mode.hpp"
#include "core/text.hpp"
#include "core/validate.hpp"
#include "dispatch/run.hpp"
#include "reference/reference.hpp"

namespace rapt {
namespace {

/// Owns the arrays of a check.
class Sample {
 public:
  /// A fixed scatter of numbers from -1 to 1, or of bools that are mostly true.
  MutableTensorView array(DType dtype, const Dims& shape) {
    const Dims strides = contiguous_strides(shape);
    const Index count = shape[0] * strides[0];
    auto* bytes = reinterpret_cast<std::byte*>(arrays_.emplace_back(count).data());
    for (Index i = 0; i < count; ++i) {
      state_ = state_ * 1664525 + 1013904223;
      const double x = state_ * 0x1p-31 - 1;
      if (dtype == DType::boolean) {
        bytes[i] = x > -0.8 ? std::byte{1} : std::byte{0};
      } else {
        write_float(bytes + i * size_of(dtype), dtype, x);
      }
    }
    return {bytes, dtype, shape, strides};
  }

 private:
  std::deque<std::vector<double>> arrays_;
  std::uint32_t state_ = 1;
};

std::optional<std::string> difference(std::string_view name, const TensorView& got,
                                      const TensorView& wanted, double tolerance) {
  const auto element = [](const TensorView& array, Index i) {
    return read_float(static_cast<const std::byte*>(array.data) + i * size_of(array.dtype),
                      array.dtype);
  };
  for (Index i = 0; i < got.shape[0] * got.strides[0]; ++i) {
    if (std::abs(element(got, i) - element(wanted, i)) <= tolerance) continue;
    return text(got.dtype, " ", name, "[", i, "] is ", element(got, i),
                ", where the reference has ", element(wanted, i));
  }
  return {};
}

/// Two tiles, a full strip and a ragged one, a ragged head size, and every option.
CheckResult check_forward(const Backend& backend, DType dtype, double tolerance) {
  constexpr Index queries = 26;
  constexpr Index keys = 70;
  constexpr Index heads = 2;
  constexpr Index channels = 19;
  Sample sample;
  const Inputs inputs{sample.array(dtype, {queries, heads, channels}),
                      sample.array(dtype, {keys, 1, channels}),
                      sample.array(dtype, {keys, 1, channels})};
  const Problem problem = describe(inputs, {.causal = true,
                                            .window = {.left = 20},
                                            .key_mask = sample.array(DType::boolean, {keys}),
                                            .mask = sample.array(DType::boolean, {queries, keys}),
                                            .bias = {sample.array(dtype, {queries, keys})},
                                            .scale = 1.0,
                                            .softcap = 5.0,
                                            .alibi = sample.array(dtype, {heads}),
                                            .sinks = sample.array(dtype, {heads})});
  if (backend.refusal(problem)) return {.applies = false};

  const auto run_on = [&](const Backend& which) {
    Outputs outputs = describe_outputs(problem, sample.array(dtype, problem.out_shape()),
                                       sample.array(problem.sum_type(), problem.lse_shape()));
    run_alone(*which.plan_forward(problem, outputs, 1));
    return outputs;
  };
  const Outputs got = run_on(backend);
  const Outputs wanted = run_on(reference::backend());
  auto failure = difference("out", got.out.tensor, wanted.out.tensor, tolerance);
  if (!failure) failure = difference("lse", got.lse.tensor, wanted.lse.tensor, tolerance);
  return {.failure = failure};
}

}  // namespace

std::string_view name_of(Family family) {
  return family == Family::forward ? "forward" : "forward float64";
}

Family forward_family(const Problem& problem) {
  return problem.sum_type() == DType::f64 ? Family::forward_float64 : Family::forward;
}

CheckResult self_check(const Backend& backend, Family family) {
  const FloatMode mode(Subnormals::keep);
  if (family == Family::forward_float64) return check_forward(backend, DType::f64, 1e-12);
  // Outputs are under 1, so a 16-bit one may differ by a single step of its type at 1.
  CheckResult result = check_forward(backend, DType::f32, 1e-4);
  if (!result.failure) result = check_forward(backend, DType::f16, 0x1p-10);
  if (!result.failure) result = check_forward(backend, DType::bf16, 0x1p-7);
  return result;
}

}  // namespace rapt
