// The choice of a back end: among made-up ones, and then through the public API.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <thread>

#include "base/text.hpp"
#include "cpu/features.hpp"
#include "dispatch/choose.hpp"
#include "reference/reference.hpp"
#include "support/call.hpp"
#include "support/fixtures.hpp"

namespace rapt::test {
namespace {

using Names = std::vector<std::string>;

/// Changes a problem, to play a kernel that was built wrongly.
using Fault = void (*)(Problem&);

Problem spoilt(Problem problem, Fault fault) {
  if (fault != nullptr) fault(problem);
  return problem;
}

class FaultyJob final : public Job {
 public:
  FaultyJob(Problem problem, const Outputs& outputs, Fault fault)
      : problem_(spoilt(std::move(problem), fault)),
        job_(reference::backend().plan_forward(problem_, outputs, 1)) {}
  FaultyJob(Problem problem, const BackwardArrays& arrays, Fault fault)
      : problem_(spoilt(std::move(problem), fault)),
        job_(reference::backend().plan_backward(problem_, arrays, 1)) {}
  FaultyJob(Problem problem, const TangentArrays& arrays, Fault fault)
      : problem_(spoilt(std::move(problem), fault)),
        job_(reference::backend().plan_tangent(problem_, arrays, 1)) {}
  FaultyJob(Problem problem, const BackwardTangentArrays& arrays, Fault fault)
      : problem_(spoilt(std::move(problem), fault)),
        job_(reference::backend().plan_backward_tangent(problem_, arrays, 1)) {}

  int workers() const override { return job_->workers(); }
  std::size_t workspace_bytes() const override { return job_->workspace_bytes(); }
  int phases() const override { return job_->phases(); }
  Index pieces(int phase) const override { return job_->pieces(phase); }
  void run_piece(int phase, Index piece, int worker, std::byte* workspace) const noexcept override {
    job_->run_piece(phase, piece, worker, workspace);
  }

 private:
  Problem problem_;
  std::unique_ptr<Job> job_;
};

struct Traits {
  std::string_view name;
  DeviceKind device = DeviceKind::cpu;
  std::optional<std::string> obstacle{};
  bool takes_float64 = true;
  Fault fault = nullptr;
  Fault backward_fault = nullptr;
  Fault tangent_fault = nullptr;
  Fault backward_tangent_fault = nullptr;
  std::vector<Pass> only_when_named{};
};

class MadeUp final : public Backend {
 public:
  explicit MadeUp(Traits traits) : traits_(std::move(traits)) {}

  std::string_view name() const override { return traits_.name; }
  DeviceKind device_kind() const override { return traits_.device; }
  std::optional<std::string> obstacle() const override { return traits_.obstacle; }

  std::optional<std::string> refusal(const Problem& problem) const override {
    if (problem.device().kind != traits_.device) return "it is for another device";
    if (problem.sum_type() == DType::f64 && !traits_.takes_float64) return "it lacks float64";
    return {};
  }

  std::optional<std::string_view> reservation(Pass pass) const override {
    if (std::ranges::count(traits_.only_when_named, pass) == 0) return {};
    return "it is untried";
  }

  std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs,
                                    int /*threads*/) const override {
    ++plans_;
    return std::make_unique<FaultyJob>(problem, outputs, traits_.fault);
  }

  std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                     int /*threads*/) const override {
    return std::make_unique<FaultyJob>(problem, arrays, traits_.backward_fault);
  }

  std::unique_ptr<Job> plan_tangent(const Problem& problem, const TangentArrays& arrays,
                                    int /*threads*/) const override {
    return std::make_unique<FaultyJob>(problem, arrays, traits_.tangent_fault);
  }

  std::unique_ptr<Job> plan_backward_tangent(const Problem& problem,
                                             const BackwardTangentArrays& arrays,
                                             int /*threads*/) const override {
    return std::make_unique<FaultyJob>(problem, arrays, traits_.backward_tangent_fault);
  }

  std::unique_ptr<Job> plan_merge(const Merge& merge, int threads) const override {
    return reference::backend().plan_merge(merge, threads);
  }

