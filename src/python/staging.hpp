// Copies from the host to a GPU that do not wait for it, as one from pageable memory may.
#pragma once

#include <cstddef>
#include <memory>

#include "cuda/runtime/gpu.hpp"

namespace rapt::python {

/// Two pinned buffers that are filled in turn. The GIL guards them.
class Staging {
 public:
  static Staging& of(int gpu);

  explicit Staging(cuda::Gpu& gpu);

  /// Queues the copy on the default stream. `from` may change as soon as this returns. It waits
  /// only if a whole buffer of earlier copies, and some before those, have yet to run.
  void upload(std::byte* to, const std::byte* from, std::size_t bytes);

 private:
  struct Buffer;

  Buffer& current() const;

  cuda::Gpu& gpu_;
  std::shared_ptr<std::byte> memory_;
  int turn_ = 0;
  std::size_t used_bytes_ = 0;  ///< Of the current buffer.
};

}  // namespace rapt::python
