#pragma once

#include <string_view>

#include "core/sequence.hpp"
#include "rapt/tensor.hpp"

namespace rapt {

/// Which axes of an array mean what.
struct Axes {
  static constexpr int none = -1;

  int batch_rank = 0;  ///< The leading axes that number sequences: all the batch axes, or none.
  int head = none;
  int row = none;
  int column = none;
};

/// An array argument that has been checked, with the meaning of its axes.
template <class Void>
struct BasicOperand {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;

  std::string_view name;  ///< Empty if the argument was not given.
  BasicTensorView<Void> tensor;
  Axes axes;

  explicit operator bool() const { return !name.empty(); }

  /// The number of elements along an axis. One that the array lacks has size 1.
  Index size(int axis) const { return axis == Axes::none ? 1 : tensor.shape[axis]; }

  /// Bytes between neighbours along an axis. One of size 1 broadcasts.
  Index stride(int axis) const {
    return size(axis) <= 1 ? 0 : tensor.strides[axis] * size_of(tensor.dtype);
  }

  /// The part that belongs to entry `b` of a batch of shape `batch`, from row `first_row` on.
  [[gnu::always_inline]] BasicSlice<Byte> slice(const Dims& batch, Index b,
                                                Index first_row = 0) const {
    if (!*this || tensor.empty()) return {};
    return {first_byte(batch, b, first_row), tensor.dtype, stride(axes.head), stride(axes.row),
            stride(axes.column)};
  }

 private:
  Byte* first_byte(const Dims& batch, Index b, Index first_row) const {
    Index offset = first_row < size(axes.row) ? first_row * stride(axes.row) : 0;
    for (int axis = axes.batch_rank - 1; axis >= 0 && b != 0; b /= batch[axis], --axis) {
      offset += b % batch[axis] * stride(axis);
    }
    return static_cast<Byte*>(tensor.data) + offset;
  }
};

using Operand = BasicOperand<const void>;
using MutableOperand = BasicOperand<void>;

}  // namespace rapt
