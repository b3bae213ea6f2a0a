#pragma once

#include "core/backend.hpp"
#include "cpu/function/programs.hpp"
#include "cpu/kernels.hpp"
#include "cpu/schedule.hpp"

namespace rapt::cpu {

/// The forward pass as one phase of query blocks. Each worker has scratch memory of its own.
class ForwardJob final : public Job {
 public:
  ForwardJob(const Kernels& kernels, const Problem& problem, const Outputs& outputs, int threads);

  int workers() const override { return schedule_.workers; }
  std::size_t workspace_bytes() const override { return scratch_bytes_ * workers(); }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return std::ssize(schedule_.pieces); }
  void run_piece(int phase, Index piece, int worker, std::byte* workspace) const noexcept override;

 private:
  const Kernels& kernels_;
  const Problem& problem_;
  const Outputs& outputs_;
  Programs programs_;
  Schedule schedule_;
  std::size_t scratch_bytes_;
};

}  // namespace rapt::cpu
