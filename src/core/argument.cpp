#include "core/argument.hpp"

#include <algorithm>

#include "base/memory.hpp"

namespace rapt {

void check_memory_or_number(std::string_view name, const TensorView& tensor, Device device) {
  const bool is_number = std::ranges::all_of(tensor.shape, [](Index size) { return size == 1; });
  check_memory(name, tensor, is_number && is_on_cpu(tensor) ? tensor.device : device);
}

void check_has_own_elements(std::string_view name, const TensorView& tensor) {
  if (may_overlap_itself(tensor)) {
    fail(name, " has shape ", tensor.shape, " and strides ", tensor.strides,
         ", so its elements may overlap; expected memory of its own for each");
  }
}

void check_float(std::string_view name, const TensorView& tensor) {
  if (!is_float(tensor.dtype)) {
    fail<ArgumentTypeError>(name, " is ", tensor.dtype,
                            "; expected float32, bfloat16, float16 or float64");
  }
}

void check_integer(std::string_view name, const TensorView& tensor) {
  if (!is_integer(tensor.dtype)) {
    fail<ArgumentTypeError>(name, " is ", tensor.dtype, "; expected an integer type");
  }
}

Dims leading(const Dims& dims, int count) {
  return Dims(std::span(dims.begin(), static_cast<std::size_t>(count)));
}

Dims joined(Dims dims, const Dims& more) {
  for (const Index value : more) dims.push_back(value);
  return dims;
}

}  // namespace rapt