  std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                    int threads) const override {
    return reference::backend().plan_weights(problem, chosen, threads);
  }

  std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                        int threads) const override {
    return reference::backend().plan_key_weights(problem, totals, threads);
  }

  int plans() const { return plans_; }

 private:
  Traits traits_;
  mutable std::atomic<int> plans_ = 0;
};

class Choice : public testing::Test {
 protected:
  void SetUp() override {
    install({{.name = "absent", .obstacle = "this machine lacks it"},
             {.name = "gpu", .device = DeviceKind::cuda},
             {.name = "fast", .takes_float64 = false},
             {.name = "slow"}});
  }

  /// Replaces the registry with these, fastest first, and the reference.
  void install(const std::vector<Traits>& all) {
    warnings.clear();
    candidates.clear();
    made_up.clear();
    const auto warn = [](const std::string& message) { warnings.push_back(message); };
    for (const Traits& traits : all) candidates.emplace_back(made_up.emplace_back(traits), warn);
    candidates.emplace_back(reference::backend(), warn);
  }

  Explanation explained(const Overrides& overrides = {}, DType dtype = DType::f32,
                        Family (*family_of)(const Problem&) = forward_family) const {
    Factory make;
    const Call call = plain_call(make, {}, dtype);
    const Problem problem = describe({call.q, call.k, call.v}, {});
    return explain_choice(candidates, problem, family_of(problem), overrides);
  }

  std::string chosen(const Overrides& overrides = {}, DType dtype = DType::f32) const {
    return explained(overrides, dtype).backend;
  }

  static inline Names warnings;
  std::deque<MadeUp> made_up;
  Registry candidates;
};

TEST_F(Choice, IsTheFastestThatFits) {
  EXPECT_EQ(chosen(), "fast");
  EXPECT_EQ(chosen({}, DType::f64), "slow");
  EXPECT_EQ(runnable(candidates), (Names{"gpu", "fast", "slow", "reference"}));
  EXPECT_EQ(warnings, Names{});
}

TEST_F(Choice, ExplainsEveryOtherBackEnd) {
  Names reasons;
  for (const auto& [name, why] : explained().passed_over) reasons.push_back(text(name, ": ", why));
  EXPECT_EQ(reasons,
            (Names{"absent: this machine lacks it", "gpu: it is for another device",
                   "slow: fast is faster", "reference: it is never chosen automatically"}));
  EXPECT_EQ(explained({.scoped = "slow"}).reason, "use_backend asks for it");
}

TEST_F(Choice, IsNeverTheReferenceUnlessAskedFor) {
  install({{.name = "absent", .obstacle = "this machine lacks it"}});
  EXPECT_TRUE(throws<BackendError>("absent: this machine lacks it", [&] { chosen(); }));
  EXPECT_EQ(chosen({.environment = "reference"}), "reference");
}

TEST_F(Choice, RanksTheArgumentOverTheScopeOverTheEnvironment) {
  EXPECT_EQ(chosen({.argument = "slow", .scoped = "reference", .environment = "fast"}), "slow");
  EXPECT_EQ(chosen({.scoped = "reference", .environment = "slow"}), "reference");
  EXPECT_EQ(chosen({.environment = "slow"}), "slow");
  EXPECT_EQ(chosen({.argument = "slow", .scoped = "absent", .environment = "unknown"}), "slow");
}

TEST_F(Choice, LetsOnlyTheArgumentReachAcrossKindsOfDevice) {
  EXPECT_EQ(chosen({.scoped = "gpu", .environment = "slow"}), "slow");
  EXPECT_EQ(chosen({.environment = "gpu"}), "fast");
  EXPECT_TRUE(throws<BackendError>("another device", [&] { chosen({.argument = "gpu"}); }));
}

