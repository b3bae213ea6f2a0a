#include "dispatch/choose.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/text.hpp"
#include "reference/reference.hpp"

namespace rapt {
namespace {

constexpr std::string_view from_argument = "the backend argument";
constexpr std::string_view from_scope = "use_backend";
constexpr std::string_view from_environment = "the environment variable RAPT_BACKEND";

struct Request {
  std::string_view name;
  std::string_view source;
};

const Candidate* find(const Registry& candidates, std::string_view name) {
  const auto found = std::find_if(candidates.begin(), candidates.end(),
                                  [&](const Candidate& each) { return each.name() == name; });
  return found == candidates.end() ? nullptr : &*found;
}

bool is_automatic(const Candidate& candidate) {
  return &candidate.backend() != &reference::backend();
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
  const auto obstacle = named == nullptr ? "there is no such back end" : obstacle_of(*named);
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
  const auto obstacle_of = [&](const Candidate& each) { return each.obstacle(problem, family); };
  if (const auto request = request_for(candidates, problem.device(), overrides)) {
    return grant(candidates, *request, obstacle_of).backend();
  }
  std::string obstacles;
  for (const Candidate& candidate : candidates) {
    if (!is_automatic(candidate) || candidate.backend().device_kind() != problem.device().kind) {
      continue;
    }
    const auto obstacle = obstacle_of(candidate);
    if (!obstacle) return candidate.backend();
    obstacles += text("\n  ", candidate.name(), ": ", *obstacle);
  }
  fail<BackendError>("no back end can run this call:", obstacles);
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
    const std::string outranked = request ? text(request->source, " asks for ", chosen.name())
                                  : is_automatic(other) ? text(chosen.name(), " is faster")
                                                        : "it is never chosen automatically";
    explanation.passed_over.push_back(
        {std::string(other.name()), other.obstacle(problem, family).value_or(outranked)});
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
