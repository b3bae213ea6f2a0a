#include "reference/reference.hpp"

#include <algorithm>
#include <vector>

#include "base/element.hpp"
#include "base/float_mode.hpp"
#include "base/interrupt.hpp"
#include "base/walk.hpp"
#include "reference/definition.hpp"

namespace rapt::reference {
namespace {

/// One piece for each head of each sequence.
class ForwardJob final : public Job {
 public:
  ForwardJob(const Problem& problem, const Outputs& outputs, int threads)
      : problem_(problem),
        outputs_(outputs),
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
    const SequenceOutputs outputs = outputs_.sequence(problem_.batch, placement);
    Functions functions(problem_, workspace + worker * scratch_bytes_);
    for (Index i = 0; i < sequence.queries && !is_interrupted(); ++i) {
      attend_row(sequence, functions, piece % problem_.heads.query, i, outputs);
    }
  }

 private:
  const Problem& problem_;
  const Outputs& outputs_;
  Index pieces_;
  int workers_;
  std::size_t scratch_bytes_;
};

/// One piece, which sums every gradient in float64 and rounds it once.
class BackwardJob final : public Job {
 public:
  BackwardJob(const Problem& problem, const BackwardArrays& arrays)
      : problem_(problem), arrays_(arrays), sums_(arrays) {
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
    Functions functions(problem_, workspace, sums_.grad_tables);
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
    auto* const sinks = static_cast<double*>(sums_.grad_sinks.tensor.data);
    for (Index h = 0; h < problem_.heads.query; ++h) {
      for (Index i = 0; i < sequence.queries && !is_interrupted(); ++i) {
        const double share = differentiate_row(sequence, functions, h, i, gradients);
        if (sinks != nullptr) sinks[h] += share;
      }
    }
  }

  const Problem& problem_;
  const BackwardArrays& arrays_;
  std::vector<const MutableOperand*> targets_ = arrays_.wanted();
  BackwardArrays sums_;  ///< The same arrays, with each gradient in `memory_`.
  mutable std::vector<std::vector<double>> memory_;
};

/// One piece.
class MergeJob final : public Job {
 public:
  explicit MergeJob(const Merge& merge) : merge_(merge) {}

  int workers() const override { return 1; }
  std::size_t workspace_bytes() const override { return 0; }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return merge_.call.q.tensor.empty() ? 0 : 1; }

  void run_piece(int /*phase*/, Index /*piece*/, int /*worker*/,
                 std::byte* /*workspace*/) const noexcept override {
    const FloatMode mode(Subnormals::keep);
    const Problem& call = merge_.call;
    for (Index b = 0; b < call.batch.entries(); ++b) {
      for (Index h = 0; h < call.heads.query; ++h) {
        for (Index i = 0; i < call.batch.query_tokens; ++i) merge_row(merge_, b, h, i);
      }
    }
  }

 private:
  const Merge& merge_;
};

/// One piece for each head of `out` in each sequence. A worker sums a line of weights in float64.
class WeighingJob : public Job {
 public:
  int workers() const override { return workers_; }
  std::size_t workspace_bytes() const override { return workers_ * worker_bytes_; }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return pieces_; }

  void run_piece(int /*phase*/, Index piece, int worker,
                 std::byte* workspace) const noexcept override {
    const FloatMode mode(Subnormals::keep);
    const Index heads = out_.size(out_.axes.head);
    std::byte* const own = workspace + worker * worker_bytes_;
    Sequence s = problem_.sequence(problem_.batch.placement(piece / heads));
    s.sizes.value = 0;
    Functions functions(problem_, own + line_bytes_);
    weigh(s, functions, piece % heads, out_.slice(problem_.batch.shape, piece / heads),
          reinterpret_cast<double*>(own));
  }

 protected:
  WeighingJob(const Problem& problem, const MutableOperand& out, int threads)
      : problem_(problem),
        out_(out),
        pieces_(out.tensor.empty() ? 0 : problem.batch.entries() * out.size(out.axes.head)),
        workers_(static_cast<int>(std::clamp<Index>(pieces_, 1, threads))),
        line_bytes_(pieces_ == 0 ? 0 : aligned(problem.batch.key_tokens * sizeof(double))),
        worker_bytes_(line_bytes_ + aligned(Functions::scratch_bytes(problem))) {}

 private:
  virtual void weigh(const Sequence& s, Functions& functions, Index head, const MutableSlice& out,
                     double* line) const = 0;

  const Problem& problem_;
  const MutableOperand& out_;
  Index pieces_;
  int workers_;
  std::size_t line_bytes_;
  std::size_t worker_bytes_;
};

class WeightsJob final : public WeighingJob {
 public:
  WeightsJob(const Problem& problem, const ChosenWeights& chosen, int threads)
      : WeighingJob(problem, chosen.out, threads), chosen_(chosen) {}

 private:
  void weigh(const Sequence& s, Functions& functions, Index head, const MutableSlice& out,
             double* line) const override {
    for (Index row = 0; row < std::ssize(chosen_.rows) && !is_interrupted(); ++row) {
      std::fill_n(line, s.keys, 0);
      weigh_row(s, functions, chosen_.heads[head], chosen_.rows[row], line);
      for (Index j = 0; j < s.keys; ++j) write_float(out.at(head, row, j), out.dtype, line[j]);
    }
  }

  const ChosenWeights& chosen_;
};

class KeyWeightsJob final : public WeighingJob {
 public:
  KeyWeightsJob(const Problem& problem, const KeyWeights& totals, int threads)
      : WeighingJob(problem, totals.out, threads) {}

 private:
  void weigh(const Sequence& s, Functions& functions, Index head, const MutableSlice& out,
             double* line) const override {
    const Index group = s.heads.group();
    std::fill_n(line, s.keys, 0);
    for (Index row = 0; row < s.rows() && !is_interrupted(); ++row) {
      weigh_row(s, functions, head * group + row % group, row / group, line);
    }
    for (Index j = 0; j < s.keys; ++j) write_float(out.at(head, j), out.dtype, line[j]);
  }
};

class Reference final : public Backend {
 public:
  std::string_view name() const override { return "reference"; }
  DeviceKind device_kind() const override { return DeviceKind::cpu; }
  std::optional<std::string> obstacle() const override { return {}; }
  std::optional<std::string> refusal(const Problem& /*problem*/) const override { return {}; }

  std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs,
                                    int threads) const override {
    return std::make_unique<ForwardJob>(problem, outputs, threads);
  }

  std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                     int /*threads*/) const override {
    return std::make_unique<BackwardJob>(problem, arrays);
  }

  std::unique_ptr<Job> plan_merge(const Merge& merge, int /*threads*/) const override {
    return std::make_unique<MergeJob>(merge);
  }

  std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                    int threads) const override {
    return std::make_unique<WeightsJob>(problem, chosen, threads);
  }

  std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                        int threads) const override {
    return std::make_unique<KeyWeightsJob>(problem, totals, threads);
  }
};

}  // namespace

const Backend& backend() {
  static const Reference reference;
  return reference;
}

}  // namespace rapt::reference
