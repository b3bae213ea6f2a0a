#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

#include "rapt/dtype.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// One number for each axis of an array: its shape or its strides. It never allocates.
class Dims {
 public:
  static constexpr int capacity = 12;

  Dims() = default;
  /// Like push_back, these throw ArgumentError past the capacity.
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values)) {}
  explicit Dims(std::span<const std::int64_t> values);

  void push_back(std::int64_t value);

  int size() const noexcept { return size_; }
  std::int64_t operator[](int axis) const noexcept { return begin()[axis]; }
  std::int64_t& operator[](int axis) noexcept { return *(values_.data() + axis); }
  const std::int64_t* begin() const noexcept { return values_.data(); }
  const std::int64_t* end() const noexcept { return begin() + size_; }

  friend bool operator==(const Dims& a, const Dims& b) noexcept {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::array<std::int64_t, capacity> values_{};
  int size_ = 0;
};

/// The strides of a row-major array of this shape.
Dims contiguous_strides(const Dims& shape);

enum class DeviceKind : std::uint8_t { cpu, cuda };

/// Where an array's memory lies.
struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// An array that someone else owns. Strides count elements, and may be zero or negative.
/// Use it through TensorView and MutableTensorView.
template <class Void>
struct BasicTensorView {
  Void* data = nullptr;
  DType dtype = DType::f32;
  Dims shape;
  Dims strides;
  Device device;

  BasicTensorView() = default;

  BasicTensorView(Void* first, DType type, const Dims& sizes, const Dims& steps, Device place = {})
      : data(first), dtype(type), shape(sizes), strides(steps), device(place) {}

  template <class T>
    requires Element<std::remove_const_t<T>> && std::is_convertible_v<T*, Void*>
  BasicTensorView(T* first, const Dims& sizes, const Dims& steps, Device place = {})
      : BasicTensorView(first, dtype_of<std::remove_const_t<T>>(), sizes, steps, place) {}

  /// A row-major array on the CPU.
  template <class T>
    requires Element<std::remove_const_t<T>> && std::is_convertible_v<T*, Void*>
  BasicTensorView(T* first, const Dims& sizes)
      : BasicTensorView(first, sizes, contiguous_strides(sizes)) {}

  /// What may be written may also be read.
  template <class Other>
    requires(std::is_const_v<Void> && !std::is_const_v<Other>)
  BasicTensorView(const BasicTensorView<Other>& other)  // NOLINT(misc-explicit-constructor)
      : BasicTensorView(other.data, other.dtype, other.shape, other.strides, other.device) {}

  int rank() const noexcept { return shape.size(); }
  bool empty() const noexcept { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

}  // namespace rapt
#pragma GCC visibility pop
