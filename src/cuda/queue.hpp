// A pass is a script that asks a queue for workspace and launches. It is played twice: once as a
// rehearsal, which needs no GPU and finds the variants and the size of the workspace, and then for
// each run. So all that can fail has failed before the first kernel is queued.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/backend.hpp"
#include "cuda/gpu.hpp"
#include "cuda/parameter.hpp"
#include "cuda/variant.hpp"

namespace rapt::cuda {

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

  /// It sets the members of gpu::Launch. With no blocks it does nothing.
  template <class Fixed>
  void launch(const Variant& variant, Index blocks, const Fixed& fixed, const Words& words) {
    if (blocks > 0) load_and_launch(variant, blocks, fixed, words);
  }

  /// Loads the kernel even for no blocks, so that a longer call of the same kind compiles nothing.
  template <class Fixed>
  void load_and_launch(const Variant& variant, Index blocks, const Fixed& fixed,
                       const Words& words) {
    static_assert(std::is_base_of_v<gpu::Launch, Fixed> && sizeof(Fixed) <= max_fixed_bytes);
    launch(variant, blocks, std::as_bytes(std::span(&fixed, 1)), words);
  }

  virtual void fill_with_zeros(void* memory, std::size_t bytes) = 0;

  std::size_t workspace_bytes() const { return used_; }

 protected:
  static constexpr std::size_t max_fixed_bytes = 2112;

  explicit Queue(std::uintptr_t workspace) : workspace_(workspace) {}

 private:
  virtual void launch(const Variant& variant, Index blocks, std::span<const std::byte> fixed,
                      const Words& words) = 0;

  std::uintptr_t workspace_;
  std::size_t used_ = 0;
};

/// It asks for the same each time, though the addresses of its arrays may have changed.
using Script = std::function<void(Queue&)>;

struct Needs {
  std::vector<Variant> variants;  ///< In the order of their launches.
  std::size_t workspace_bytes;
};

Needs rehearse(const Script& script);

/// Loads the script's kernels. The job reads `stream` each time that it runs.
std::unique_ptr<Job> make_job(Script script, gpu::EntryPoint entry_point, Device device,
                              const Stream& stream);

/// For a first use, which compiles and waits. Throws BackendError if `stream` is being captured.
void check_not_capturing(Gpu& gpu, const Stream& stream);

}  // namespace rapt::cuda
