#pragma once

#include "core/backend.hpp"
#include "core/cache_write.hpp"

namespace rapt::cpu {

/// Stores tokens in a cache. Each worker takes an equal share of them. It is portable code, so a
/// cache holds the same bits whichever back end reads it.
class WriteJob final : public Job {
 public:
  WriteJob(const CacheWrite& write, int threads);

  int workers() const override { return workers_; }
  std::size_t workspace_bytes() const override { return 0; }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return workers_; }
  void run_piece(int phase, Index piece, int worker, std::byte* workspace) const noexcept override;

 private:
  const CacheWrite& write_;
  int workers_;
};

}  // namespace rapt::cpu
