#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>
#include <vector>

#include "python/bindings.hpp"
#include "rapt/tensor.hpp"

namespace rapt::python {

/// A view of a Python array, which it keeps alive. Python has checked what DLPack cannot tell.
struct Array {
  TensorView view;
  nb::object source;
  nb::ndarray<nb::ro> lease;

  /// For arrays that Python has found to be writable.
  MutableTensorView writable() const {
    return {const_cast<void*>(view.data), view.dtype, view.shape, view.strides, view.device};
  }

  /// For what the host is about to read. It throws for an array on a GPU.
  const TensorView& on_host(std::string_view name) const;
};

inline std::optional<MutableTensorView> writable(const Array* array) {
  return array == nullptr ? std::nullopt : std::optional(array->writable());
}

inline std::vector<TensorView> views_of(const std::vector<Array>& arrays) {
  std::vector<TensorView> views;
  views.reserve(arrays.size());
  for (const Array& array : arrays) views.push_back(array.view);
  return views;
}

/// Of the types that DLPack carries.
DType dtype_named(std::string_view name);

}  // namespace rapt::python
