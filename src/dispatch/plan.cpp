// A forward pass that is planned once, and run many times.
#include "rapt/plan.hpp"

#include "base/text.hpp"
#include "core/rebind.hpp"
#include "core/validate.hpp"
#include "cpu/threads/count.hpp"
#include "cpu/threads/pool.hpp"
#include "dispatch/perform.hpp"

namespace rapt {

class Plan::Impl {
 public:
  Impl(const Inputs& inputs, const MutableTensorView& out, const Options& options, int threads)
      : problem(describe(inputs, options)),
        outputs(describe_outputs(problem, out, options.lse, options.statistics)),
        backend(backend_for<Outputs>(problem, overrides_for(options.backend))),
        job(backend.plan_forward(problem, outputs, threads)) {}

  Problem problem;
  Outputs outputs;
  const Backend& backend;
  std::unique_ptr<Job> job;
};

namespace {

Plan make_plan(const Inputs& inputs, const MutableTensorView& out, const Options& options,
               int threads) {
  return reporting_allocation([&] {
    cpu::check_thread_count("threads", threads);
    return Plan(std::make_unique<Plan::Impl>(inputs, out, options, threads));
  });
}

std::byte* checked_workspace(const Plan& plan, std::span<std::byte> workspace) {
  if (workspace.size() < plan.workspace_bytes()) {
    fail("workspace has ", workspace.size(), " bytes; expected at least ", plan.workspace_bytes());
  }
  return aligned(workspace.data());
}

void check_index(std::string_view name, Index index, Index count) {
  if (index < 0 || index >= count) fail(name, " is ", index, "; expected 0 up to ", count);
}

}  // namespace

Plan::Plan(std::unique_ptr<Impl> impl) noexcept : impl_(std::move(impl)) {}
Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() = default;

std::string_view Plan::backend() const noexcept { return impl_->backend.name(); }
int Plan::workers() const noexcept { return impl_->job->workers(); }
int Plan::phases() const noexcept { return impl_->job->phases(); }

std::size_t Plan::workspace_bytes() const noexcept {
  return impl_->job->workspace_bytes() + workspace_alignment;
}

void Plan::bind(const Arrays& arrays) {
  reporting_allocation([&] { rebind(impl_->problem, impl_->outputs, arrays); });
}

void Plan::run(std::span<std::byte> workspace) const {
  run(workspace, cpu::pool_for(impl_->job->is_brief()));
}

void Plan::run(std::span<std::byte> workspace, ParallelFor parallel_for) const {
  impl_->problem.forget_fault();
  reporting_allocation(
      [&] { rapt::run(*impl_->job, checked_workspace(*this, workspace), parallel_for); });
  check();
}

void Plan::check() const {
  reporting_allocation([&] { impl_->problem.raise_fault(); });
}

std::int64_t Plan::pieces(int phase) const {
  reporting_allocation([&] { check_index("phase", phase, phases()); });
  return impl_->job->pieces(phase);
}

void Plan::run_piece(int phase, std::int64_t piece, int worker,
                     std::span<std::byte> workspace) const {
  reporting_allocation([&] {
    check_index("piece", piece, pieces(phase));
    check_index("worker", worker, workers());
    impl_->job->run_piece(phase, piece, worker, checked_workspace(*this, workspace));
  });
}

Plan plan_attention(const TensorView& q, const TensorView& k, const TensorView& v,
                    const MutableTensorView& out, const Options& options, int threads) {
  return make_plan({q, k, v}, out, options, threads);
}

Plan plan_attention_packed(const TensorView& q, const TensorView& k, const TensorView& v,
                           const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                           const MutableTensorView& out, const Options& options, int threads) {
  return make_plan({q, k, v, Offsets{cu_seqlens_q, cu_seqlens_k}}, out, options, threads);
}

Plan plan_attention_cached(const TensorView& q, const TensorView& k_cache,
                           const TensorView& v_cache, const TensorView& kv_lengths,
                           const MutableTensorView& out, const CacheOptions& cache,
                           const Options& options, int threads) {
  return make_plan({q, k_cache, v_cache, {}, Cached{kv_lengths, cache}}, out, options, threads);
}

}  // namespace rapt