TEST_F(Choice, SaysWhereAnOverrideThatCannotRunWasSetAndWhatCan) {
  EXPECT_TRUE(throws<BackendError>(
      "RAPT_BACKEND asks for 'absent', but this machine lacks it. These can run: fast, slow, ref",
      [&] { chosen({.environment = "absent"}); }));
  EXPECT_TRUE(throws<BackendError>("use_backend asks for 'unknown', but there is no such",
                                   [&] { chosen({.scoped = "unknown"}); }));
  EXPECT_TRUE(throws<BackendError>(
      "argument asks for 'fast', but it lacks float64. These can run: slow, reference.",
      [&] { chosen({.argument = "fast"}, DType::f64); }));
}

TEST_F(Choice, ChecksABackEndOnceAndOnlyIfItIsNeeded) {
  const auto choose_fast = [&] { check_scoped_backend(candidates, "fast"); };
  choose_fast();
  const int plans = made_up[2].plans();
  EXPECT_GT(plans, 0);
  choose_fast();
  EXPECT_EQ(made_up[2].plans(), plans);
  EXPECT_EQ(made_up[3].plans(), 0);
  chosen();
  EXPECT_EQ(made_up[0].plans(), 0);
}

TEST_F(Choice, NeverTriesABackEndThatRunsOnlyWhenNamedUntilItIs) {
  install({{.name = "new", .takes_float64 = false, .only_when_named = {Pass::forward}},
           {.name = "old"}});
  EXPECT_EQ(chosen(), "old");
  EXPECT_EQ(explained().passed_over.front().reason, "it is untried");
  EXPECT_EQ(explained({}, DType::f64).passed_over.front().reason, "it lacks float64");
  EXPECT_EQ(chosen({.argument = "old"}), "old");
  EXPECT_TRUE(throws<BackendError>("These can run: new, old", [&] { chosen({.argument = "x"}); }));
  EXPECT_EQ(made_up[0].plans(), 0);

  for (const Overrides& naming :
       {Overrides{.argument = "new"}, {.scoped = "new"}, {.environment = "new"}}) {
    EXPECT_EQ(chosen(naming), "new");
  }
  EXPECT_GT(made_up[0].plans(), 0);
}

TEST_F(Choice, OfABackwardPassFollowsTheForwardOneUnlessThatWouldRunUnnamed) {
  install({{.name = "new", .only_when_named = {Pass::backward}}, {.name = "old"}});
  Factory make;
  const Call call = plain_call(make, {});
  const Problem problem = describe({call.q, call.k, call.v}, {});
  const auto following = [&](const Overrides& overrides) {
    const Backend& of_forward = choose(candidates, problem, Family::forward, overrides);
    return name_for_backward(candidates, problem, of_forward, overrides);
  };
  EXPECT_EQ(following({}), "old");
  EXPECT_EQ(made_up[1].plans(), 0);
  for (const char* name : {"new", "old", "reference"}) EXPECT_EQ(following({.scoped = name}), name);
  EXPECT_EQ(chosen(), "new");
  EXPECT_EQ(explained({}, DType::f32, backward_family).backend, "old");
}

std::map<std::string, Fault> faults() {
  return {
      {"scale", [](Problem& p) { p.scoring.scale *= 1.01; }},
      {"NaN", [](Problem& p) { p.scoring.scale = std::numeric_limits<double>::quiet_NaN(); }},
      {"causal", [](Problem& p) { ++p.masking.band.right; }},
      {"window", [](Problem& p) { --p.masking.band.left; }},
      {"key_mask", [](Problem& p) { p.masking.key_mask = {}; }},
      {"mask", [](Problem& p) { p.masking.mask = {}; }},
      {"blocks", [](Problem& p) { p.masking.blocks = {}; }},
      {"score_mod", [](Problem& p) { p.scoring.score_mod = {}; }},
      {"bias", [](Problem& p) { p.scoring.biases.clear(); }},
      {"softcap", [](Problem& p) { p.scoring.softcap = 0; }},
      {"alibi", [](Problem& p) { p.scoring.alibi = {}; }},
      {"sinks", [](Problem& p) { p.scoring.sinks = {}; }},
      {"dropout", [](Problem& p) { ++p.dropout.seed; }},
      {"survivors", [](Problem& p) { p.dropout.scale = 1; }},
      {"last channel", [](Problem& p) { --p.sizes.value; }},
      {"bfloat16", [](Problem& p) { p.scoring.scale *= p.k.tensor.dtype == DType::bf16 ? 2 : 1; }},
  };
}

