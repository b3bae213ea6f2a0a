#pragma once

#include "base/index.hpp"
#include "rapt/tensor.hpp"

namespace rapt {

/// Calls `visit` with the address of each element of the array's first `axes` axes, in row-major
/// order. With fewer axes than it has, those are the starts of its rows.
template <class Void, class Visit>
void for_each_address(const BasicTensorView<Void>& tensor, int axes, const Visit& visit) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  if (tensor.empty()) return;
  const Index element_bytes = size_of(tensor.dtype);
  std::array<Index, Dims::capacity> index{};
  for (Index offset = 0;;) {
    visit(static_cast<Byte*>(tensor.data) + offset * element_bytes);
    int axis = axes - 1;
    for (; axis >= 0 && index[axis] + 1 == tensor.shape[axis]; --axis) {
      offset -= index[axis] * tensor.strides[axis];
      index[axis] = 0;
    }
    if (axis < 0) return;
    ++index[axis];
    offset += tensor.strides[axis];
  }
}

}  // namespace rapt
