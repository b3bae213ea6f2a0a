#include "reference/reference.hpp"

#include <algorithm>

#include "core/float_mode.hpp"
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
        workers_(static_cast<int>(std::clamp<Index>(pieces_, 1, threads))) {}

  int workers() const override { return workers_; }
  std::size_t workspace_bytes() const override { return 0; }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return pieces_; }

  void run_piece(int /*phase*/, Index piece, int /*worker*/,
                 std::byte* /*workspace*/) const noexcept override {
    const FloatMode mode(Subnormals::keep);
    const Placement placement = problem_.batch.placement(piece / problem_.heads.query);
    const Sequence sequence = problem_.sequence(placement);
    const SequenceOutputs outputs = outputs_.sequence(problem_.batch, placement);
    for (Index i = 0; i < sequence.queries; ++i) {
      attend_row(sequence, piece % problem_.heads.query, i, outputs);
    }
  }

 private:
  const Problem& problem_;
  const Outputs& outputs_;
  Index pieces_;
  int workers_;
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
};

}  // namespace

const Backend& backend() {
  static const Reference reference;
  return reference;
}

}  // namespace rapt::reference
