#pragma once

#include "core/backend.hpp"
#include "cpu/function/programs.hpp"
#include "cpu/jobs/forward_schedule.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// The forward pass as one phase of query blocks and, if any keys were split, one that merges. The
/// workspace holds each worker's scratch memory, and then the splits' states.
class ForwardJob final : public Job {
 public:
  ForwardJob(const Kernels& kernels, const Problem& problem, const Outputs& outputs, int threads);

  int workers() const override { return schedule_.workers; }
  std::size_t workspace_bytes() const override {
    return scratch_bytes_ * workers() + aligned(schedule_.state_rows * state_bytes_);
  }
  int phases() const override { return schedule_.split.empty() ? 1 : 2; }
  Index pieces(int phase) const override;
  void run_piece(int phase, Index piece, int worker, std::byte* workspace) const noexcept override;

 private:
  void attend(const Piece& piece, std::byte* scratch, std::byte* workspace) const;
  void merge(Index piece, std::byte* workspace) const;

  /// Where one split leaves its state: for each row, the output and then the statistics.
  SequenceOutputs state_of(const SplitSequence& sequence, Index split, std::byte* workspace) const;

  const Kernels& kernels_;
  const Problem& problem_;
  const Outputs& outputs_;
  Programs programs_;
  Schedule schedule_;
  std::size_t scratch_bytes_;
  Index state_bytes_;  ///< Of one row.
};

}  // namespace rapt::cpu
