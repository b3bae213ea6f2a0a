// A GPU as the rest of the back end sees it. Nothing here is touched until a call needs a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cuda/jit/compiler.hpp"
#include "portable/hopper.hpp"

namespace rapt::cuda {

/// Why this machine can run no CUDA kernel, if it cannot. It makes no context, but it starts the
/// driver, after which no forked child can use CUDA. So a call on the CPU must not ask.
std::optional<std::string> machine_obstacle();

/// How many GPUs the driver shows, or 0 if there is no driver.
int gpu_count();

/// What kernels are sized by.
struct Limits {
  int architecture;               ///< 80 for sm_80.
  int shared_per_block;           ///< Bytes, for a kernel that opts in.
  int shared_per_multiprocessor;  ///< Bytes, of which each block also loses 1 KiB to the system.
  int multiprocessors = 1;        ///< And so the number of persistent blocks.
};

/// An array of 16-bit numbers, and the boxes in which TMA copies it. Its innermost axis comes
/// first.
struct TensorLayout {
  const void* data;
  bool is_bfloat16;
  std::array<std::uint64_t, 4> sizes;
  std::array<std::uint64_t, 3> strides;  ///< In bytes, of all but the first axis.
  std::array<std::uint32_t, 4> box;
};

/// A kernel in one GPU's context. It is never unloaded, since a captured graph may hold it.
struct Kernel {
  void* function;
  int threads;
  int shared_bytes;
  std::string complaint{};  ///< See Compiled::complaint.
};

/// Any thread may use one. Each function makes the GPU's primary context current while it needs it,
/// and throws BackendError if the driver fails. A `stream` is a CUstream.
class Gpu {
 public:
  /// Throws BackendError if there is no such GPU. It makes no context yet.
  static Gpu& at(int index);

  /// The GPUs whose context has been used.
  static std::vector<Gpu*> in_use();

  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  int index() const;
  const std::string& name() const;
  const Limits& limits() const;
  std::size_t memory_bytes() const;

  /// Why no kernel can be built for this GPU, if none can.
  const std::optional<std::string>& obstacle() const;

  /// From the disk cache, or else compiled. It may synchronise. Each call loads a new module.
  Kernel load(const Source& source, int threads, int shared_bytes);

  /// `arguments` is the kernel's one parameter. There are from 1 to 2^31 - 1 blocks.
  void launch(const Kernel& kernel, std::uint32_t blocks, std::span<const std::byte> arguments,
              void* stream);

  /// The map's boxes land with the swizzle of 128 bytes.
  gpu::TensorMap map(const TensorLayout& layout);

  void fill_with_zeros(void* memory, std::size_t bytes, void* stream);

  /// An upload cannot be captured. Pageable memory may be freed on return, but copying it may
  /// synchronise. Memory from `mapped_memory` is read in the stream's order.
  void upload(void* to, const void* from, std::size_t bytes, void* stream);

  /// In the stream's order. Null if there is too little memory.
  void* allocate(std::size_t bytes, void* stream);
  void release(void* memory, void* stream) noexcept;

  /// Zeroed host memory that kernels reach at the same address. Getting or freeing it may
  /// synchronise.
  std::shared_ptr<std::byte> mapped_memory(std::size_t bytes);

  bool is_capturing(void* stream);
  void wait_for(void* stream);
  void wait_for_all();

 private:
  struct State;

  explicit Gpu(int index);
  ~Gpu();

  std::unique_ptr<State> state_;
};

}  // namespace rapt::cuda
