#include <new>

#include "base/float_mode.hpp"
#include "cpu/jobs/cost.hpp"
#include "cpu/jobs/jobs.hpp"

namespace rapt::cpu {
namespace {

/// Workers share the tokens out in runs of this many.
constexpr Index run_tokens = 16;

/// Each worker takes an equal share of the runs of tokens.
class MergeJob final : public Job {
 public:
  MergeJob(const Kernels& kernels, const Merge& merge, int threads)
      : kernels_(kernels),
        merge_(merge),
        runs_per_entry_(ceil_div(merge.call.batch.query_tokens, run_tokens)),
        runs_(merge.call.q.tensor.empty() ? 0 : merge.call.batch.entries() * runs_per_entry_),
        state_bytes_(aligned(merge.parts.size() * sizeof(State))) {
    const Problem& call = merge.call;
    const Index rows = call.batch.entries() * call.heads.query * call.batch.query_tokens;
    const double part_cost = merge_cost + call.sizes.value / 2.0;
    workers_ = workers_for(
        part_cost * static_cast<double>(rows) * static_cast<double>(merge.parts.size()), threads);
  }

  int workers() const override { return workers_; }
  std::size_t workspace_bytes() const override { return workers_ * state_bytes_; }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return workers_; }

  void run_piece(int /*phase*/, Index piece, int worker,
                 std::byte* workspace) const noexcept override {
    const FloatMode mode(Subnormals::keep);
    const Problem& call = merge_.call;
    auto* const states = new (workspace + worker * state_bytes_) State[merge_.parts.size()];
    const Range own = part_of(runs_, 1, workers_, piece);
    if (own.empty()) return;
    for (Index entry = own.begin / runs_per_entry_; entry * runs_per_entry_ < own.end; ++entry) {
      const Index before = entry * runs_per_entry_;
      const Range tokens{(own.begin - before) * run_tokens, (own.end - before) * run_tokens};
      Index count = 0;
      for (const Merge::Part& part : merge_.parts) states[count++] = merge_.state(part, entry);
      kernels_.merge({states, count, 0}, {0, call.heads.query},
                     tokens.within({0, call.batch.query_tokens}), call.sizes.value,
                     merge_.outputs_of(entry));
    }
  }

 private:
  const Kernels& kernels_;
  const Merge& merge_;
  Index runs_per_entry_;
  Index runs_;
  std::size_t state_bytes_;
  int workers_;
};

}  // namespace

std::unique_ptr<Job> plan_merge(const Kernels& kernels, const Merge& merge, int threads) {
  return std::make_unique<MergeJob>(kernels, merge, threads);
}

}  // namespace rapt::cpu
