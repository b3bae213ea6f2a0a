// Calls on a GPU, which are queued and return before they have run.
#pragma once

#include <cstddef>

#include "rapt/tensor.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// A host's source of scratch memory on a GPU.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Memory for work that is about to be queued on `stream`, or null if there is too little.
  virtual void* allocate(std::size_t bytes, Device device, void* stream) = 0;

  /// Comes as soon as that work is queued, so only later work on `stream` may reuse the memory.
  virtual void release(void* memory, Device device, void* stream) noexcept = 0;
};

/// Where a call on a GPU is queued. Calls on the CPU have no use for it.
struct Stream {
  /// A cudaStream_t or CUstream of the arrays' device. Null is the default stream.
  void* handle = nullptr;
  /// By default, the driver's stream-ordered allocator.
  Allocator* allocator = nullptr;
};

/// Waits for the GPUs that Rapt has used, and throws for the first fault that a kernel has found
/// since the last one was thrown: a bad offset, length, page, slot, scale or table read. Any later
/// call on that GPU throws it too, without waiting, once the kernel has run. With RAPT_DEBUG=1 each
/// call waits and throws for itself.
void check();

}  // namespace rapt
#pragma GCC visibility pop
