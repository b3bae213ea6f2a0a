#include "support/views.hpp"

#include <cstring>

#include "base/element.hpp"

namespace rapt::test {
namespace {

const std::byte* address_of(const TensorView& array, const Dims& index) {
  return static_cast<const std::byte*>(array.data) + offset_of(array, index);
}

template <class Integer>
void write_as(std::byte* to, double value) {
  const auto integer = static_cast<Integer>(static_cast<std::int64_t>(value));
  std::memcpy(to, &integer, sizeof integer);
}

}  // namespace

void for_each_index(const Dims& shape, const std::function<void(const Dims&)>& visit) {
  Dims index;
  for (const Index size : shape) {
    if (size == 0) return;
    index.push_back(0);
  }
  for (int axis = 0; axis >= 0;) {
    visit(index);
    for (axis = shape.size() - 1; axis >= 0 && ++index[axis] == shape[axis];) index[axis--] = 0;
  }
}

Index offset_of(const TensorView& array, const Dims& index) {
  const int skipped = index.size() - array.rank();
  Index offset = 0;
  for (int axis = 0; axis < array.rank(); ++axis) {
    if (array.shape[axis] != 1) offset += index[skipped + axis] * array.strides[axis];
  }
  return offset * size_of(array.dtype);
}

double get(const TensorView& array, const Dims& index) {
  const std::byte* from = address_of(array, index);
  return is_float(array.dtype) ? read_float(from, array.dtype)
                               : static_cast<double>(read_integer(from, array.dtype));
}

void set(const MutableTensorView& array, const Dims& index, double value) {
  std::byte* to = static_cast<std::byte*>(array.data) + offset_of(array, index);
  if (is_float(array.dtype)) {
    write_float(to, array.dtype, value);
    return;
  }
  switch (size_of(array.dtype)) {
    case 1: write_as<std::uint8_t>(to, value); break;
    case 2: write_as<std::uint16_t>(to, value); break;
    case 4: write_as<std::uint32_t>(to, value); break;
    default: write_as<std::uint64_t>(to, value); break;
  }
}

void fill(const MutableTensorView& array, double value) {
  for_each_index(array.shape, [&](const Dims& index) { set(array, index, value); });
}

Dims broadcast_along(Dims shape, const Dims& shares) {
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shares[axis] != 0) shape[axis] = 1;
  }
  return shape;
}

std::vector<double> values_of(const TensorView& array) {
  std::vector<double> values;
  for_each_index(array.shape, [&](const Dims& index) { values.push_back(get(array, index)); });
  return values;
}

std::vector<std::byte> bytes_of(const TensorView& array) {
  std::vector<std::byte> bytes;
  for_each_index(array.shape, [&](const Dims& index) {
    const std::byte* element = address_of(array, index);
    for (int i = 0; i < size_of(array.dtype); ++i) bytes.push_back(element[i]);
  });
  return bytes;
}

}  // namespace rapt::test
