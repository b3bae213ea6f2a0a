// A sequence's result depends on nothing but that sequence.
#include <gtest/gtest.h>

#include <cfenv>
#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

/// One entry of an array whose leading axes are the batch's, or broadcast to them.
template <class Void>
BasicTensorView<Void> entry_of(BasicTensorView<Void> array, const Dims& entry) {
  for (int axis = 0; axis < entry.size(); ++axis) {
    if (array.shape[axis] != 1) array = narrow(array, axis, {entry[axis], entry[axis] + 1});
  }
  const auto rest = [&](const Dims& dims) {
    return Dims(std::span(dims.begin() + entry.size(), dims.end()));
  };
  return {array.data, array.dtype, rest(array.shape), rest(array.strides)};
}

MutableTensorView tokens_of(const Call& call, const Member& member, const MutableTensorView& array,
                            int axis, Range tokens) {
  return narrow(call.offsets ? array : entry_of(array, member.entry), axis, tokens);
}

/// A member of a call as a dense call of its own.
Call alone(const Call& call, const Member& member) {
  Call single = call;
  single.offsets.reset();
  single.q = tokens_of(call, member, call.q, 0, member.queries);
  single.k = tokens_of(call, member, call.k, 0, member.keys);
  single.v = tokens_of(call, member, call.v, 0, member.keys);

  const auto cut = [](TensorView& array, int axis, Range tokens) {
    if (array.shape[array.rank() + axis] != 1) array = narrow(array, axis, {0, tokens.size()});
  };
  const auto cut_pairs = [&](TensorView& array) {
    if (array.rank() > 2) array = entry_of(array, member.entry);
    cut(array, -2, member.queries);
    cut(array, -1, member.keys);
  };
  Options& options = single.options;
  options.q_start = member.start;
  if (options.key_mask) {
    options.key_mask = entry_of(*options.key_mask, member.entry);
    cut(*options.key_mask, -1, member.keys);
  }
  if (auto* mask = std::get_if<TensorView>(&options.mask)) cut_pairs(*mask);
  for (TensorView& bias : options.bias) cut_pairs(bias);
  if (options.alibi && options.alibi->rank() > 1) {
    options.alibi = entry_of(*options.alibi, member.entry);
  }

  const auto renumbered = [b = member.number](const TracedPair& at) {
    return TracedPair{at.b + b, at.h, at.p, at.j};
  };
  if (call.has_mask_function()) {
    single.set_mask(
        {.name = call.mask_twin.name,
         .traced = [=](const auto& at) { return call.mask_twin.traced(renumbered(at)); },
         .plain = {}});
  }
  if (options.score_mod) {
    const auto traced = [=](const Expr& score, const auto& at) {
      return call.score_twin.traced(score, renumbered(at));
    };
    single.set_score_mod({.name = call.score_twin.name, .traced = traced, .plain = {}});
  }
  return single;
}

TEST(SameBits, WithAndWithoutBatchMates) {
  for_random_calls({30'000, 30'150}, [](Factory& make, const Call& call) {
    for (const std::string& backend : backends_for(call)) {
      const Result all = run(make, call, backend);
      for (const Member& member : members_of(call)) {
        const Result part{tokens_of(call, member, all.out, 0, member.queries),
                          tokens_of(call, member, all.lse, 1, member.queries)};
        ASSERT_TRUE(same_bits(run(make, alone(call, member), backend), part)) << backend;
      }
    }
  });
}

TEST(SameBits, WithAnyNumberOfThreadsOnRandomCalls) {
  for_random_calls({40'000, 40'150}, [](Factory& make, const Call& call) {
    for (const std::string& backend : backends_for(call)) {
      const Result expected = run_planned(make, call, backend, 1);
      EXPECT_TRUE(same_bits(run_planned(make, call, backend, 5), expected)) << backend;
    }
  });
}

RAPT_TEST_ON_EACH_BACKEND(SameBitsOn);

