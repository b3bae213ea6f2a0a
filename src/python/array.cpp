// Arrays cross between Python and C++ by DLPack, without a copy.
#include "python/array.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "base/memory.hpp"
#include "base/text.hpp"
#include "python/lender.hpp"

namespace rapt::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct Encoding {
  DType dtype;
  Code code;

  nb::dlpack::dtype dlpack() const {
    return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
  }
};

constexpr std::array<Encoding, 13> encodings{{
    {DType::f32, Code::Float},
    {DType::bf16, Code::Bfloat},
    {DType::f16, Code::Float},
    {DType::f64, Code::Float},
    {DType::boolean, Code::Bool},
    {DType::i64, Code::Int},
    {DType::i32, Code::Int},
    {DType::i16, Code::Int},
    {DType::i8, Code::Int},
    {DType::u64, Code::UInt},
    {DType::u32, Code::UInt},
    {DType::u16, Code::UInt},
    {DType::u8, Code::UInt},
}};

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

[[noreturn]] void refuse_type(std::string_view name, nb::handle source) {
  const nb::object dtype = nb::getattr(source, "dtype", nb::str("of an unknown type"));
  fail<ArgumentTypeError>(name, " is ", nb::str(dtype).c_str(),
                          "; expected float32, bfloat16, float16, float64, an integer or bool");
}

/// Null for a device that Rapt has no back end for. Pinned memory is the host's.
std::optional<Device> device_of(const nb::dlpack::device& device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value: return Device{};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: return Device{DeviceKind::cuda, device.device_id};
    default: return {};
  }
}

TensorView view_of(std::string_view name, nb::handle source, const nb::dlpack::dltensor& tensor) {
  const auto* encoding = std::find_if(encodings.begin(), encodings.end(), [&](const Encoding& e) {
    return e.dlpack() == tensor.dtype;
  });
  if (encoding == encodings.end()) refuse_type(name, source);
  const std::optional<Device> device = device_of(tensor.device);
  if (!device) {
    fail<UnsupportedError>(name, " is on DLPack's device type ", tensor.device.device_type,
                           "; expected cpu or cuda");
  }
  if (tensor.ndim > Dims::capacity) {
    fail(name, " has ", tensor.ndim, " axes; expected at most ", Dims::capacity);
  }
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  const Dims shape(std::span(tensor.shape, rank));
  const Dims strides =
      tensor.strides == nullptr ? contiguous_strides(shape) : Dims(std::span(tensor.strides, rank));
  const auto* base = static_cast<const std::byte*>(tensor.data);
  return {base == nullptr ? nullptr : base + tensor.byte_offset, encoding->dtype, shape, strides,
          *device};
}

/// From NumPy, a DLPack capsule, or any array with __dlpack__.
Array leased(std::string_view name, nb::handle source, nb::handle exported) {
  Array array{.view = {}, .source = nb::borrow(source), .lease = {}};
  if (!nb::try_cast(exported, array.lease, false)) refuse_type(name, source);
  const auto& lease = array.lease;
  array.view = view_of(name, source,
                       {.data = const_cast<void*>(lease.data()),
                        .device = {lease.device_type(), lease.device_id()},
                        .ndim = static_cast<std::int32_t>(lease.ndim()),
                        .dtype = lease.dtype(),
                        .shape = const_cast<std::int64_t*>(lease.shape_ptr()),
                        .strides = const_cast<std::int64_t*>(lease.stride_ptr())});
  return array;
}

/// A method's name, made once, as a call may be over in microseconds.
class Method {
 public:
  explicit Method(const char* name) : name_(nb::steal(PyUnicode_InternFromString(name))) {}

  nb::object operator()(nb::handle self) const { return self.attr(name_)(); }

  /// Null if the method raises, with the error still set.
  nb::object operator()(nb::handle self, const Dims& numbers) const {
    const nb::object method = self.attr(name_);
    return nb::steal(PyObject_CallObject(method.ptr(), to_tuple(numbers).ptr()));
  }

 private:
  nb::object name_;
};

/// Lends the memory of PyTorch's tensors, of which DLPack describes some wrongly.
class TensorLender final : public Lender {
 public:
  /// `exporter` is the type's exchange API, which is several times quicker, or else a function that
  /// gives a capsule. A doubtful tensor goes to `vet(name, tensor, error)`, which may refuse it,
  /// or return the tensor that holds its values.
  TensorLender(nb::object kind, nb::object plain_type, nb::object exporter, nb::object vet)
      : Lender(std::move(kind)),
        plain_type_(std::move(plain_type)),
        exporter_(std::move(exporter)),
        vet_(std::move(vet)),
        api_(exchange_api(exporter_)) {}

