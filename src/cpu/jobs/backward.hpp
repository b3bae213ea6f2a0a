#pragma once

#include "core/backend.hpp"
#include "cpu/function/programs.hpp"
#include "cpu/jobs/backward_schedule.hpp"
#include "cpu/jobs/shared_gradients.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// The backward pass or, given `tangents`, its tangent. The first phase clears the biases' and
/// tables' gradients, and the last finishes those and the sinks'. Those between are the schedule's.
class BackwardJob final : public Job {
 public:
  BackwardJob(const Kernels& kernels, const Problem& problem, const BackwardArrays& arrays,
              int threads, const TangentArrays* tangents = nullptr);

  int workers() const override { return schedule_.workers; }
  bool is_brief() const override { return schedule_.is_brief; }
  std::size_t workspace_bytes() const override {
    return scratch_offset_ + worker_bytes_ * workers();
  }
  int phases() const override { return static_cast<int>(schedule_.phases.size()) + 2; }
  Index pieces(int phase) const override;
  void run_piece(int phase, Index piece, int worker, std::byte* workspace) const noexcept override;

 private:
  void run_unit(const BackwardPiece& piece, const Unit& unit, std::byte* workspace,
                std::byte* own) const;
  Index sinks() const { return arrays_.grad_sinks ? problem_.heads.query : 0; }
  void sum_sink(Index head, std::byte* workspace) const;

  /// Where a sequence's rows leave their shares of the sinks' gradient.
  MutableSlice sink_terms(const Placement& placement, std::byte* workspace) const;

  const Kernels& kernels_;
  const Problem& problem_;
  const BackwardArrays& arrays_;
  const TangentArrays* tangents_;
  BackwardSchedule schedule_;
  BiasGradients biases_;
  TableGradients tables_;
  Programs programs_;
  Index block_rows_;

  // The workspace holds the wavefronts' sums, the biases' replicas, the tables' sums, the sinks'
  // terms, and then each worker's own memory: the sums of a whole unit's keys, those of a block's
  // rows, and the kernel's scratch.
  std::size_t tables_offset_;
  std::size_t sinks_offset_;
  std::size_t scratch_offset_;
  std::size_t own_key_bytes_;
  std::size_t own_row_bytes_;
  std::size_t worker_bytes_;
};

}  // namespace rapt::cpu
