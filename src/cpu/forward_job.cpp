#include "cpu/forward_job.hpp"

#include "base/float_mode.hpp"

namespace rapt::cpu {

ForwardJob::ForwardJob(const Kernels& kernels, const Problem& problem, const Outputs& outputs,
                       int threads)
    : kernels_(kernels),
      problem_(problem),
      outputs_(outputs),
      programs_(problem, kernels.shape),
      schedule_(schedule_forward(problem, kernels.shape, threads)),
      scratch_bytes_(aligned(kernels.forward_scratch_bytes(problem.sizes, programs_.functions(),
                                                           schedule_.most_rows))) {}

void ForwardJob::run_piece(int /*phase*/, Index piece, int worker,
                           std::byte* workspace) const noexcept {
  // Peaked scores give subnormal weights, each of which can cost a hundred cycles to multiply.
  const FloatMode mode(Subnormals::flush);
  const Piece& work = schedule_.pieces[piece];
  const Placement placement = problem_.batch.placement(work.placement);
  kernels_.forward(problem_.sequence(placement), programs_.functions(), work.kv_heads, work.rows,
                   outputs_.sequence(problem_.batch, placement),
                   workspace + worker * scratch_bytes_);
}

}  // namespace rapt::cpu