TEST_P(SameBitsOn, AnyNumberOfThreadsThatShareOneHead) {
  Call call = plain_call(make, {.queries = 250, .keys = 300, .heads = {3, 1}, .head = {20, 20}});
  call.options = {.window = {.left = 150, .right = 9}, .alibi = make.filled(DType::f32, {3}, 0.01)};
  const Result expected = run_planned(make, call, backend(), 1);
  ASSERT_GT(plan_into(expected, call, backend(), 64).workers(), 2);
  for (const int threads : {2, 3, 7, 64}) {
    EXPECT_TRUE(same_bits(run_planned(make, call, backend(), threads), expected)) << threads;
  }
}

TEST_P(SameBitsOn, EverySpellingOfOneWindow) {
  Call call = plain_call(make, {.queries = 30, .keys = 100});
  call.options = {.causal = true};
  const Result expected = run(make, call, backend());
  for (const Options& options : {
           Options{.window = {.right = 0}},
           Options{.window = {.left = 99, .right = 0}},
           Options{.causal = true, .window = {.left = INT64_MAX, .right = INT64_MAX}},
           Options{.window = {.right = 70}, .q_start = Index{0}},
       }) {
    call.options = options;
    EXPECT_TRUE(same_bits(run(make, call, backend()), expected)) << summary_of(call);
  }
}

/// A host's floating-point mode, as far from the default as it goes.
class StrangeMode {
 public:
  explicit StrangeMode(int rounding) {
    std::fegetenv(&saved_);
    std::feclearexcept(FE_ALL_EXCEPT);
    std::fesetround(rounding);
#if defined(__GLIBC__)
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
#endif
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | 0x8040);  // Flushes subnormal inputs and results.
#elif defined(__aarch64__)
    asm volatile("msr fpcr, %0" : : "r"(control() | 7U << 24));  // Flushes; default NaN; AHP.
#endif
    set_ = control();
  }
  StrangeMode(const StrangeMode&) = delete;
  StrangeMode& operator=(const StrangeMode&) = delete;
  ~StrangeMode() { std::fesetenv(&saved_); }

  bool is_unchanged() const { return control() == set_; }

 private:
  static std::uint64_t control() {
#if defined(__x86_64__)
    return _mm_getcsr() & ~0x3fU;  // The low bits are the exception flags.
#elif defined(__aarch64__)
    std::uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
#else
    return std::fegetround();
#endif
  }

  std::fenv_t saved_{};
  std::uint64_t set_ = 0;
};

void expect_no_effect_of_mode(Factory& make, const Call& call, const std::string& backend) {
  const Result expected = run(make, call, backend);
  for (const int rounding : {FE_UPWARD, FE_DOWNWARD}) {
    const Result result = outputs_for(make, call);
    bool unchanged = false;
    {
      const StrangeMode mode(rounding);
      run_into(result, call, backend);
      unchanged = mode.is_unchanged();
    }
    EXPECT_TRUE(unchanged) << backend;
    EXPECT_TRUE(same_bits(result, expected)) << backend;
  }
}

TEST(HostFloatMode, NeitherAffectsRandomCallsNorIsChanged) {
  for_random_calls({50'000, 50'060}, [](Factory& make, const Call& call) {
    for (const std::string& backend : backends_for(call)) {
      expect_no_effect_of_mode(make, call, backend);
    }
  });
}

TEST(HostFloatMode, DoesNotRoundTheDefaultScale) {
  Factory make;
  const Call call = plain_call(make, {.queries = 8, .keys = 8, .head = {7, 7}}, DType::f64);
  expect_no_effect_of_mode(make, call, "cpu-generic");
}

TEST_P(SameBitsOn, SubnormalAndNanInputsInAnyHostMode) {
  const Call call = plain_call(make, {.queries = 3, .keys = 5});
  fill(call.v, 1e-40);
  set(call.q, {0, 0, 0}, infinity);
  expect_no_effect_of_mode(make, call, backend());
}

TEST_P(SameBitsOn, ARunRaisesNoFloatFlagInTheHost) {
  Call call = plain_call(make, {.queries = 9, .keys = 5});
  call.options.causal = true;
  const Plan plan = plan_into(outputs_for(make, call), call, backend(), 1);
  const auto workspace = make.poisoned_bytes(plan.workspace_bytes());
  std::feclearexcept(FE_ALL_EXCEPT);
  plan.run(workspace);
  EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);
}

}  // namespace
}  // namespace rapt::test
