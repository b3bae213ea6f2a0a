// The public entry points of attention weights.
#include "rapt/weights.hpp"

#include "cpu/threads/pool.hpp"
#include "dispatch/run.hpp"
#include "dispatch/scope.hpp"

namespace rapt {
namespace {

const Backend& backend_for_weights(const Problem& problem, const Options& options) {
  return choose(registry(), problem, forward_family(problem), overrides_for(options.backend));
}

}  // namespace

void weights(const TensorView& q, const TensorView& k, const MutableTensorView& out,
             const Selection& selection, const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe_without_values(q, k, options, selection);
    const ChosenWeights chosen = describe_weights(problem, selection, out);
    const Backend& backend = backend_for_weights(problem, options);
    run(*backend.plan_weights(problem, chosen, get_num_threads()), &cpu::run_on_pool);
    problem.raise_fault();
  });
}

void key_weights(const TensorView& q, const TensorView& k, const MutableTensorView& out,
                 const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe_without_values(q, k, options);
    const KeyWeights totals = describe_key_weights(problem, out);
    const Backend& backend = backend_for_weights(problem, options);
    run(*backend.plan_key_weights(problem, totals, get_num_threads()), &cpu::run_on_pool);
    problem.raise_fault();
  });
}

}  // namespace rapt
