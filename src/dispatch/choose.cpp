#include "dispatch/choose.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/text.hpp"

namespace rapt {
namespace {

constexpr std::string_view from_argument = "the backend argument";
constexpr std::string_view from_scope = "use_backend";
constexpr std::string_view from_environment = "the environment variable RAPT_BACKEND";

/// The Python package has this back end, and takes over a call on tensors that is refused for it.
constexpr std::string_view unfused = "torch";

struct Request {
  std::string_view name;
  std::string_view source;
};

const Candidate* find(const Registry& candidates, std::string_view name) {
  const auto found = std::find_if(candidates.begin(), candidates.end(),
                                  [&](const Candidate& each) { return each.name() == name; });
  return found == candidates.end() ? nullptr : &*found;
}

/// Why a candidate that the call has not named could not run it. One that runs only when named is
/// spared its self-check, which would run its kernels.
std::optional<std::string> obstacle_unnamed(const Candidate& candidate, const Problem& problem,
                                            Family family) {
  return candidate.backend().reservation(pass_of(family)) ? candidate.misfit(problem)
                                                          : candidate.obstacle(problem, family);
}

/// The override that applies. A scope or a variable leaves other kinds of device alone.
std::optional<Request> request_for(const Registry& candidates, Device device,
                                   const Overrides& overrides) {
  if (overrides.argument) return Request{*overrides.argument, from_argument};
  for (const auto& [name, source] : {std::pair{overrides.scoped, from_scope},
                                     std::pair{overrides.environment, from_environment}}) {
    if (!name) continue;
    const Candidate* named = find(candidates, *name);
    if (named == nullptr || named->backend().device_kind() == device.kind) {
      return Request{*name, source};
    }
  }
  return {};
}

/// The candidate that a request names, unless `obstacle_of` finds something against it.
template <class ObstacleOf>
const Candidate& grant(const Registry& candidates, const Request& request,
                       const ObstacleOf& obstacle_of) {
  const Candidate* named = find(candidates, request.name);
  const char* const unknown = request.name == unfused
                                  ? "that takes only PyTorch tensors, on a single rank"
                                  : "there is no such back end";
  const auto obstacle = named == nullptr ? unknown : obstacle_of(*named);
  if (!obstacle) return *named;
  std::string others;
  for (const Candidate& other : candidates) {
    if (!obstacle_of(other)) others += text(others.empty() ? "" : ", ", other.name());
  }
  fail<BackendError>(request.source, " asks for '", request.name, "', but ", *obstacle,
                     ". These can run: ", others, ".");
}

}  // namespace

std::optional<std::string_view> backend_from_environment() {
  const char* name = std::getenv("RAPT_BACKEND");
  if (name == nullptr || *name == '\0') return {};
  return name;
}

const Backend& choose(const Registry& candidates, const Problem& problem, Family family,
                      const Overrides& overrides) {
  if (const auto request = request_for(candidates, problem.device(), overrides)) {
    const auto obstacle_of = [&](const Candidate& each) {
      return each.name() == request->name ? each.obstacle(problem, family)
                                          : obstacle_unnamed(each, problem, family);
    };
    return grant(candidates, *request, obstacle_of).backend();
  }
  const auto competes = [&](const Backend& backend) {
    return backend.device_kind() == problem.device().kind && !backend.reservation(pass_of(family));
  };
  for (const Candidate& each : candidates) {
    if (competes(each.backend()) && !each.obstacle(problem, family)) return each.backend();
  }
  // Most calls pass over some back end, so the words are gathered only now.
  std::string obstacles;
  for (const Candidate& each : candidates) {
    if (!competes(each.backend())) continue;
    obstacles += text("\n  ", each.name(), ": ", each.obstacle(problem, family).value_or(""));
  }
  fail<BackendError>("no back end can run this call:", obstacles);
}

void check_writes_with_kernels(const Registry& candidates, Device device,
                               const Overrides& overrides) {
  const auto request = request_for(candidates, device, overrides);
  if (!request || request->name != unfused) return;
  grant(candidates, *request, [](const Candidate& each) { return each.backend().obstacle(); });
}

std::string_view name_for_backward(const Registry& candidates, const Problem& problem,
                                   const Backend& of_forward, const Overrides& overrides) {
  if (!of_forward.reservation(Pass::backward) ||
      request_for(candidates, problem.device(), overrides)) {
    return of_forward.name();
  }
  // There may be no backward pass, so its self-check is left to it.
  for (const Candidate& candidate : candidates) {
    const Backend& backend = candidate.backend();
    if (!backend.reservation(Pass::backward) && !candidate.misfit(problem)) return backend.name();
  }
  fail<BackendError>("no back end can run this call's backward pass");
}

Explanation explain_choice(const Registry& candidates, const Problem& problem, Family family,
                           const Overrides& overrides) {
  const Backend& chosen = choose(candidates, problem, family, overrides);
  const auto request = request_for(candidates, problem.device(), overrides);
  Explanation explanation{
      .backend = std::string(chosen.name()),
      .reason = request ? text(request->source, " asks for it") : "it is the fastest that fits",
      .passed_over = {}};
  for (const Candidate& other : candidates) {
    if (&other.backend() == &chosen) continue;
    const auto reservation = other.backend().reservation(pass_of(family));
    const std::string outranked = request       ? text(request->source, " asks for ", chosen.name())
                                  : reservation ? std::string(*reservation)
                                                : text(chosen.name(), " is faster");
    explanation.passed_over.push_back(
        {std::string(other.name()), obstacle_unnamed(other, problem, family).value_or(outranked)});
  }
  return explanation;
}

std::vector<std::string> runnable(const Registry& candidates) {
  std::vector<std::string> names;
  for (const Candidate& candidate : candidates) {
    if (!candidate.obstacle(Family::forward)) names.emplace_back(candidate.name());
  }
  return names;
}

void check_scoped_backend(const Registry& candidates, std::string_view name) {
  grant(candidates, {name, from_scope},
        [](const Candidate& each) { return each.obstacle(Family::forward); });
}

}  // namespace rapt
