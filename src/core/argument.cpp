#include "core/argument.hpp"

namespace rapt {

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
