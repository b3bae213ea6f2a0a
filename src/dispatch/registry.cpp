#include "dispatch/registry.hpp"

#include "base/text.hpp"
#include "cpu/backends.hpp"
#include "cuda/backends.hpp"
#include "reference/reference.hpp"

namespace rapt {
namespace {

std::string failure_words(Family family, const std::string& failure) {
  return text("its ", name_of(family), " kernels failed their self-check: ", failure);
}

std::optional<std::string> failure_of(Family family, const CheckResult& result) {
  return result.failure ? std::optional(failure_words(family, *result.failure)) : std::nullopt;
}

}  // namespace

Candidate::~Candidate() {
  for (const auto& check : checks_) delete check.load();
}

const CheckResult& Candidate::check(Family family, int gpu, const Stream& stream) const {
  auto& slot = checks_[gpu % gpus * families.size() + static_cast<std::size_t>(family)];
  const CheckResult* known = slot;
  if (known != nullptr) return *known;

  auto fresh = std::make_unique<CheckResult>(CheckResult{.applies = false});
  if (backend_.device_kind() != DeviceKind::cpu) {
    *fresh = self_check_on_gpu(backend_, family, {backend_.device_kind(), gpu}, stream);
  } else if (&backend_ != &reference::backend()) {
    *fresh = self_check(backend_, family);
  }
  if (!slot.compare_exchange_strong(known, fresh.get())) return *known;
  known = fresh.release();
  if (known->failure)
    warn_(text(name(), " is dropped, as ", failure_words(family, *known->failure)));
  return *known;
}

void Candidate::waive_checks() const {
  for (auto& slot : checks_) {
    const CheckResult* known = nullptr;
    const auto* const passed = new CheckResult;
    if (!slot.compare_exchange_strong(known, passed)) delete passed;
  }
}

std::optional<std::string> Candidate::obstacle(Family family) const {
  if (auto obstacle = backend_.obstacle()) return obstacle;
  if (backend_.device_kind() == DeviceKind::cpu) return failure_of(family, check(family));
  const CheckResult* known = checks_[static_cast<std::size_t>(family)];
  return known == nullptr ? std::nullopt : failure_of(family, *known);
}

std::optional<std::string> Candidate::misfit(const Problem& problem) const {
  // This comes first, so that a call on the CPU never loads a GPU's driver.
  if (backend_.device_kind() != problem.device().kind) return "it is for another device";
  if (auto obstacle = backend_.obstacle()) return obstacle;
  return backend_.refusal(problem);
}

std::optional<std::string> Candidate::obstacle(const Problem& problem, Family family) const {
  if (auto found = misfit(problem)) return found;
  return failure_of(family, check(family, problem.device().index, problem.stream));
}

const Registry& registry() {
  // Never destroyed, since other threads may still be in a call while the process exits.
  static const Registry* const all = [] {
    auto made = std::make_unique<Registry>();
    for (const Backend* backend : cuda::backends()) made->emplace_back(*backend, issue_warning);
    for (const Backend* backend : cpu::backends()) made->emplace_back(*backend, issue_warning);
    made->emplace_back(reference::backend(), issue_warning);
    return made.release();
  }();
  return *all;
}

}  // namespace rapt
