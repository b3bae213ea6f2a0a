#pragma once

#include <cstdint>
#include <vector>

#include "python/array.hpp"
#include "rapt/stream.hpp"

namespace rapt::python {

/// How one call on a GPU fits in with the work of its array library. Only its constructor and its
/// destructor need the GIL.
class Queue final : public Allocator {
 public:
  /// `workspace` is None, or a function from a number of bytes to an Array of that many. A queue
  /// `waits` if the library's own work is not ordered after that of `stream`.
  Queue(std::uintptr_t stream, nb::object workspace, bool waits);

  Stream stream() { return {stream_, workspace_.is_none() ? nullptr : this}; }

  /// Comes once the call's kernels have been queued.
  void finish(Device device) const;

  void* allocate(std::size_t bytes, Device device, void* stream) override;
  void release(void* memory, Device device, void* stream) noexcept override;

 private:
  void* stream_;
  nb::object workspace_;
  bool waits_;
  std::vector<Array> lent_;
};

}  // namespace rapt::python
