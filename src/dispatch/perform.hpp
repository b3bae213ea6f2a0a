// The one way from a checked problem to its results: choose a back end, plan a job, and run it.
//
// An operation is known by the type of its target, which says what it writes. A host supplies what
// a C++ caller and an adapter have of their own: the overrides, the threads, and a way to wait.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <type_traits>

#include "core/cache_write.hpp"
#include "cpu/jobs/append.hpp"
#include "cpu/jobs/write.hpp"
#include "cuda/backends.hpp"
#include "dispatch/choose.hpp"
#include "dispatch/run.hpp"

namespace rapt {

inline auto job_for(const Backend& on, const Problem& problem, const Outputs& to, int threads) {
  return on.plan_forward(problem, to, threads);
}
inline auto job_for(const Backend& on, const Problem& problem, const BackwardArrays& to,
                    int threads) {
  return on.plan_backward(problem, to, threads);
}
inline auto job_for(const Backend& on, const Problem& problem, const TangentArrays& to,
                    int threads) {
  return on.plan_tangent(problem, to, threads);
}
inline auto job_for(const Backend& on, const Problem& problem, const BackwardTangentArrays& to,
                    int threads) {
  return on.plan_backward_tangent(problem, to, threads);
}
inline auto job_for(const Backend& on, const Problem& problem, const ChosenWeights& to,
                    int threads) {
  return on.plan_weights(problem, to, threads);
}
inline auto job_for(const Backend& on, const Problem& problem, const KeyWeights& to, int threads) {
  return on.plan_key_weights(problem, to, threads);
}
inline auto job_for(const Backend& on, const Problem& /*problem*/, const Merge& to, int threads) {
  return on.plan_merge(to, threads);
}

/// The weights and merging share their kernels with the forward pass, and so its self-check.
template <class Target>
const Backend& backend_for(const Problem& problem, const Overrides& overrides) {
  const bool is_tangent =
      std::is_same_v<Target, TangentArrays> || std::is_same_v<Target, BackwardTangentArrays>;
  const auto family = is_tangent                               ? tangent_family
                      : std::is_same_v<Target, BackwardArrays> ? backward_family
                                                               : forward_family;
  return choose(registry(), problem, family(problem), overrides);
}

/// Returns the back end that it ran on.
template <class Host, class Target>
const Backend& perform(const Host& host, const Problem& problem, const Target& target) {
  const Backend& backend = backend_for<Target>(problem, host.overrides);
  host.run(*host.plan([&](int threads) { return job_for(backend, problem, target, threads); }));
  problem.raise_fault();
  return backend;
}

/// A write goes by its device, and has no back end.
template <class Host>
void perform(const Host& host, const CacheWrite& write) {
  if (write.device_metadata) return host.run(*cuda::plan_write(write));
  const auto job =
      host.plan([&](int threads) { return std::make_unique<cpu::WriteJob>(write, threads); });
  host.run(*job);
  job->raise_fault();
}

template <class Host>
void perform(const Host& host, const Append& step) {
  if (step.device().kind != DeviceKind::cpu) return host.run(*cuda::plan_append(step));
  cpu::locate(step.call);
  if (step.call.positions == 0) return;
  host.run(*host.plan([&](int threads) { return cpu::plan_rotation(step.call, threads); }));
}

/// The overrides of a C++ call: its argument, this thread's UseBackend, and the environment.
Overrides overrides_for(const std::optional<std::string>& argument);

/// The host of a C++ call, which runs on Rapt's own pool.
struct OwnHost {
  Overrides overrides{};

  template <class PlanFor>
  auto plan(const PlanFor& plan_for) const {
    return plan_for(get_num_threads());
  }

  static void run(const Job& job);
};

}  // namespace rapt
