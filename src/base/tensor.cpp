#include "rapt/tensor.hpp"

#include "base/allocation.hpp"
#include "base/text.hpp"

namespace rapt {

Dims::Dims(std::span<const std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  if (size_ == capacity) {
    reporting_allocation([] { fail("an array may have at most ", capacity, " axes"); });
  }
  (*this)[size_++] = value;
}

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<std::int64_t>(shape[axis], 1), &stride)) {
      reporting_allocation([&] { fail("the shape ", shape, " has too many elements to address"); });
    }
  }
  return strides;
}

}  // namespace rapt
