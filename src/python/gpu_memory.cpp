// Arrays on a GPU for a library that has no allocator to lend. They are of the default stream.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>
#include <memory>
#include <vector>

#include "base/memory.hpp"
#include "base/text.hpp"
#include "cuda/runtime/gpu.hpp"
#include "python/array.hpp"
#include "python/staging.hpp"

namespace rapt::python {
namespace {

class Memory {
 public:
  Memory(cuda::Gpu& gpu, std::size_t bytes, bool has_other_streams)
      : gpu_(gpu), data_(gpu.allocate(bytes, nullptr)), has_other_streams_(has_other_streams) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  ~Memory() {
    try {
      if (has_other_streams_) gpu_.wait_for_all();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The context has failed or ended, so none of its kernels is running.
    }
    gpu_.release(data_, nullptr);
  }

  /// Null if there was too little.
  void* data() const { return data_; }

 private:
  cuda::Gpu& gpu_;
  void* data_;
  bool has_other_streams_;
};

Array new_array(const Dims& shape, DType dtype, int gpu, bool has_other_streams) {
  std::size_t bytes = size_of(dtype);
  bool overflows = false;
  for (const std::int64_t size : shape) overflows |= __builtin_mul_overflow(bytes, size, &bytes);

  const Device device{DeviceKind::cuda, gpu};
  std::unique_ptr<Memory> memory;
  if (!overflows) memory = std::make_unique<Memory>(cuda::Gpu::at(gpu), bytes, has_other_streams);
  if (!memory || memory->data() == nullptr) {
    fail<OutOfMemoryError>("there is not enough memory on ", device, " for a ", dtype,
                           " array of shape ", shape);
  }
  const nb::capsule owner(memory.get(), [](void* held) noexcept {
    const std::unique_ptr<Memory> freed(static_cast<Memory*>(held));
  });
  const Memory& owned = *memory.release();
  return {.view = {owned.data(), dtype, shape, contiguous_strides(shape), device},
          .source = owner,
          .lease = {}};
}

/// `has_other_streams` says that its user may still be reading it there when it is dropped.
Array allocate(const std::vector<std::int64_t>& shape, std::string_view dtype, int gpu,
               bool has_other_streams) {
  return new_array(Dims(shape), dtype_named(dtype), gpu, has_other_streams);
}

/// The copy keeps the strides, so that a broadcast array is not expanded.
Array upload(std::string_view name, const Array& host, int gpu) {
  const TensorView& view = host.view;
  check_memory(name, view, {});
  if (view.empty()) return new_array(view.shape, view.dtype, gpu, false);
  std::int64_t before = 0;
  std::int64_t after = size_of(view.dtype);
  for (int axis = 0; axis < view.rank(); ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (reach < 0 ? before : after) += std::abs(reach);
  }
  Array copy = new_array({before + after}, DType::u8, gpu, false);
  auto* const first = static_cast<std::byte*>(copy.writable().data);
  Staging::of(gpu).upload(first, static_cast<const std::byte*>(view.data) - before, before + after);
  copy.view = {first + before, view.dtype, view.shape, view.strides, copy.view.device};
  return copy;
}

}  // namespace

void bind_gpu_memory(nb::module_& module) {
  module.def("allocate_on_gpu", allocate);
  module.def("upload", upload);
}

}  // namespace rapt::python
