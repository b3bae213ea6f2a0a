#include "base/float_mode.hpp"
#include "reference/definition.hpp"
#include "reference/jobs.hpp"

namespace rapt::reference {
namespace {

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

}  // namespace

std::unique_ptr<Job> plan_merge(const Merge& merge) { return std::make_unique<MergeJob>(merge); }

}  // namespace rapt::reference
