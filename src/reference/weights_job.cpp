#include <algorithm>

#include "base/element.hpp"
#include "base/float_mode.hpp"
#include "base/interrupt.hpp"
#include "reference/definition.hpp"
#include "reference/jobs.hpp"

namespace rapt::reference {
namespace {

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

}  // namespace

std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                  int threads) {
  return std::make_unique<WeightsJob>(problem, chosen, threads);
}

std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                      int threads) {
  return std::make_unique<KeyWeightsJob>(problem, totals, threads);
}

}  // namespace rapt::reference
