// What kernels find wrong with indices that the host never saw, and how that becomes an error.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "base/index.hpp"
#include "cuda/runtime/gpu.hpp"
#include "portable/launch.hpp"
#include "rapt/error.hpp"

namespace rapt::cuda {

/// A wrong argument that a kernel found. Its type tells a caller that retries on a refusal that the
/// argument may be one of an earlier call.
class KernelFaultError : public ArgumentError {
 public:
  using ArgumentError::ArgumentError;
};

/// One GPU's record. It holds the first fault since the last one was thrown.
class Faults {
 public:
  /// The first call for a GPU may synchronise.
  static Faults& of(Gpu& gpu);

  /// rapt::check().
  static void wait_and_raise();

  explicit Faults(Gpu& gpu);

  gpu::Fault* record() const { return reinterpret_cast<gpu::Fault*>(memory_.get()); }
  Index number_a_call() { return ++calls_; }

  /// Without a fault it costs one read of host memory. During a capture it leaves the fault be.
  void raise_earlier(void* stream);

  /// Under RAPT_DEBUG, waits for the stream and throws for what it has run.
  void raise_if_debugging(void* stream);

 private:
  bool is_ready() const;
  void raise();

  Gpu& gpu_;
  std::shared_ptr<std::byte> memory_;
  std::atomic<Index> calls_ = 0;
  std::mutex mutex_;
};

}  // namespace rapt::cuda
