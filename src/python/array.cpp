// Arrays cross between Python and C++ by DLPack, without a copy.
#include "python/array.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "base/text.hpp"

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

void require_host(std::string_view name, const TensorView& view) {
  if (view.device.kind != DeviceKind::cpu) {
    fail(name, " is on ", view.device, "; expected cpu, since the host reads it");
  }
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
      .def_prop_ro("ndim", [](const Array& array) { return array.view.rank(); })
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
  // Older libraries cannot lend float8 by DLPack, so it crosses as bytes.
  module.def("as_float8", [](Array bytes) {
    if (bytes.view.dtype != DType::u8) fail<ArgumentTypeError>("float8 must cross as uint8");
    bytes.view.dtype = DType::f8_e4m3;
    return bytes;
  });
  module.def("is_writable", [](nb::handle array) {
    nb::ndarray<> writable;
    return nb::try_cast(array, writable, false);
  });
}

}  // namespace rapt::python
