#include "base/float_mode.hpp"
#include "cpu/function/programs.hpp"
#include "cpu/jobs/forward_schedule.hpp"
#include "cpu/jobs/jobs.hpp"

namespace rapt::cpu {
namespace {

/// The tangent pass as one phase of query blocks. The workspace is each worker's scratch memory.
class TangentJob final : public Job {
 public:
  TangentJob(const Kernels& kernels, const Problem& problem, const TangentArrays& arrays,
             int threads)
      : kernels_(kernels),
        problem_(problem),
        arrays_(arrays),
        programs_(problem, kernels.shape, arrays),
        schedule_(schedule_tangent(problem, kernels.shape, threads)),
        scratch_bytes_(aligned(kernels.tangent_scratch_bytes(problem.sizes, programs_.functions(),
                                                             schedule_.most_rows))) {}

  int workers() const override { return schedule_.workers; }
  bool is_brief() const override { return schedule_.is_brief; }
  std::size_t workspace_bytes() const override { return scratch_bytes_ * workers(); }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return std::ssize(schedule_.pieces); }

  void run_piece(int /*phase*/, Index piece, int worker,
                 std::byte* workspace) const noexcept override {
    const FloatMode mode(Subnormals::flush);
    for_each_block(problem_, schedule_.pieces[piece],
                   [&](const Placement& placement, const Sequence& s, const Block& block) {
                     kernels_.tangent(s, programs_.functions(), block,
                                      arrays_.sequence(problem_.batch, placement),
                                      workspace + worker * scratch_bytes_);
                   });
  }

 private:
  const Kernels& kernels_;
  const Problem& problem_;
  const TangentArrays& arrays_;
  Programs programs_;
  Schedule schedule_;
  std::size_t scratch_bytes_;
};

}  // namespace

std::unique_ptr<Job> plan_tangent(const Kernels& kernels, const Problem& problem,
                                  const TangentArrays& arrays, int threads) {
  return std::make_unique<TangentJob>(kernels, problem, arrays, threads);
}

}  // namespace rapt::cpu
