#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>
#include <vector>

#include "python/bindings.hpp"
#include "rapt/tensor.hpp"

namespace rapt::python {

void require_host(std::string_view name, const TensorView& view);

/// For arrays that Python has found to be writable.
inline MutableTensorView writable(const TensorView& view) {
  return {const_cast<void*>(view.data), view.dtype, view.shape, view.strides, view.device};
}

/// A view of a Python array, which it keeps alive. Python has checked what DLPack cannot tell.
struct Array {
  TensorView view;
  nb::object source;
  nb::ndarray<nb::ro> lease;

  MutableTensorView writable() const { return python::writable(view); }

  /// For what the host is about to read. It throws for an array on a GPU.
  const TensorView& on_host(std::string_view name) const {
    require_host(name, view);
    return view;
  }
};

/// `source` is only for the words of an error.
TensorView view_of(std::string_view name, nb::handle source, const nb::dlpack::dltensor& tensor);

/// From NumPy, a DLPack capsule, or any array with __dlpack__.
Array leased(std::string_view name, nb::handle source, nb::handle exported);

inline std::vector<TensorView> views_of(const std::vector<Array>& arrays) {
  std::vector<TensorView> views;
  views.reserve(arrays.size());
  for (const Array& array : arrays) views.push_back(array.view);
  return views;
}

/// Of the types that DLPack carries.
DType dtype_named(std::string_view name);

}  // namespace rapt::python
