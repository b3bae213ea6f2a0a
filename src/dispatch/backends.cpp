#include "rapt/backends.hpp"

#include "core/validate.hpp"
#include "cuda/runtime/faults.hpp"
#include "dispatch/perform.hpp"
#include "dispatch/run.hpp"

namespace rapt {
namespace {

thread_local const std::string* scoped_backend = nullptr;

}  // namespace

Overrides overrides_for(const std::optional<std::string>& argument) {
  Overrides overrides{.argument = argument, .environment = backend_from_environment()};
  if (scoped_backend != nullptr) overrides.scoped = *scoped_backend;
  return overrides;
}

std::vector<std::string> backends() {
  return reporting_allocation([] { return runnable(registry()); });
}

Explanation explain(const TensorView& q, const TensorView& k, const TensorView& v,
                    const Options& options) {
  return reporting_allocation([&] {
    const Problem problem = describe({q, k, v}, options, Purpose::explain);
    return explain_choice(registry(), problem, forward_family(problem),
                          overrides_for(options.backend));
  });
}

void check() { reporting_allocation("to check the GPUs", cuda::Faults::wait_and_raise); }

UseBackend::UseBackend(std::string name) : name_(std::move(name)), outer_(scoped_backend) {
  reporting_allocation([this] { check_scoped_backend(registry(), name_); });
  scoped_backend = &name_;
}

UseBackend::~UseBackend() { scoped_backend = outer_; }

}  // namespace rapt
