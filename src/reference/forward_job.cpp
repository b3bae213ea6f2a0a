#include <algorithm>

#include "base/float_mode.hpp"
#include "base/interrupt.hpp"
#include "reference/definition.hpp"
#include "reference/jobs.hpp"

namespace rapt::reference {
namespace {

/// One piece for each head of each sequence. With `tangents` it writes theirs, and no `outputs`.
class ForwardJob final : public Job {
 public:
  ForwardJob(const Problem& problem, const Outputs* outputs, const TangentArrays* tangents,
             int threads)
      : problem_(problem),
        outputs_(outputs),
        tangents_(tangents),
        pieces_(problem.q.tensor.empty() ? 0 : problem.batch.placements() * problem.heads.query),
        workers_(static_cast<int>(std::clamp<Index>(pieces_, 1, threads))),
        scratch_bytes_(Functions::scratch_bytes(problem)) {}

  int workers() const override { return workers_; }
  std::size_t workspace_bytes() const override { return workers_ * scratch_bytes_; }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return pieces_; }

  void run_piece(int /*phase*/, Index piece, int worker,
                 std::byte* workspace) const noexcept override {
    const FloatMode mode(Subnormals::keep);
    const Placement placement = problem_.batch.placement(piece / problem_.heads.query);
    const Sequence sequence = problem_.sequence(placement);
    const bool moves = tangents_ != nullptr;
    const auto t = moves ? tangents_->sequence(problem_.batch, placement) : SequenceTangents{};
    const auto outputs = moves ? SequenceOutputs{t.dot_out, t.dot_lse, {}}
                               : outputs_->sequence(problem_.batch, placement);
    Functions functions(problem_, workspace + worker * scratch_bytes_, {}, tangents_);
    for (Index i = 0; i < sequence.queries && !is_interrupted(); ++i) {
      attend_row(sequence, functions, piece % problem_.heads.query, i, outputs,
                 moves ? &t : nullptr);
    }
  }

 private:
  const Problem& problem_;
  const Outputs* outputs_;
  const TangentArrays* tangents_;
  Index pieces_;
  int workers_;
  std::size_t scratch_bytes_;
};

}  // namespace

std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs, int threads) {
  return std::make_unique<ForwardJob>(problem, &outputs, nullptr, threads);
}

std::unique_ptr<Job> plan_tangent(const Problem& problem, const TangentArrays& arrays,
                                  int threads) {
  return std::make_unique<ForwardJob>(problem, nullptr, &arrays, threads);
}

}  // namespace rapt::reference
