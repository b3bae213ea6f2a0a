#pragma once

#include <optional>
#include <utility>

#include "python/array.hpp"

namespace rapt::python {

nb::tuple to_tuple(const Dims& dims);

/// An array library, as C++ sees it. This class leaves everything to the library's
/// rapt._arrays.Kind. A subclass views and allocates ordinary arrays by itself, which is quicker.
class Lender {
 public:
  struct Result {
    nb::object array;
    Array view;
  };

  explicit Lender(nb::object kind) : kind_(std::move(kind)) {}
  virtual ~Lender() = default;

  const nb::object& kind() const { return kind_; }

  /// Whether it is surely an array of this library.
  virtual bool owns(nb::handle /*value*/) const { return false; }

  /// Empty for any array that is in doubt, which the kind then lends or refuses.
  virtual std::optional<Array> view(nb::handle /*array*/, bool /*may_be_float8*/) const {
    return {};
  }

  /// An uninitialised contiguous array for a result of `like`, whose view is `like_view`.
  virtual Result allocate(nb::handle like, const TensorView& like_view, const Dims& shape,
                          DType dtype) const;

  /// What the caller gets for a result, once it has been written.
  virtual nb::object adopt(nb::handle like, const Result& result) const;

 private:
  nb::object kind_;
};

}  // namespace rapt::python