std::map<std::string, Fault> forward_faults() {
  std::map<std::string, Fault> all = {
      {"new_token_mask", [](Problem& p) { p.masking.new_token_mask = {}; }},
      {"v_scale", [](Problem& p) { p.v_scales.clear(); }},
      {"float8", [](Problem& p) { p.scoring.scale *= p.k.tensor.dtype == DType::f8_e4m3 ? 2 : 1; }},
      {"splits", [](Problem& p) { p.scoring.scale *= p.batch.longest_key() > 1024 ? 2 : 1; }},
  };
  all.merge(faults());
  return all;
}

TEST_F(Choice, DropsABrokenBackEndWithOneWarning) {
  for (const auto& [name, fault] : forward_faults()) {
    SCOPED_TRACE(name);
    install({{.name = "broken", .fault = fault}, {.name = "sound"}});
    EXPECT_EQ(chosen(), "sound");
    EXPECT_EQ(runnable(candidates), (Names{"sound", "reference"}));
    EXPECT_TRUE(throws<BackendError>("self-check", [&] { chosen({.argument = "broken"}); }));
    ASSERT_EQ(warnings.size(), 1U);
    EXPECT_TRUE(warnings[0].starts_with("broken is dropped")) << warnings[0];
  }
}

TEST_F(Choice, DropsABrokenBackwardPassAndKeepsItsForwardPass) {
  for (const auto& [name, fault] : faults()) {
    SCOPED_TRACE(name);
    install({{.name = "broken", .backward_fault = fault}, {.name = "sound"}});
    EXPECT_EQ(explained({}, DType::f32, backward_family).backend, "sound");
    EXPECT_TRUE(throws<BackendError>(
        "self-check", [&] { explained({.argument = "broken"}, DType::f32, backward_family); }));
    EXPECT_EQ(chosen(), "broken");
    ASSERT_EQ(warnings.size(), 1U);
    EXPECT_TRUE(warnings[0].starts_with("broken is dropped")) << warnings[0];
  }
}

TEST_F(Choice, DropsEitherBrokenTangentPassOnlyOnceATangentIsTaken) {
  for (const auto pass : {&Traits::tangent_fault, &Traits::backward_tangent_fault}) {
    Traits broken{.name = "broken"};
    broken.*pass = faults().at("scale");
    install({broken, {.name = "sound"}});
    EXPECT_EQ(chosen(), "broken");
    EXPECT_EQ(explained({}, DType::f32, backward_family).backend, "broken");
    EXPECT_TRUE(warnings.empty());
    EXPECT_EQ(explained({}, DType::f32, tangent_family).backend, "sound");
    EXPECT_EQ(warnings.size(), 1U);
  }
}

TEST_F(Choice, DropsOnlyTheFamilyThatFailed) {
  const Fault fault = [](Problem& p) { p.scoring.scale += p.sum_type() == DType::f64 ? 1e-8 : 0; };
  install({{.name = "broken", .fault = fault}, {.name = "sound"}});
  EXPECT_EQ(chosen({}, DType::f64), "sound");
  EXPECT_EQ(chosen({}, DType::f32), "broken");
}

TEST_F(Choice, WarnsOnceWhenThreadsRaceToTheFirstUse) {
  install(
      {{.name = "broken", .fault = [](Problem& p) { p.scoring.scale = 0; }}, {.name = "sound"}});
  std::vector<std::thread> threads(6);
  for (std::thread& thread : threads) thread = std::thread([&] { EXPECT_EQ(chosen(), "sound"); });
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(warnings.size(), 1U);
}

