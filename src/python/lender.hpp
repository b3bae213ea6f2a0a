#pragma once

#include <nanobind/stl/string_view.h>

#include <utility>

#include "python/array.hpp"

namespace rapt::python {

inline nb::tuple to_tuple(const Dims& dims) {
  auto sizes = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  if (!sizes.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.size(); ++axis) {
    PyTuple_SET_ITEM(sizes.ptr(), axis, nb::cast(dims[axis]).release().ptr());
  }
  return sizes;
}

/// An array library, as C++ sees it. This class asks the library's rapt._arrays.Kind for
/// everything; a subclass may answer more quickly by itself.
class Lender {
 public:
  struct Result {
    nb::object array;
    Array view;
  };

  explicit Lender(nb::object kind) : kind_(std::move(kind)) {}
  virtual ~Lender() = default;

  virtual Array view(std::string_view name, nb::handle array) const {
    return nb::cast<Array>(kind_.attr("view")(name, array));
  }

  /// An uninitialised contiguous array for a result of `like`, whose own type is `like_type`.
  virtual Result allocate(nb::handle like, DType /*like_type*/, const Dims& shape,
                          DType dtype) const {
    const nb::object made = kind_.attr("allocate")(like, to_tuple(shape), name_of(dtype));
    return {made[0], nb::cast<Array>(made[1])};
  }

  /// What the caller gets for a result, once it has been written.
  virtual nb::object adopt(nb::handle like, const Result& result) const {
    return kind_.attr("adopt")(like, result.array, nb::cast(result.view, nb::rv_policy::copy));
  }

  /// The Queue of a call on `like`, which lies on a GPU.
  nb::object queue(nb::handle like) const { return kind_.attr("queue")(like); }

 private:
  nb::object kind_;
};

}  // namespace rapt::python
