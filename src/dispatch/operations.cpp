// The public entry points that run at once. Each checks its arguments and performs its operation.
#include "core/validate.hpp"
#include "cpu/threads/pool.hpp"
#include "dispatch/perform.hpp"
#include "rapt/rapt.hpp"

namespace rapt {
namespace {

OwnHost host_for(const std::optional<std::string>& backend) { return {overrides_for(backend)}; }

void attend(const Inputs& inputs, const MutableTensorView& out, const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe(inputs, options);
    const Outputs outputs = describe_outputs(problem, out, options.lse, options.statistics);
    perform(host_for(options.backend), problem, outputs);
  });
}

void differentiate(const Inputs& inputs, const Saved& saved, const Gradients& gradients,
                   const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe(inputs, options);
    const BackwardArrays arrays = describe_backward(problem, saved, gradients);
    perform(host_for(options.backend), problem, arrays);
  });
}

void push_forward(const Inputs& inputs, const Saved& saved, const Tangents& tangents,
                  const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe(inputs, options);
    perform(host_for(options.backend), problem, describe_tangents(problem, saved, tangents));
  });
}

void push_gradients_forward(const Inputs& inputs, const Saved& saved, const Tangents& tangents,
                            const Gradients& gradients, const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe(inputs, options);
    perform(host_for(options.backend), problem,
            describe_backward_tangents(problem, saved, tangents, gradients));
  });
}

}  // namespace

void OwnHost::run(const Job& job) { rapt::run(job, cpu::pool_for(job.is_brief())); }

void attention(const TensorView& q, const TensorView& k, const TensorView& v,
               const MutableTensorView& out, const Options& options) {
  attend({q, k, v}, out, options);
}

void attention_packed(const TensorView& q, const TensorView& k, const TensorView& v,
                      const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                      const MutableTensorView& out, const Options& options) {
  attend({q, k, v, Offsets{cu_seqlens_q, cu_seqlens_k}}, out, options);
}

void attention_cached(const TensorView& q, const TensorView& k_cache, const TensorView& v_cache,
                      const TensorView& kv_lengths, const MutableTensorView& out,
                      const CacheOptions& cache, const Options& options) {
  attend({q, k_cache, v_cache, {}, Cached{kv_lengths, cache}}, out, options);
}

void attention_backward(const TensorView& q, const TensorView& k, const TensorView& v,
                        const Saved& saved, const Gradients& gradients, const Options& options) {
  differentiate({q, k, v}, saved, gradients, options);
}

void attention_packed_backward(const TensorView& q, const TensorView& k, const TensorView& v,
                               const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                               const Saved& saved, const Gradients& gradients,
                               const Options& options) {
  differentiate({q, k, v, Offsets{cu_seqlens_q, cu_seqlens_k}}, saved, gradients, options);
}

void attention_tangent(const TensorView& q, const TensorView& k, const TensorView& v,
                       const Saved& saved, const Tangents& tangents, const Options& options) {
  push_forward({q, k, v}, saved, tangents, options);
}

void attention_backward_tangent(const TensorView& q, const TensorView& k, const TensorView& v,
                                const Saved& saved, const Tangents& tangents,
                                const Gradients& gradients, const Options& options) {
  push_gradients_forward({q, k, v}, saved, tangents, gradients, options);
}

void attention_packed_tangent(const TensorView& q, const TensorView& k, const TensorView& v,
                              const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                              const Saved& saved, const Tangents& tangents,
                              const Options& options) {
  push_forward({q, k, v, Offsets{cu_seqlens_q, cu_seqlens_k}}, saved, tangents, options);
}

void attention_packed_backward_tangent(const TensorView& q, const TensorView& k,
                                       const TensorView& v, const TensorView& cu_seqlens_q,
                                       const TensorView& cu_seqlens_k, const Saved& saved,
                                       const Tangents& tangents, const Gradients& gradients,
                                       const Options& options) {
  push_gradients_forward({q, k, v, Offsets{cu_seqlens_q, cu_seqlens_k}}, saved, tangents, gradients,
                         options);
}

void weights(const TensorView& q, const TensorView& k, const MutableTensorView& out,
             const Selection& selection, const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe_without_values(q, k, options, selection);
    const ChosenWeights chosen = describe_weights(problem, selection, out);
    perform(host_for(options.backend), problem, chosen);
  });
}

void key_weights(const TensorView& q, const TensorView& k, const MutableTensorView& out,
                 const Options& options) {
  reporting_allocation([&] {
    const Problem problem = describe_without_values(q, k, options);
    const KeyWeights totals = describe_key_weights(problem, out);
    perform(host_for(options.backend), problem, totals);
  });
}

void merge(const std::vector<TensorView>& outputs, const std::vector<TensorView>& lses,
           const MutableTensorView& out, const MergeOptions& options) {
  reporting_allocation([&] {
    const Merge parts = describe_merge({outputs, lses, out}, options);
    perform(host_for(options.backend), parts.call, parts);
  });
}

void write_cache(const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                 const TensorView& k, const TensorView& v, const TensorView& slots,
                 const WriteOptions& options) {
  reporting_allocation(
      [&] { perform(OwnHost{}, describe_write(k_cache, v_cache, k, v, slots, options)); });
}

}  // namespace rapt
