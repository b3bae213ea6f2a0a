#include "python/queue.hpp"

#include <bit>
#include <utility>

#include "cuda/runtime/gpu.hpp"

namespace rapt::python {

Queue::Queue(std::uintptr_t stream, nb::object workspace, bool waits)
    : stream_(std::bit_cast<void*>(stream)), workspace_(std::move(workspace)), waits_(waits) {}

void Queue::finish(Device device) const {
  if (waits_) cuda::Gpu::at(device.index).wait_for(stream_);
}

void* Queue::allocate(std::size_t bytes, Device /*device*/, void* /*stream*/) {
  const WithGil gil;
  return lent_.emplace_back(nb::cast<Array>(workspace_(bytes))).writable().data;
}

void Queue::release(void* memory, Device /*device*/, void* /*stream*/) noexcept {
  const WithGil gil;
  std::erase_if(lent_, [&](const Array& array) { return array.view.data == memory; });
}

void bind_queue(const nb::module_& module) {
  nb::class_<Queue>(module, "Queue")
      .def(nb::init<std::uintptr_t, nb::object, bool>(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace rapt::python
