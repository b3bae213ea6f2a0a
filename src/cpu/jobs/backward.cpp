#include "cpu/jobs/backward.hpp"

#include <algorithm>

#include "base/element.hpp"
#include "base/float_mode.hpp"
#include "cpu/jobs/cost.hpp"

namespace rapt::cpu {
namespace {

/// A row brings Q and dO twice each, and dQ. Half of that is read at a time, so a block may be
/// larger than a forward one. Five products repay a tile's copy even in the smallest cache.
/// The pass's tangent brings Q̇ twice as well.
Index block_rows_for(const Problem& problem, KernelShape shape, bool is_tangent) {
  const Index numbers = (is_tangent ? 3 : 2) * problem.sizes.key + problem.sizes.value;
  const Index strips = strips_per_block(numbers, shape, least_level_two_bytes);
  const Index rows = problem.batch.longest_query() * problem.heads.group();
  return std::clamp<Index>(ceil_div(rows, shape.strip_rows), 1, strips) * shape.strip_rows;
}

Index all_queries(const Batch& batch) {
  return batch.query_tokens * (batch.packed() ? 1 : batch.entries());
}

std::size_t sink_term_bytes(const Problem& problem, const BackwardArrays& arrays) {
  if (!arrays.grad_sinks) return 0;
  return aligned(problem.heads.query * all_queries(problem.batch) * size_of(problem.sum_type()));
}

}  // namespace

BackwardJob::BackwardJob(const Kernels& kernels, const Problem& problem,
                         const BackwardArrays& arrays, int threads, const TangentArrays* tangents)
    : kernels_(kernels),
      problem_(problem),
      arrays_(arrays),
      tangents_(tangents),
      schedule_(schedule_backward(problem, arrays, kernels, threads, tangents != nullptr)),
      biases_(problem, arrays, schedule_.replicas),
      tables_(arrays, schedule_.replicas),
      programs_(problem, kernels.shape, tables_.parts(), tangents),
      block_rows_(block_rows_for(problem, kernels.shape, tangents != nullptr)),
      tables_offset_(schedule_.shared_bytes + biases_.workspace_bytes()),
      sinks_offset_(tables_offset_ + tables_.workspace_bytes()),
      scratch_offset_(sinks_offset_ + sink_term_bytes(problem, arrays)),
      own_key_bytes_(aligned(kernels.key_sum_bytes(problem.sizes, schedule_.most_keys))),
      own_row_bytes_(aligned(kernels.query_sum_bytes(problem.sizes, block_rows_))),
      worker_bytes_(own_key_bytes_ + own_row_bytes_ +
                    aligned((tangents == nullptr ? kernels.backward_scratch_bytes
                                                 : kernels.backward_tangent_scratch_bytes)(
                        problem.sizes, programs_.functions(), block_rows_))) {}

Index BackwardJob::pieces(int phase) const {
  if (phase == 0) return biases_.wanted() || tables_.wanted() ? workers() : 0;
  if (phase == phases() - 1)
    return sinks() + (biases_.replicated() || tables_.wanted() ? workers() : 0);
  return std::ssize(schedule_.phases[phase - 1]);
}

void BackwardJob::run_piece(int phase, Index piece, int worker,
                            std::byte* workspace) const noexcept {
  const FloatMode mode(Subnormals::flush);
  if (phase == 0) {
    biases_.clear(piece, workers(), workspace + schedule_.shared_bytes);
    tables_.clear(piece, workers(), workspace + tables_offset_);
  } else if (phase == phases() - 1 && piece < sinks()) {
    sum_sink(piece, workspace);
  } else if (phase == phases() - 1) {
    biases_.gather(piece - sinks(), workers(), workspace + schedule_.shared_bytes);
    tables_.gather(piece - sinks(), workers(), workspace + tables_offset_);
  } else {
    const BackwardPiece& work = schedule_.phases[phase - 1][piece];
    std::byte* own = workspace + scratch_offset_ + worker * worker_bytes_;
    for (Index n = work.units.begin; n < work.units.end; ++n) {
      run_unit(work, schedule_.units[n], workspace, own);
    }
  }
}

void BackwardJob::run_unit(const BackwardPiece& piece, const Unit& unit, std::byte* workspace,
                           std::byte* own) const {
  const Placement placement = problem_.batch.placement(unit.placement);
  const Sequence s = problem_.sequence(placement);
  SequenceGradients gradients = arrays_.sequence(problem_.batch, placement);
  biases_.redirect(gradients, placement, unit.replica, workspace + schedule_.shared_bytes);
  if (arrays_.grad_sinks && !placement.padding)
    gradients.sink_terms = sink_terms(placement, workspace);

  const Range rows = piece.is_cell ? piece.rows : Range{0, s.rows()};
  const Index blocks = std::max<Index>(ceil_div(rows.size(), block_rows_), 1);
  for (Index n = 0; n < unit.kv_heads * blocks; ++n) {
    const Index block = blocks - 1 - n % blocks;
    const Range part = part_of(rows.size(), kernels_.shape.strip_rows, blocks, block);
    const Range block_rows{rows.begin + part.begin, rows.begin + part.end};
    Cell cell{.kv_head = unit.kv_head + n / blocks,
              .rows = block_rows,
              .keys = {0, s.keys},
              .summed_rows = block_rows,
              .query_sums = own + own_key_bytes_,
              .key_sums = own,
              .table_sums = tables_.sums(unit.replica, workspace + tables_offset_)};
    if (piece.is_cell) {
      cell.keys = piece.keys;
      cell.key_sums = workspace + piece.sums_offset;
      cell.summed_rows = {0, s.rows()};
      cell.query_sums = cell.key_sums + wavefront_sum_bytes(kernels_, s.sizes, 0, s.keys);
    }
    std::byte* const scratch = own + own_key_bytes_ + own_row_bytes_;
    if (tangents_ == nullptr) {
      kernels_.backward(s, programs_.functions(), gradients, cell, scratch);
    } else {
      kernels_.backward_tangent(s, programs_.functions(), gradients,
                                tangents_->sequence(problem_.batch, placement), cell, scratch);
    }
  }
}

MutableSlice BackwardJob::sink_terms(const Placement& placement, std::byte* workspace) const {
  const Batch& batch = problem_.batch;
  const Index bytes = size_of(problem_.sum_type());
  const Index first =
      batch.packed() ? placement.queries.begin : placement.entry * batch.query_tokens;
  return {.data = workspace + sinks_offset_ + first * bytes,
          .dtype = problem_.sum_type(),
          .head_stride = all_queries(batch) * bytes,
          .row_stride = bytes,
          .column_stride = 0};
}

void BackwardJob::sum_sink(Index head, std::byte* workspace) const {
  const Batch& batch = problem_.batch;
  double sum = 0;
  for (Index b = 0; b < batch.entries() && batch.query_tokens > 0; ++b) {
    const Placement placement = batch.placement(b);
    const MutableSlice terms = sink_terms(placement, workspace);
    for (Index i = 0; i < placement.queries.size(); ++i) {
      sum += read_float(terms.at(head, i), terms.dtype);
    }
  }
  const MutableSlice gradient = arrays_.grad_sinks.slice(batch.shape, 0);
  write_float(gradient.at(head), gradient.dtype, sum);
}

}  // namespace rapt::cpu
