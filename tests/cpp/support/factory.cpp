#include "support/factory.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "support/views.hpp"

namespace rapt::test {
namespace {

constexpr std::byte poison{0xff};

bool is_poison(const std::vector<std::byte>& bytes) {
  return std::count(bytes.begin(), bytes.end(), poison) == std::ssize(bytes);
}

}  // namespace

Dims Factory::draw_strides(const Dims& shape, Strides kind) {
  Dims strides = contiguous_strides(shape);
  if (kind == Strides::contiguous || random_.chance(0.25)) return strides;

  std::vector<Index> inner_first = random_.permutation(shape.size());
  // Adjacent columns have fast paths, which deserve half of the draws.
  if (shape.size() > 0 && random_.chance(0.5)) {
    std::iter_swap(inner_first.begin(), std::max_element(inner_first.begin(), inner_first.end()));
  }
  Index span = 1;
  for (const Index each : inner_first) {
    const auto axis = static_cast<int>(each);
    if (kind == Strides::broadcast && random_.chance(0.1)) {
      strides[axis] = 0;
      continue;
    }
    if (random_.chance(0.2)) span += random_.between(1, 3);
    strides[axis] = random_.chance(0.2) ? -span : span;
    span *= std::max<Index>(shape[axis], 1);
  }
  return strides;
}

std::span<std::byte> Factory::poisoned_bytes(std::size_t count) {
  const auto bytes = memory_.emplace_back(count, random_.pick({Edge::front, Edge::back})).bytes();
  std::fill(bytes.begin(), bytes.end(), poison);
  return bytes;
}

MutableTensorView Factory::poisoned(DType dtype, const Dims& shape, Strides strides) {
  MutableTensorView view(nullptr, dtype, shape, draw_strides(shape, strides));
  if (view.empty()) return view;
  Index before = 0;
  Index elements = 1;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const Index reach = (shape[axis] - 1) * view.strides[axis];
    before += std::max<Index>(-reach, 0);
    elements += std::abs(reach);
  }
  view.data = poisoned_bytes(elements * size_of(dtype)).data() + before * size_of(dtype);
  return view;
}

MutableTensorView Factory::array(DType dtype, const Dims& shape,
                                 const std::function<double(const Dims&)>& value_at,
                                 Strides strides) {
  const MutableTensorView view = poisoned(dtype, shape, strides);
  for_each_index(shape, [&](const Dims& index) { set(view, index, value_at(index)); });
  return view;
}

MutableTensorView Factory::normal(DType dtype, const Dims& shape, Strides strides) {
  return array(dtype, shape, [&](const Dims&) { return random_.normal(); }, strides);
}

MutableTensorView Factory::filled(DType dtype, const Dims& shape, double value) {
  return array(dtype, shape, [=](const Dims&) { return value; });
}

MutableTensorView Factory::of(DType dtype, const Dims& shape, const std::vector<double>& values,
                              Strides strides) {
  std::size_t next = 0;
  return array(dtype, shape, [&](const Dims&) { return values.at(next++); }, strides);
}

MutableTensorView Factory::copy(const TensorView& array, DType dtype, Strides strides) {
  return of(dtype, array.shape, values_of(array), strides);
}

bool Factory::gaps_are_untouched(const TensorView& array) const {
  if (array.empty()) return true;
  const auto* first = static_cast<const std::byte*>(array.data);
  for (const Pages& pages : memory_) {
    const auto bytes = pages.bytes();
    if (first < bytes.data() || first >= bytes.data() + bytes.size()) continue;
    std::vector<std::byte> gaps(bytes.begin(), bytes.end());
    for_each_index(array.shape, [&](const Dims& index) {
      const Index offset = first - bytes.data() + offset_of(array, index);
      std::fill_n(gaps.begin() + offset, size_of(array.dtype), poison);
    });
    return is_poison(gaps);
  }
  throw std::invalid_argument("this array was made elsewhere");
}

bool is_untouched(const TensorView& array) { return is_poison(bytes_of(array)); }

}  // namespace rapt::test
