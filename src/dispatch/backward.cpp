// The public entry points of the backward pass.
#include "rapt/backward.hpp"

#include "core/validate.hpp"
#include "cpu/threads/pool.hpp"
#include "dispatch/run.hpp"
#include "dispatch/scope.hpp"

namespace rapt {
namespace {

void run_backward(const Inputs& inputs, const Saved& saved, const Gradients& gradients,
                  const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe(inputs, options);
    const BackwardArrays arrays = describe_backward(problem, saved, gradients);
    const Backend& backend =
        choose(registry(), problem, backward_family(problem), overrides_for(options.backend));
    run(*backend.plan_backward(problem, arrays, get_num_threads()), &cpu::run_on_pool);
    problem.raise_fault();
  });
}

}  // namespace

void attention_backward(const TensorView& q, const TensorView& k, const TensorView& v,
                        const Saved& saved, const Gradients& gradients, const Options& options) {
  run_backward({q, k, v}, saved, gradients, options);
}

void attention_packed_backward(const TensorView& q, const TensorView& k, const TensorView& v,
                               const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                               const Saved& saved, const Gradients& gradients,
                               const Options& options) {
  run_backward({q, k, v, Offsets{cu_seqlens_q, cu_seqlens_k}}, saved, gradients, options);
}

}  // namespace rapt
