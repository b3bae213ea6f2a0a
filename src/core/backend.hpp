#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <string_view>

#include "core/backward.hpp"
#include "core/merge.hpp"
#include "core/problem.hpp"
#include "core/tangent.hpp"
#include "core/weights.hpp"

namespace rapt {

/// Workspaces start on a boundary that suits any vector, and that keeps workers off each other's
/// cache lines even where lines are fetched in pairs.
inline constexpr std::size_t workspace_alignment = 128;

constexpr std::size_t aligned(std::size_t bytes) {
  return (bytes + workspace_alignment - 1) / workspace_alignment * workspace_alignment;
}

inline std::byte* aligned(std::byte* memory) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  return memory + (aligned(address) - address);
}

using Workspace = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;

/// A pass, cut into phases of independent pieces. It refers to the problem and the outputs that it
/// was planned for, and reads their addresses each time that it runs.
class Job {
 public:
  virtual ~Job() = default;

  virtual int workers() const = 0;
  virtual std::size_t workspace_bytes() const = 0;
  virtual int phases() const = 0;
  virtual Index pieces(int phase) const = 0;

  /// Whether one thread would finish the job before a sleeping one could be woken to help.
  virtual bool is_brief() const { return false; }

  /// On the CPU it allocates nothing and cannot fail. A GPU's job is one piece, which queues its
  /// kernels, and throws if the driver refuses them.
  virtual void run_piece(int phase, Index piece, int worker, std::byte* workspace) const = 0;

  /// Memory that the pieces can reach, or null if there is too little.
  virtual Workspace allocate(std::size_t bytes) const {
    return {new (std::nothrow) std::byte[bytes], std::default_delete<std::byte[]>()};
  }
};

/// The forward pass includes decoding, merges and weights.
enum class Pass : std::uint8_t { forward, backward };

constexpr std::string_view name_of(Pass pass) {
  return pass == Pass::forward ? "forward" : "backward";
}

/// A way to compute attention. It may refuse a machine or a type, but never an option.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;
  virtual DeviceKind device_kind() const = 0;

  /// Why this machine cannot run it, if it cannot.
  virtual std::optional<std::string> obstacle() const = 0;

  /// Why it cannot run this problem, if it cannot.
  virtual std::optional<std::string> refusal(const Problem& problem) const = 0;

  /// Why it runs this pass only for a call that names it, if that is so. Asking touches no device.
  virtual std::optional<std::string_view> reservation(Pass /*pass*/) const { return {}; }

  /// A back end with persistent blocks gives its own kernels on two blocks, so that a self-check of
  /// modest size has more work items than blocks. Any other gives null.
  virtual const Backend* on_two_blocks() const { return nullptr; }

  /// Planning is a pure function of its arguments. `threads` changes the schedule, but no bit of
  /// the result.
  virtual std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs,
                                            int threads) const = 0;
  virtual std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                             int threads) const = 0;
  virtual std::unique_ptr<Job> plan_tangent(const Problem& problem, const TangentArrays& arrays,
                                            int threads) const = 0;
  virtual std::unique_ptr<Job> plan_backward_tangent(const Problem& problem,
                                                     const BackwardTangentArrays& arrays,
                                                     int threads) const = 0;
  virtual std::unique_ptr<Job> plan_merge(const Merge& merge, int threads) const = 0;

  /// Weights get a problem from describe_without_values, and write every element of `out`.
  virtual std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                            int threads) const = 0;
  virtual std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                                int threads) const = 0;
};

}  // namespace rapt
