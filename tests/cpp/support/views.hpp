// Elements and parts of arrays, whatever their type and strides.
#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

#include "core/sequence.hpp"
#include "rapt/options.hpp"
#include "rapt/tensor.hpp"

namespace rapt::test {

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// Calls `visit` with each index of `shape`, in row-major order.
void for_each_index(const Dims& shape, const std::function<void(const Dims&)>& visit);

/// Bytes from `array.data` to an element. Arrays broadcast: one of lower rank takes the last
/// entries of `index`, and an axis of size 1 takes any entry.
Index offset_of(const TensorView& array, const Dims& index);

double get(const TensorView& array, const Dims& index);
void set(const MutableTensorView& array, const Dims& index, double value);
void fill(const MutableTensorView& array, double value);

/// Every element, in row-major order.
std::vector<double> values_of(const TensorView& array);
std::vector<std::byte> bytes_of(const TensorView& array);

/// `shape`, with 1 along each axis for which `shares` is not 0.
Dims broadcast_along(Dims shape, const Dims& shares);

/// The part of an array that `range` selects along one axis. A negative axis counts from the end.
template <class Void>
BasicTensorView<Void> narrow(BasicTensorView<Void> array, int axis, Range range) {
  if (axis < 0) axis += array.rank();
  array.shape[axis] = range.size();
  if (array.empty()) return array;
  const auto* first = static_cast<const std::byte*>(array.data);
  array.data =
      const_cast<std::byte*>(first + range.begin * array.strides[axis] * size_of(array.dtype));
  return array;
}

/// Token scales, which are (rows, slots, heads), as a call in `layout` takes them.
template <class Void>
BasicTensorView<Void> scales_in_layout(BasicTensorView<Void> scales, Layout layout) {
  if (layout == Layout::bshd) return scales;
  std::swap(scales.shape[1], scales.shape[2]);
  std::swap(scales.strides[1], scales.strides[2]);
  return scales;
}

}  // namespace rapt::test
