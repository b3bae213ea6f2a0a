#include "dispatch/sample.hpp"

#include <algorithm>
#include <cmath>

#include "base/element.hpp"
#include "base/text.hpp"
#include "core/validate.hpp"
#include "cuda/runtime/gpu.hpp"
#include "dispatch/run.hpp"

namespace rapt {

MutableTensorView Sample::array(DType dtype, const Dims& shape) {
  const Dims strides = contiguous_strides(shape);
  const Index count = shape[0] * strides[0];
  if (device_.kind == DeviceKind::cpu) {
    memory_.emplace_back(std::shared_ptr<double[]>(new double[count]));
  } else {
    memory_.emplace_back(cuda::Gpu::at(device_.index).mapped_memory(count * size_of(dtype)));
  }
  auto* const bytes = static_cast<std::byte*>(memory_.back().get());
  for (Index i = 0; i < count; ++i) {
    state_ = state_ * 1664525 + 1013904223;
    const double x = state_ * 0x1p-31 - 1;
    if (dtype == DType::boolean) {
      bytes[i] = x > -0.8 ? std::byte{1} : std::byte{0};
    } else if (dtype != DType::i32) {
      write_float(bytes + i * size_of(dtype), dtype, size_of(dtype) == 1 ? x * byte_range : x);
    }
  }
  return {bytes, dtype, shape, strides, device_};
}

std::optional<std::string> difference(const Results& got, const Results& wanted, double tolerance) {
  const auto element = [](const TensorView& array, Index i) {
    return read_float(static_cast<const std::byte*>(array.data) + i * size_of(array.dtype),
                      array.dtype);
  };
  for (std::size_t n = 0; n < got.size(); ++n) {
    const TensorView ours = got[n].tensor;
    for (Index i = 0; i < ours.shape[0] * ours.strides[0]; ++i) {
      const double right = element(wanted[n].tensor, i);
      if (std::abs(element(ours, i) - right) <= tolerance * std::max(std::abs(right), 1.0))
        continue;
      return text("element ", i, " of ", got[n].name, " in ", ours.dtype, " is ", element(ours, i),
                  ", where the reference has ", right);
    }
  }
  return {};
}

Outputs run_forward(const Backend& backend, const Problem& problem, Sample& sample,
                    DType out_type) {
  // One by one, since the order of a call's arguments would decide which numbers each draws.
  const MutableTensorView out = sample.array(out_type, problem.out_shape());
  const MutableTensorView lse = sample.array(problem.sum_type(), problem.lse_shape());
  Outputs outputs = describe_outputs(problem, out, lse,
                                     sample.array(problem.sum_type(), problem.statistics_shape()));
  run_alone(*backend.plan_forward(problem, outputs, 1));
  return outputs;
}

}  // namespace rapt
