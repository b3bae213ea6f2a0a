#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <optional>
#include <string>

#include "base/warning.hpp"
#include "core/backend.hpp"
#include "dispatch/self_check.hpp"

namespace rapt {

/// A back end, and what is known of its health.
class Candidate {
 public:
  Candidate(const Backend& backend, Warn warn) : backend_(backend), warn_(warn) {}
  Candidate(const Candidate&) = delete;
  Candidate& operator=(const Candidate&) = delete;
  ~Candidate();

  const Backend& backend() const { return backend_; }
  std::string_view name() const { return backend_.name(); }

  /// Runs the family's self-check at its first use, and warns once if that fails. The machine must
  /// be able to run the back end. Each GPU has its own check, which is queued on `stream`.
  const CheckResult& check(Family family, int gpu = 0, const Stream& stream = {}) const;

  /// Counts the checks that have not run as passed. It is for the tool that looks for the smallest
  /// call on which new hardware fails.
  void waive_checks() const;

  /// Why it cannot run this family here, if it cannot. A GPU is not woken for a self-check.
  std::optional<std::string> obstacle(Family family) const;

  /// Why it cannot take this problem here, so far as that is known without running any kernel.
  std::optional<std::string> misfit(const Problem& problem) const;

  /// Why it cannot run this problem here, if it cannot.
  std::optional<std::string> obstacle(const Problem& problem, Family family) const;

 private:
  /// GPUs whose numbers differ by this many share their checks.
  static constexpr std::size_t gpus = 16;

  const Backend& backend_;
  Warn warn_;
  // No lock, which a fork could leave held. Threads that race both check, and the first wins.
  mutable std::array<std::atomic<const CheckResult*>, families.size() * gpus> checks_{};
};

/// Candidates, fastest first.
using Registry = std::deque<Candidate>;

/// The back ends of this build.
const Registry& registry();

}  // namespace rapt
