#include "base/float_mode.hpp"
#include "cpu/function/programs.hpp"
#include "cpu/jobs/cost.hpp"
#include "cpu/jobs/forward_schedule.hpp"
#include "cpu/jobs/jobs.hpp"

namespace rapt::cpu {
namespace {

Slice column_of(const MutableSlice& slice, Index column) {
  return {slice.at(0, 0, column), slice.dtype, slice.head_stride, slice.row_stride,
          slice.column_stride};
}

/// The forward pass as one phase of query blocks and, if any keys were split, one that merges. The
/// workspace holds each worker's scratch memory, and then the splits' states.
class ForwardJob final : public Job {
 public:
  ForwardJob(const Kernels& kernels, const Problem& problem, const Outputs& outputs, int threads);

  int workers() const override { return schedule_.workers; }
  bool is_brief() const override { return schedule_.is_brief; }
  std::size_t workspace_bytes() const override {
    return scratch_bytes_ * workers() + aligned(schedule_.state_rows * state_bytes_);
  }
  int phases() const override { return schedule_.split.empty() ? 1 : 2; }
  Index pieces(int phase) const override;
  void run_piece(int phase, Index piece, int worker, std::byte* workspace) const noexcept override;

 private:
  void attend(const Piece& piece, std::byte* scratch) const;
  void attend_splits(const Piece& piece, std::byte* scratch, std::byte* workspace) const;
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

ForwardJob::ForwardJob(const Kernels& kernels, const Problem& problem, const Outputs& outputs,
                       int threads)
    : kernels_(kernels),
      problem_(problem),
      outputs_(outputs),
      programs_(problem, kernels.shape),
      schedule_(schedule_forward(problem, kernels.shape, threads)),
      scratch_bytes_(aligned(kernels.forward_scratch_bytes(problem.sizes, programs_.functions(),
                                                           schedule_.most_rows))),
      state_bytes_(Index{problem.sizes.value + 2} * kernels.shape.real_bytes) {}

Index ForwardJob::pieces(int phase) const {
  if (phase == 0) return std::ssize(schedule_.pieces);
  return workers_for(merge_cost * static_cast<double>(schedule_.state_rows), workers());
}

void ForwardJob::run_piece(int phase, Index piece, int worker,
                           std::byte* workspace) const noexcept {
  // Peaked scores give subnormal weights, each of which can cost a hundred cycles to multiply.
  const FloatMode mode(Subnormals::flush);
  std::byte* const scratch = workspace + worker * scratch_bytes_;
  if (phase == 1) {
    merge(piece, workspace);
  } else if (schedule_.pieces[piece].split < 0) {
    attend(schedule_.pieces[piece], scratch);
  } else {
    attend_splits(schedule_.pieces[piece], scratch, workspace);
  }
}

void ForwardJob::attend(const Piece& piece, std::byte* scratch) const {
  for_each_block(problem_, piece,
                 [&](const Placement& placement, const Sequence& s, const Block& block) {
                   kernels_.forward(s, programs_.functions(), block,
                                    outputs_.sequence(problem_.batch, placement), scratch);
                 });
}

void ForwardJob::attend_splits(const Piece& piece, std::byte* scratch, std::byte* workspace) const {
  Sequence s = problem_.sequence(problem_.batch.placement(piece.placement));
  const SplitSequence& sequence = schedule_.split[piece.split];
  const Slice sinks = s.sinks;
  for (Index head = piece.kv_heads.begin; head < piece.kv_heads.end; head += piece.together) {
    const Range heads = Range{head, head + piece.together}.within(piece.kv_heads);
    for (Index split = piece.splits.begin; split < piece.splits.end; ++split) {
      s.sinks = split == 0 ? sinks : Slice{};
      kernels_.forward(s, programs_.functions(),
                       {heads, piece.rows, sequence.keys_of(split), piece.together},
                       state_of(sequence, split, workspace), scratch);
    }
  }
}

void ForwardJob::merge(Index piece, std::byte* workspace) const {
  const Index heads = problem_.heads.query;
  const Range own = part_of(std::ssize(schedule_.split) * heads, 1, pieces(1), piece);
  for (Index n = own.begin; n < own.end; ++n) {
    const SplitSequence& sequence = schedule_.split[n / heads];
    const Placement placement = problem_.batch.placement(sequence.placement);
    const SequenceOutputs first = state_of(sequence, 0, workspace);
    const State state{.out = column_of(first.out, 0),
                      .max = column_of(first.statistics, 0),
                      .sum = column_of(first.statistics, 1)};
    const Parts parts{&state, sequence.splits, heads * first.out.head_stride};
    kernels_.merge(parts, {n % heads, n % heads + 1}, {0, placement.queries.size()},
                   problem_.sizes.value, outputs_.sequence(problem_.batch, placement));
  }
}

SequenceOutputs ForwardJob::state_of(const SplitSequence& sequence, Index split,
                                     std::byte* workspace) const {
  const Index queries = problem_.batch.placement(sequence.placement).queries.size();
  const Index row = sequence.first_state + split * problem_.heads.query * queries;
  const MutableSlice out{.data = workspace + scratch_bytes_ * workers() + row * state_bytes_,
                         .dtype = problem_.sum_type(),
                         .head_stride = queries * state_bytes_,
                         .row_stride = state_bytes_,
                         .column_stride = kernels_.shape.real_bytes};
  MutableSlice statistics = out;
  statistics.data = out.at(0, 0, problem_.sizes.value);
  return {.out = out, .lse = {}, .statistics = statistics};
}

}  // namespace

std::unique_ptr<Job> plan_forward(const Kernels& kernels, const Problem& problem,
                                  const Outputs& outputs, int threads) {
  return std::make_unique<ForwardJob>(kernels, problem, outputs, threads);
}

}  // namespace rapt::cpu
