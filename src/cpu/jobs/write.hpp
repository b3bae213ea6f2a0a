#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "core/backend.hpp"
#include "core/cache_write.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// Stores tokens in a cache. Each worker takes an equal share of them. It runs the widest
/// kernels whatever the back end, since all of them write the same bits.
///
/// If the cache refuses some numbers, a first phase looks for them, and the second writes nothing
/// if there is one.
class WriteJob final : public Job {
 public:
  WriteJob(const CacheWrite& write, int threads);

  int workers() const override { return workers_; }
  std::size_t workspace_bytes() const override { return 0; }
  int phases() const override { return write_.refuses_numbers() ? 2 : 1; }
  Index pieces(int /*phase*/) const override { return workers_; }
  void run_piece(int phase, Index piece, int worker, std::byte* workspace) const noexcept override;

  /// After the run, throws for the first number that the cache refused.
  void raise_fault() const;

 private:
  std::optional<Finding> first_refusal(Range tokens) const;

  const CacheWrite& write_;
  std::array<const Kernels*, 2> kernels_;  ///< For each side.
  int workers_;
  mutable std::atomic<bool> is_faulty_ = false;
};

}  // namespace rapt::cpu
