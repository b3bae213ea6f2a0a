// A pass is a launch sequence, which asks a queue for workspace and launches. A dry run, which
// needs no GPU, first finds its variants and the size of its workspace. So all that can fail has
// failed before the first kernel is queued.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "cuda/jit/variant.hpp"
#include "cuda/plan/arguments.hpp"
#include "cuda/runtime/gpu.hpp"

namespace rapt::cuda {

/// The most that a kernel's parameter holds before its arguments, which have the room that is left.
inline constexpr std::size_t max_fixed_bytes = 2112;

class Queue {
 public:
  virtual ~Queue() = default;

  /// Workspace, which holds anything.
  template <class T>
  T* take(Index count) {
    const std::uintptr_t first = workspace_ + used_;
    used_ += aligned(count * sizeof(T));
    return reinterpret_cast<T*>(first);  // NOLINT(performance-no-int-to-ptr)
  }

  /// Workspace that holds these numbers for the launches that follow.
  const int* send(std::span<const int> numbers);

  /// A launch sets the members of gpu::Launch, and with no blocks does nothing. `hopper` is for a
  /// variant whose parameter ends with one.
  template <class Fixed>
  void launch(const Variant& variant, Index blocks, const Fixed& fixed, const Arguments& arguments,
              const gpu::Hopper* hopper = nullptr) {
    if (blocks > 0) load_and_launch(variant, blocks, fixed, arguments, hopper);
  }

  /// Loads the kernel even for no blocks, so that a longer call of the same kind compiles nothing.
  template <class Fixed>
  void load_and_launch(const Variant& variant, Index blocks, const Fixed& fixed,
                       const Arguments& arguments, const gpu::Hopper* hopper = nullptr) {
    static_assert(std::is_base_of_v<gpu::Launch, Fixed> && sizeof(Fixed) <= max_fixed_bytes);
    launch(variant, blocks, std::as_bytes(std::span(&fixed, 1)), arguments, hopper);
  }

  virtual void fill_with_zeros(void* memory, std::size_t bytes) = 0;
  virtual gpu::TensorMap map(const TensorLayout& layout) = 0;

  std::size_t workspace_bytes() const { return used_; }

 protected:
  explicit Queue(std::uintptr_t workspace) : workspace_(workspace) {}

 private:
  virtual void launch(const Variant& variant, Index blocks, std::span<const std::byte> fixed,
                      const Arguments& arguments, const gpu::Hopper* hopper) = 0;

  std::uintptr_t workspace_;
  std::size_t used_ = 0;
};

/// A launch sequence asks for the same work each time, though the addresses of its arrays may have
/// changed.
using LaunchSequence = std::function<void(Queue&)>;

struct Needs {
  std::vector<Variant> variants;  ///< In the order of their launches.
  std::size_t workspace_bytes;
};

Needs dry_run(const LaunchSequence& launches);

/// Gives the sequence that replaces one of whose kernels the compiler has complained.
using Fallback = std::function<LaunchSequence(const std::string& complaint)>;

/// Loads the sequence's kernels. The job reads `stream` each time that it runs. With no fallback, a
/// kernel runs whatever the compiler has said.
std::unique_ptr<Job> make_job(LaunchSequence launches, gpu::EntryPoint entry_point, Device device,
                              const Stream& stream, const Fallback& fallback = {});

/// For a first use, which compiles and waits. Throws BackendError if `stream` is being captured.
void check_not_capturing(Gpu& gpu, const Stream& stream);

}  // namespace rapt::cuda
