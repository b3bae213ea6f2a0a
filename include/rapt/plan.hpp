#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "rapt/cache.hpp"
#include "rapt/options.hpp"
#include "rapt/tensor.hpp"
#include "rapt/threads.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// Other arrays for a plan to work on. Each has the type, shape and strides of the one that it
/// replaces. Those left out stay as they are.
struct Arrays {
  std::optional<TensorView> q{};
  std::optional<TensorView> k{};  ///< Or the cache that holds it, and likewise `v`.
  std::optional<TensorView> v{};
  std::optional<MutableTensorView> out{};
  std::optional<TensorView> key_mask{};
  std::optional<TensorView> mask{};  ///< For a plan whose mask is an array.
  std::span<const TensorView> bias{};
  std::optional<TensorView> alibi{};
  std::optional<TensorView> sinks{};
  /// None, or one for each of the score function's tables().
  std::span<const TensorView> tables{};
  std::optional<MutableTensorView> lse{};
  std::optional<MutableTensorView> statistics{};
  /// Without a new one, each run drops the same pairs.
  std::optional<std::uint64_t> seed{};
  /// For a plan that was made with such a scale. A number and an array (Hk) are copied, and may
  /// replace each other. Token scales are replaced as the cache is.
  CacheScale k_scale{};
  CacheScale v_scale{};
  std::optional<TensorView> new_token_mask{};
  std::optional<Stream> stream{};
};

/// A call that has been checked and scheduled once, to be run many times with no allocation.
///
/// Offsets, q_start, the seed, a mask function's tables, and a cache's lengths, page numbers and
/// heads' scales are copied when the plan is made. Every other array is read when it runs. It has
/// one set of outputs, so it serves one run at a time.
///
/// A plan for a GPU copies nothing that lies there: its kernels read and check all of that at each
/// run. It has one piece, which queues them, and its workspace is memory of that GPU.
class Plan {
 public:
  class [[gnu::visibility("hidden")]] Impl;

  explicit Plan(std::unique_ptr<Impl> impl) noexcept;
  Plan(Plan&&) noexcept;
  Plan& operator=(Plan&&) noexcept;
  ~Plan();

  std::string_view backend() const noexcept;

  /// How many threads can work at once: those planned for, or fewer if the work is small.
  int workers() const noexcept;

  /// The scratch memory that a run needs. It may have any alignment and any contents.
  std::size_t workspace_bytes() const noexcept;

  /// Points the plan at other arrays, such as the next layer's. On an error nothing changes.
  void bind(const Arrays& arrays);

  /// Runs on Rapt's threads, which are started when first needed, and then does as check() does.
  void run(std::span<std::byte> workspace) const;

  /// The same on the host's threads.
  void run(std::span<std::byte> workspace, ParallelFor parallel_for) const;

  /// For a host with its own scheduler: finish the phases in order. The pieces of one phase are
  /// independent, and balance best when started in order. Those that run at the same time need
  /// different `worker` numbers, below workers(), and the same workspace.
  int phases() const noexcept;
  std::int64_t pieces(int phase) const;
  void run_piece(int phase, std::int64_t piece, int worker, std::span<std::byte> workspace) const;

  /// Call it after the last piece. If the score function was at fault for a visible pair, it throws
  /// for the first such pair in the order (b, h, p, j). Checking, binding and run() forget a fault.
  /// On a GPU it does nothing: rapt::check() throws for faults there.
  void check() const;

 private:
  std::unique_ptr<Impl> impl_;
};

/// Plans rapt::attention for at most `threads` threads.
Plan plan_attention(const TensorView& q, const TensorView& k, const TensorView& v,
                    const MutableTensorView& out, const Options& options = {},
                    int threads = get_num_threads());

/// Plans rapt::attention_packed for at most `threads` threads.
Plan plan_attention_packed(const TensorView& q, const TensorView& k, const TensorView& v,
                           const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                           const MutableTensorView& out, const Options& options = {},
                           int threads = get_num_threads());

/// Plans rapt::attention_cached for at most `threads` threads. Plan once for each step, and bind
/// each layer in turn.
Plan plan_attention_cached(const TensorView& q, const TensorView& k_cache,
                           const TensorView& v_cache, const TensorView& kv_lengths,
                           const MutableTensorView& out, const CacheOptions& cache = {},
                           const Options& options = {}, int threads = get_num_threads());

}  // namespace rapt
#pragma GCC visibility pop
