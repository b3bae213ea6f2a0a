#pragma once

#include <atomic>

#include "core/backend.hpp"
#include "core/cache_write.hpp"

namespace rapt::cpu {

/// Stores tokens in a cache. Each worker takes an equal share of them. It is portable code, so a
/// cache holds the same bits whichever back end reads it.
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
  const CacheWrite& write_;
  int workers_;
  mutable std::atomic<bool> is_faulty_ = false;
};

}  // namespace rapt::cpu
