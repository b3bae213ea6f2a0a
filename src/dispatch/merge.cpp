// The entry points that join partial results.
#include "rapt/merge.hpp"

#include "cpu/threads/pool.hpp"
#include "dispatch/adapters.hpp"
#include "dispatch/run.hpp"
#include "dispatch/scope.hpp"

namespace rapt {

void merge(const MergeArrays& arrays, const MergeOptions& options, const Overrides& overrides,
           int threads, ParallelFor parallel_for) {
  reporting_allocation([&] {
    const Merge parts = describe_merge(arrays, options);
    // Split decoding merges with the same kernel, so it belongs to the forward family.
    const Backend& backend = choose(registry(), parts.call, forward_family(parts.call), overrides);
    run(*backend.plan_merge(parts, threads), parallel_for);
  });
}

void merge(const std::vector<TensorView>& outputs, const std::vector<TensorView>& lses,
           const MutableTensorView& out, const MergeOptions& options) {
  merge({outputs, lses, out}, options, overrides_for(options.backend), get_num_threads(),
        &cpu::run_on_pool);
}

}  // namespace rapt