// Other tests run on whichever back ends are listed, so one that was dropped would go untested.
TEST(BuiltInBackEnds, PassTheirSelfChecks) {
  for (const Candidate& candidate : registry()) {
    if (candidate.backend().obstacle()) continue;
    for (const Family family : families) {
      EXPECT_EQ(candidate.check(family).failure, std::nullopt) << candidate.name();
    }
  }
}

TEST(BuiltInBackEnds, AreThoseThatTheProcessorCanRun) {
  Names expected;
#if defined(__x86_64__)
  // The compilers do not agree on a name for AMX, and only Linux gives it out.
  if (cpu::has_feature("amx_bf16") && !cpu::ask_for_amx()) {
    expected.emplace_back("cpu-amx");
  }
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    expected.emplace_back("cpu-avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    expected.emplace_back("cpu-avx2");
  }
#elif defined(__aarch64__)
  expected.emplace_back("cpu-neon");
#endif
  expected.insert(expected.end(), {"cpu-generic", "reference"});
  EXPECT_EQ(cpu_backends(), expected);
}

class PublicChoice : public testing::Test {
 protected:
  std::string chosen(const Options& options = {}) const {
    const std::string name = explain(call_.q, call_.k, call_.v, options).backend;
    EXPECT_EQ(plan_attention(call_.q, call_.k, call_.v, out, options).backend(), name);
    return name;
  }

  void attend() const { attention(call_.q, call_.k, call_.v, out); }

  const ScopedVariable variable{"RAPT_BACKEND", nullptr};
  const std::string fastest = cpu_backends().front();
  Factory make;
  const MutableTensorView out = make.poisoned(DType::f32, {1, 1, 16});

 private:
  const Call call_ = plain_call(make, {});
};

TEST_F(PublicChoice, ReadsTheVariableAtEachCall) {
  EXPECT_EQ(chosen(), fastest);
  variable.set("reference");
  EXPECT_EQ(chosen(), "reference");
  variable.set("");
  EXPECT_EQ(chosen(), fastest);
}

TEST_F(PublicChoice, NamesTheVariableIfItCannotBeObeyed) {
  for (const Candidate& candidate : registry()) {
    const Backend& backend = candidate.backend();
    const bool is_lacking = backend.device_kind() == DeviceKind::cpu && backend.obstacle();
    const std::string name = is_lacking ? std::string(candidate.name()) : "x";
    variable.set(name.c_str());
    EXPECT_TRUE(throws<BackendError>("RAPT_BACKEND asks for '" + name, [&] { attend(); }));
    EXPECT_TRUE(throws<BackendError>("These can run: " + fastest, [&] { attend(); }));
  }
  EXPECT_TRUE(is_untouched(out));
}

TEST_F(PublicChoice, NestsScopesBetweenTheArgumentAndTheVariable) {
  variable.set("reference");
  {
    const UseBackend outer("cpu-generic");
    EXPECT_EQ(chosen(), "cpu-generic");
    EXPECT_EQ(chosen({.backend = "reference"}), "reference");
    {
      const UseBackend inner("reference");
      EXPECT_EQ(chosen(), "reference");
    }
    EXPECT_EQ(chosen(), "cpu-generic");
    EXPECT_STREQ(std::getenv("RAPT_BACKEND"), "reference");
  }
  EXPECT_EQ(chosen(), "reference");
}

TEST_F(PublicChoice, IsRestoredWhenAnExceptionLeavesAScope) {
  EXPECT_TRUE(throws<BackendError>("use_backend asks for 'unknown'", [] {
    const UseBackend outer("reference");
    const UseBackend inner("unknown");
  }));
  EXPECT_EQ(chosen(), fastest);
  EXPECT_EQ(std::getenv("RAPT_BACKEND"), nullptr);
}

TEST_F(PublicChoice, IsScopedToOneThread) {
  const UseBackend here("reference");
  std::thread([&] {
    EXPECT_EQ(chosen(), fastest);
    const UseBackend there("cpu-generic");
    EXPECT_EQ(chosen(), "cpu-generic");
  }).join();
  EXPECT_EQ(chosen(), "reference");
}

}  // namespace
}  // namespace rapt::test
