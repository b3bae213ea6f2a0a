// Checks that several arguments have in common.
#pragma once

#include <string_view>
#include <vector>

#include "core/element.hpp"
#include "core/sequence.hpp"
#include "core/text.hpp"
#include "rapt/tensor.hpp"

namespace rapt {

void check_float(std::string_view name, const TensorView& tensor);
void check_integer(std::string_view name, const TensorView& tensor);

/// The first `count` of `dims`.
Dims leading(const Dims& dims, int count);

/// `dims` followed by `more`.
Dims joined(Dims dims, const Dims& more);

/// Calls `visit` with each element of an integer array, in row-major order.
template <class Visit>
void for_each_integer(const TensorView& tensor, const Visit& visit, int axis = 0,
                      Index offset = 0) {
  if (axis == 0 && tensor.empty()) return;
  if (axis == tensor.rank()) {
    const auto* first = static_cast<const std::byte*>(tensor.data);
    visit(read_integer(first + offset * size_of(tensor.dtype), tensor.dtype));
    return;
  }
  for (Index i = 0; i < tensor.shape[axis]; ++i) {
    for_each_integer(tensor, visit, axis + 1, offset + i * tensor.strides[axis]);
  }
}

}  // namespace rapt
