// The lenders of NumPy's arrays and of PyTorch's tensors.
#include "python/lender.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <string_view>

#include "base/memory.hpp"
#include "base/text.hpp"
#include "python/gil.hpp"

namespace rapt::python {
namespace {

/// The result of a call that may raise. A failed allocation is repeated by the kind, which words
/// it.
nb::object unless_raised(const PyObject* result) {
  if (result == nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  if (result == nullptr) PyErr_Clear();
  return nb::steal(result);
}

/// A lender whose ordinary arrays are of one Python type.
class TypedLender : public Lender {
 public:
  TypedLender(nb::object kind, nb::object type) : Lender(std::move(kind)), type_(std::move(type)) {}

  bool owns(nb::handle value) const override {
    return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type_.ptr())) != 0;
  }

  nb::object adopt(nb::handle /*like*/, const Result& result) const override {
    return result.array;
  }

 protected:
  bool is_ordinary(nb::handle value) const { return value.type().is(type_); }

 private:
  nb::object type_;
};

/// It goes by the buffer protocol, which is several times quicker than DLPack.
class NumPyLender final : public TypedLender {
 public:
  NumPyLender(nb::object kind, nb::object type, nb::object empty)
      : TypedLender(std::move(kind), std::move(type)), empty_(std::move(empty)) {}

  /// An array that is referred to cannot be resized, so the buffer need not be held.
  std::optional<Array> view(nb::handle array, bool /*may_be_float8*/) const override {
    if (!is_ordinary(array)) return {};
    Py_buffer buffer;
    // NumPy would warn at a request to write, if the array came from np.broadcast_arrays.
    if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
      unless_raised(nullptr);
      return {};
    }
    // Only the kind knows whether the call would write to a read-only array.
    const std::optional<TensorView> found = buffer.readonly != 0 ? std::nullopt : view_of(buffer);
    PyBuffer_Release(&buffer);
    if (!found) return {};
    return Array{.view = *found, .source = nb::borrow(array), .lease = {}};
  }

  Result allocate(nb::handle like, const TensorView& like_view, const Dims& shape,
                  DType dtype) const override {
    const char* const code = dtype == DType::f32 ? "f" : dtype == DType::f64 ? "d" : "e";
    if (dtype == DType::f32 || dtype == DType::f64 || dtype == DType::f16) {
      const nb::object made = unless_raised(PyObject_CallFunctionObjArgs(
          empty_.ptr(), to_tuple(shape).ptr(), nb::str(code).ptr(), nullptr));
      if (made) {
        if (std::optional<Array> lent = view(made, false)) return {made, std::move(*lent)};
      }
    }
    return Lender::allocate(like, like_view, shape, dtype);
  }

 private:
  static std::optional<TensorView> view_of(const Py_buffer& buffer) {
    constexpr std::string_view codes = "fde?li";
    constexpr std::array types = {DType::f32,     DType::f64, DType::f16,
                                  DType::boolean, DType::i64, DType::i32};
    const std::size_t code = buffer.format[1] == '\0' ? codes.find(buffer.format[0]) : codes.size();
    if (code >= codes.size() || buffer.ndim > Dims::capacity) return {};
    TensorView found{buffer.buf, types[code], {}, {}};
    for (int axis = 0; axis < buffer.ndim; ++axis) {
      if (buffer.strides[axis] % buffer.itemsize != 0) return {};
      found.shape.push_back(buffer.shape[axis]);
      found.strides.push_back(buffer.strides[axis] / buffer.itemsize);
    }
    return found;
  }

  nb::object empty_;
};

/// The start of DLPack's DLPackExchangeAPI, in major version 1.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeApi* older;
  std::array<void*, 3> owning_functions;
  int (*describe)(void* object, nb::dlpack::dltensor* out);
};

/// The table in `capsule`, if it is one that this code understands.
const ExchangeApi* exchange_api(nb::handle capsule) {
  constexpr const char* name = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), name));
  while (api != nullptr && api->major != 1) api = api->older;
  return api != nullptr && api->describe != nullptr ? api : nullptr;
}

/// DLPack describes some tensors wrongly, and the kind refuses all that are not ordinary.
class TensorLender final : public TypedLender {
 public:
  /// `exporter` is the type's exchange API, which is several times quicker, or else a function that
  /// gives a capsule. `types` has PyTorch's name for each type.
  TensorLender(nb::object kind, nb::object type, nb::object exporter, nb::object types)
      : TypedLender(std::move(kind), std::move(type)),
        exporter_(std::move(exporter)),
        types_(std::move(types)),
        api_(exchange_api(exporter_)) {}

  std::optional<Array> view(nb::handle tensor, bool may_be_float8) const override {
    static const nb::handle is_neg = interned("is_neg");
    if (api_ == nullptr || !is_ordinary(tensor) || tensor.attr(is_neg)().is(Py_True)) return {};
    try {
      return checked_view("", tensor, may_be_float8);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return {};
    } catch (const Error&) {
      return {};
    }
  }

