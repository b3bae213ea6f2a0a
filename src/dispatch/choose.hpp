// The choice of a back end: a function of the problem, the overrides and the machine.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dispatch/registry.hpp"
#include "rapt/backends.hpp"

namespace rapt {

/// The back ends that were asked for, highest precedence first.
struct Overrides {
  std::optional<std::string_view> argument{};
  std::optional<std::string_view> scoped{};
  std::optional<std::string_view> environment{};
};

/// RAPT_BACKEND as it is now. Empty counts as unset.
std::optional<std::string_view> backend_from_environment();

/// Throws BackendError, saying where it was set, if the override that applies cannot run.
const Backend& choose(const Registry& candidates, const Problem& problem, Family family,
                      const Overrides& overrides);

/// A write to a cache goes by its device. But this throws BackendError if the override that applies
/// is "torch", which does its own.
void check_writes_with_kernels(const Registry& candidates, Device device,
                               const Overrides& overrides);

/// The back end that a backward pass is to ask for, if `choose` gave its forward pass to
/// `of_forward`. It is the same one, unless that was not named and runs a backward pass only when
/// it is.
std::string_view name_for_backward(const Registry& candidates, const Problem& problem,
                                   const Backend& of_forward, const Overrides& overrides);

Explanation explain_choice(const Registry& candidates, const Problem& problem, Family family,
                           const Overrides& overrides);

/// The names of those that this machine can run.
std::vector<std::string> runnable(const Registry& candidates);

/// Throws BackendError unless a scope may select `name` on this machine.
void check_scoped_backend(const Registry& candidates, std::string_view name);

}  // namespace rapt
