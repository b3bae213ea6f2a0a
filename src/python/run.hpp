// How a call from Python chooses its back end and runs on it.
#pragma once

#include <optional>
#include <string_view>

#include "dispatch/choose.hpp"
#include "dispatch/run.hpp"
#include "python/interrupt.hpp"
#include "python/queue.hpp"
#include "python/threads.hpp"

namespace rapt::python {

/// That of a back end, if one is asked for.
using Name = std::optional<std::string_view>;

/// Call it while holding the GIL, without which another thread could change the environment.
inline Overrides overrides_of(Name argument, Name scoped) {
  return {argument, scoped, backend_from_environment()};
}

/// Runs the job that `plan(backend, threads)` gives, on the back end that suits a forward pass.
/// Returns the name that a backward pass is to ask for, when the overrides may be gone.
template <class PlanFor>
std::string_view run_forward(const Problem& problem, const nb::object& held_queue, Name argument,
                             Name scoped, const Threads& threads, const PlanFor& plan) {
  const Overrides overrides = overrides_of(argument, scoped);
  const Queue* const queue = held_queue ? nb::cast<const Queue*>(held_queue) : nullptr;
  // A GPU's first choice compiles the kernels of its self-check.
  const WithoutGil unlocked;
  const Backend& backend = choose(registry(), problem, forward_family(problem), overrides);
  const auto job = threads.plan([&](int count) { return plan(backend, count); });
  interruptibly([&] { run(*job, threads); });
  if (queue != nullptr) queue->finish(problem.device());
  problem.raise_fault();
  return name_for_backward(registry(), problem, backend, overrides);
}

}  // namespace rapt::python