  Array checked_view(std::string_view name, nb::handle tensor, bool may_be_float8) const {
    static const std::array names = {interned("untyped_storage"), interned("nbytes"),
                                     interned("storage_offset")};
    const auto& [untyped_storage, nbytes, storage_offset] = names;
    const auto storage_bytes =
        nb::cast<std::int64_t>(tensor.attr(untyped_storage)().attr(nbytes)());
    auto last = nb::cast<std::int64_t>(tensor.attr(storage_offset)());
    Array array = exported(name, tensor, may_be_float8);
    const TensorView& view = array.view;
    if (view.empty()) return array;
    check_memory(name, view, view.device);
    // DLPack lacks the storage's size, which alone shows that the memory is gone.
    for (int axis = 0; axis < view.rank(); ++axis) {
      last += (view.shape[axis] - 1) * view.strides[axis];
    }
    if (const std::int64_t needed = (last + 1) * size_of(view.dtype); needed > storage_bytes) {
      fail(name, " has a storage of ", storage_bytes, " bytes; expected at least ", needed,
           ". It has been freed or resized.");
    }
    return array;
  }

  Result allocate(nb::handle like, const TensorView& like_view, const Dims& shape,
                  DType dtype) const override {
    static const nb::handle new_empty = interned("new_empty");
    static const nb::handle keywords = nb::make_tuple(interned("dtype")).release();
    // PyTorch takes as long to parse a tuple of sizes and a keyword as to allocate.
    const nb::tuple sizes = to_tuple(shape);
    const nb::object type =
        dtype == like_view.dtype ? nb::object() : nb::object(types_.attr(name_of(dtype).data()));
    std::array<PyObject*, Dims::capacity + 2> arguments{like.ptr()};
    for (int axis = 0; axis < shape.size(); ++axis)
      arguments[axis + 1] = PyTuple_GET_ITEM(sizes.ptr(), axis);
    arguments[shape.size() + 1] = type.ptr();
    const nb::object made = unless_raised(sleeping_at_exit([&] {
      return PyObject_VectorcallMethod(new_empty.ptr(), arguments.data(), shape.size() + 1,
                                       type ? keywords.ptr() : nullptr);
    }));
    // A new tensor has all of its storage, unless a mode has answered with another type.
    if (made && is_ordinary(made)) return {made, exported("out", made, false)};
    return Lender::allocate(like, like_view, shape, dtype);
  }

 private:
  Array exported(std::string_view name, nb::handle tensor, bool may_be_float8) const {
    if (api_ == nullptr) return leased(name, tensor, exporter_(tensor));
    nb::dlpack::dltensor described;
    if (api_->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
    constexpr nb::dlpack::dtype float8_e4m3fn{10, 8, 1};
    const bool is_float8 = may_be_float8 && described.dtype == float8_e4m3fn;
    if (is_float8) described.dtype = nb::dtype<std::uint8_t>();
    Array array{
        .view = view_of(name, tensor, described), .source = nb::borrow(tensor), .lease = {}};
    if (is_float8) array.view.dtype = DType::f8_e4m3;
    return array;
  }

  nb::object exporter_;
  nb::object types_;
  const ExchangeApi* api_;
};

}  // namespace

nb::tuple to_tuple(const Dims& dims) {
  auto sizes = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  if (!sizes.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.size(); ++axis) {
    PyTuple_SET_ITEM(sizes.ptr(), axis, nb::cast(dims[axis]).release().ptr());
  }
  return sizes;
}

Lender::Result Lender::allocate(nb::handle like, const TensorView& /*like_view*/, const Dims& shape,
                                DType dtype) const {
  const nb::object made =
      call_python(kind_.attr("allocate"), like, to_tuple(shape), name_of(dtype));
  return {made[0], nb::cast<Array>(made[1])};
}

nb::object Lender::adopt(nb::handle like, const Result& result) const {
  return call_python(kind_.attr("adopt"), like, result.array,
                     nb::cast(result.view, nb::rv_policy::copy));
}

void bind_lenders(nb::module_& module) {
  nb::class_<Lender>(module, "Lender")
      .def(nb::init<nb::object>())
      .def("view", [](const Lender& self, nb::handle array) { return self.view(array, false); });
  nb::class_<NumPyLender, Lender>(module, "NumPyLender")
      .def(nb::init<nb::object, nb::object, nb::object>());
  nb::class_<TensorLender, Lender>(module, "TensorLender")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object>())
      .def("checked_view", [](const TensorLender& self, std::string_view name, nb::handle tensor) {
        return self.checked_view(name, tensor, false);
      });
  module.def(
      "is_exchange_api", [](nb::handle capsule) { return exchange_api(capsule) != nullptr; },
      nb::arg().none());
}

}  // namespace rapt::python