  Array view(std::string_view name, nb::handle tensor) const override {
    if (!tensor.type().is(plain_type_) || is_neg_(tensor).is(Py_True)) {
      const nb::object holder = vet_(name, tensor, nb::none());
      if (!holder.is_none()) return view(name, holder);
    }
    try {
      return checked_view(name, tensor);
    } catch (const nb::python_error& error) {
      vet_(name, tensor, error.value());
      throw;
    } catch (const Error&) {
      vet_(name, tensor, nb::none());  // Its device or its layout may be the better reason.
      throw;
    }
  }

  Result allocate(nb::handle like, DType like_type, const Dims& shape, DType dtype) const override {
    // PyTorch takes as long to parse a tuple and a keyword as to allocate.
    if (dtype == like_type) {
      if (const nb::object tensor = new_empty_(like, shape)) {
        // A new tensor has all of its storage, unless a mode has answered with another type.
        const bool is_plain = tensor.type().is(plain_type_);
        return {tensor, is_plain ? exported("out", tensor) : view("out", tensor)};
      }
      if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
      PyErr_Clear();  // The kind will meet the same error, and word it.
    }
    return Lender::allocate(like, like_type, shape, dtype);
  }

  nb::object adopt(nb::handle /*like*/, const Result& result) const override {
    return result.array;
  }

 private:
  Array checked_view(std::string_view name, nb::handle tensor) const {
    const auto storage_bytes = nb::cast<std::int64_t>(nbytes_(untyped_storage_(tensor)));
    auto last = nb::cast<std::int64_t>(storage_offset_(tensor));
    Array array = exported(name, tensor);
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

  Array exported(std::string_view name, nb::handle tensor) const {
    if (api_ == nullptr) {
      vet_(name, tensor, nb::none());
      return leased(name, tensor, exporter_(tensor));
    }
    nb::dlpack::dltensor described;
    if (api_->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
    return {.view = view_of(name, tensor, described), .source = nb::borrow(tensor), .lease = {}};
  }

  nb::object plain_type_;
  nb::object exporter_;
  nb::object vet_;
  const ExchangeApi* api_;
  Method is_neg_{"is_neg"};
  Method untyped_storage_{"untyped_storage"};
  Method new_empty_{"new_empty"};
  Method nbytes_{"nbytes"};
  Method storage_offset_{"storage_offset"};
};

template <class Framework>
nb::ndarray<Framework> export_as(DType dtype, const Array& array, nb::handle owner) {
  const TensorView& view = array.view;
  const std::vector<std::size_t> shape(view.shape.begin(), view.shape.end());
  const auto* encoding = std::find_if(encodings.begin(), encodings.end(),
                                      [&](const Encoding& e) { return e.dtype == dtype; });
  const int device =
      view.device.kind == DeviceKind::cuda ? nb::device::cuda::value : nb::device::cpu::value;
  return {array.writable().data, shape.size(),       shape.data(), owner,
          view.strides.begin(),  encoding->dlpack(), device,       view.device.index};
}

nb::ndarray<nb::array_api> to_dlpack(nb::pointer_and_handle<Array> array) {
  return export_as<nb::array_api>(array.p->view.dtype, *array.p, array.h);
}

/// NumPy alone has no bfloat16, so that comes as 16-bit integers.
nb::ndarray<nb::numpy> to_numpy(nb::pointer_and_handle<Array> array) {
  const DType dtype = array.p->on_host("an array").dtype;
  return export_as<nb::numpy>(dtype == DType::bf16 ? DType::u16 : dtype, *array.p, array.h);
}

}  // namespace

const TensorView& Array::on_host(std::string_view name) const {
  if (view.device.kind != DeviceKind::cpu) {
    fail(name, " is on ", view.device, "; expected cpu, since the host reads it");
  }
  return view;
}

DType dtype_named(std::string_view name) {
  for (const Encoding& encoding : encodings) {
    if (name_of(encoding.dtype) == name) return encoding.dtype;
  }
  fail<ArgumentTypeError>("there is no type named ", name);
}

void bind_array(nb::module_& module) {
  nb::class_<Array>(module, "Array")
      .def_prop_ro("dtype", [](const Array& array) { return name_of(array.view.dtype); })
      .def("to_dlpack", to_dlpack)
      .def("to_numpy", to_numpy);
  module.def("from_array",
             [](std::string_view name, nb::handle array) { return leased(name, array, array); });
  module.def("from_capsule", leased);
  module.def("from_bfloat16_bits", [](std::string_view name, nb::handle bits) {
    Array array = leased(name, bits, bits);
    if (array.view.dtype != DType::u16) refuse_type(name, bits);
    array.view.dtype = DType::bf16;
    return array;
  });
  nb::class_<Lender>(module, "Lender").def(nb::init<nb::object>()).def("view", &Lender::view);
  nb::class_<TensorLender, Lender>(module, "TensorLender")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object>());
  module.def("is_writable", [](nb::handle array) {
    nb::ndarray<> writable;
    return nb::try_cast(array, writable, false);
  });
  module.def(
      "is_exchange_api", [](nb::handle capsule) { return exchange_api(capsule) != nullptr; },
      nb::arg().none());
}

}  // namespace rapt::python
