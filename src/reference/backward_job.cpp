#include <algorithm>
#include <vector>

#include "base/element.hpp"
#include "base/float_mode.hpp"
#include "base/interrupt.hpp"
#include "base/walk.hpp"
#include "reference/definition.hpp"
#include "reference/jobs.hpp"

namespace rapt::reference {
namespace {

/// One piece, which sums every gradient in float64 and rounds it once.
class BackwardJob final : public Job {
 public:
  BackwardJob(const Problem& problem, const BackwardArrays& arrays, const TangentArrays* tangents)
      : problem_(problem), arrays_(arrays), tangents_(tangents), sums_(arrays) {
    for (const MutableOperand* gradient : sums_.wanted()) {
      MutableTensorView& tensor = const_cast<MutableOperand*>(gradient)->tensor;
      const Dims strides = contiguous_strides(tensor.shape);
      const Index elements = tensor.rank() == 0 ? 1 : tensor.shape[0] * strides[0];
      tensor = {memory_.emplace_back(elements).data(), tensor.shape, strides};
    }
  }

  int workers() const override { return 1; }
  std::size_t workspace_bytes() const override { return Functions::scratch_bytes(problem_); }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return 1; }

  void run_piece(int /*phase*/, Index /*piece*/, int /*worker*/,
                 std::byte* workspace) const noexcept override {
    const FloatMode mode(Subnormals::keep);
    for (std::vector<double>& sums : memory_) std::fill(sums.begin(), sums.end(), 0);
    Functions functions(problem_, workspace, sums_.grad_tables, tangents_);
    for (Index n = 0; n < problem_.batch.placements() && !problem_.q.tensor.empty(); ++n) {
      add_sequence(problem_.batch.placement(n), functions);
    }
    for (std::size_t n = 0; n < targets_.size(); ++n) {
      const MutableTensorView& target = targets_[n]->tensor;
      const double* sum = memory_[n].data();
      for_each_address(target, target.rank(),
                       [&](std::byte* element) { write_float(element, target.dtype, *sum++); });
    }
  }

 private:
  void add_sequence(const Placement& placement, Functions& functions) const {
    const Sequence sequence = problem_.sequence(placement);
    const SequenceGradients gradients = sums_.sequence(problem_.batch, placement);
    const bool moves = tangents_ != nullptr;
    const auto t = moves ? tangents_->sequence(problem_.batch, placement) : SequenceTangents{};
    auto* const sinks = static_cast<double*>(sums_.grad_sinks.tensor.data);
    for (Index h = 0; h < problem_.heads.query; ++h) {
      for (Index i = 0; i < sequence.queries && !is_interrupted(); ++i) {
        const double share =
            differentiate_row(sequence, functions, h, i, gradients, moves ? &t : nullptr);
        if (sinks != nullptr) sinks[h] += share;
      }
    }
  }

  const Problem& problem_;
  const BackwardArrays& arrays_;
  const TangentArrays* tangents_;
  std::vector<const MutableOperand*> targets_ = arrays_.wanted();
  BackwardArrays sums_;  ///< The same arrays, with each gradient in `memory_`.
  mutable std::vector<std::vector<double>> memory_;
};

}  // namespace

std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                   const TangentArrays* tangents) {
  return std::make_unique<BackwardJob>(problem, arrays, tangents);
}

}  // namespace rapt::reference
