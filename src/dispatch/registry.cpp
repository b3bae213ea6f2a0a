#include "dispatch/registry.hpp"

#include <cstdio>

#include "base/text.hpp"
#include "cpu/backends.hpp"
#include "reference/reference.hpp"

namespace rapt {
namespace {

void print_warning(const std::string& message) {
  std::fprintf(stderr, "rapt: %s\n", message.c_str());
}

constinit std::atomic<Candidate::Warn> warning_handler = print_warning;

std::string failure_words(Family family, const std::string& failure) {
  return text("its ", name_of(family), " kernels failed their self-check: ", failure);
}

}  // namespace

Candidate::~Candidate() {
  for (const auto& check : checks_) delete check.load();
}

const CheckResult& Candidate::check(Family family) const {
  auto& slot = checks_[static_cast<std::size_t>(family)];
  const CheckResult* known = slot;
  if (known != nullptr) return *known;

  auto fresh = std::make_unique<CheckResult>(&backend_ == &reference::backend()
                                                 ? CheckResult{.applies = false}
                                                 : self_check(backend_, family));
  if (!slot.compare_exchange_strong(known, fresh.get())) return *known;
  known = fresh.release();
  if (known->failure)
    warn_(text(name(), " is dropped, as ", failure_words(family, *known->failure)));
  return *known;
}

std::optional<std::string> Candidate::obstacle(Family family) const {
  if (auto obstacle = backend_.obstacle()) return obstacle;
  if (const auto& failure = check(family).failure) return failure_words(family, *failure);
  return {};
}

std::optional<std::string> Candidate::obstacle(const Problem& problem, Family family) const {
  if (auto obstacle = backend_.obstacle()) return obstacle;
  if (auto refusal = backend_.refusal(problem)) return refusal;
  return obstacle(family);
}

const Registry& registry() {
  // Never destroyed, since other threads may still be in a call while the process exits.
  static const Registry* const all = [] {
    const auto warn = [](const std::string& message) { warning_handler.load()(message); };
    auto made = std::make_unique<Registry>();
    for (const Backend* backend : cpu::backends()) made->emplace_back(*backend, warn);
    made->emplace_back(reference::backend(), warn);
    return made.release();
  }();
  return *all;
}

void set_warning_handler(Candidate::Warn warn) { warning_handler = warn; }

}  // namespace rapt
