// Gradients do not depend on the number of threads, nor on which of them runs what.
#include <gtest/gtest.h>

#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/gradients.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

/// Without a wavefront a job has the schedule's one phase, and one on either side of it.
constexpr int plain_phases = 3;

/// Compares each count of threads with one thread, and returns the most phases of any plan.
int expect_same_bits(Factory& make, const Call& call, const Gradients& asked,
                     std::initializer_list<int> thread_counts) {
  int most_phases = 0;
  for (const std::string& backend : kernels_for(call.q.dtype)) {
    const Saved saved = save(make, call, backend);
    const Gradients expected = renewed(make, asked);
    BackwardPlan(expected, saved, call, backend, 1).run_shuffled(make);
    for (const int threads : thread_counts) {
      const Gradients gradients = renewed(make, asked);
      const BackwardPlan plan(gradients, saved, call, backend, threads);
      plan.run_shuffled(make);
      EXPECT_TRUE(same_bits(call, gradients, expected))
          << " on " << backend << " with " << threads << " threads";
      most_phases = std::max(most_phases, plan.job().phases());
    }
  }
  return most_phases;
}

TEST(SameGradients, OnRandomCalls) {
  for_random_calls({80'000, 80'040}, [](Factory& make, Call call) {
    add_random_dropout(make, call, 0.3);
    expect_same_bits(make, call, random_gradients(make, call), {5});
  });
}

constexpr Sizes long_head{.queries = 100, .keys = 520, .heads = {2, 1}, .head = {5, 9}};

TEST(SameGradients, InAWavefrontOverAnyBand) {
  Factory make;
  Call call = plain_call(make, long_head);
  for (const Options& options : {
           Options{.sinks = make.normal(DType::f32, {2}), .dropout = 0.2, .seed = 3},
           Options{.causal = true, .q_start = Index{300}},
           Options{.window = {.left = 130, .right = 9}, .q_start = Index{250}},
       }) {
    call.options = options;
    SCOPED_TRACE(summary_of(call));
    EXPECT_GT(expect_same_bits(make, call, all_gradients(make, call), {2, 64}), plain_phases);
  }
}

TEST(SameGradients, InAWavefrontWithRandomOptions) {
  int wavefronts = 0;
  for (int seed = 0; seed < 8; ++seed) {
    Factory make(seed);
    Call call = plain_call(make, long_head, float_type(make.random()));
    if (seed % 2 == 1) {
      call.offsets = {make.of(DType::i32, {3}, {1, 4, 99}), make.of(DType::i32, {3}, {2, 9, 515})};
    }
    add_random_options(make, call, 0.25);
    add_random_dropout(make, call, 0.3);
    SCOPED_TRACE(summary_of(call));
    if (expect_same_bits(make, call, random_gradients(make, call), {7}) > plain_phases) {
      ++wavefronts;
    }
  }
  EXPECT_GE(wavefronts, 4);
}

TEST(SameGradients, WhereSequencesHeadsOrRowsShareABias) {
  Factory make;
  Call call =
      plain_call(make, {.batch = {2}, .queries = 50, .keys = 260, .heads = {2, 2}, .head = {4, 4}});
  Gradients asked = all_gradients(make, call);
  int most_phases = 0;
  for (const Dims& shape : {Dims{50, 260}, Dims{1, 2, 50, 260}, Dims{2, 1, 1, 260}, Dims{1, 260},
                            Dims{2, 2, 50, 1}, Dims{1, 1}}) {
    call.options.bias = {make.normal(DType::f32, shape)};
    asked.bias = {make.poisoned(DType::f32, shape)};
    SCOPED_TRACE(summary_of(call));
    most_phases = std::max(most_phases, expect_same_bits(make, call, asked, {7}));
  }
  EXPECT_GT(most_phases, plain_phases);
}

TEST(SameGradients, WhereEnoughSequencesShareABiasToHaveReplicas) {
  Factory make;
  Call call = plain_call(make, {.batch = {13}, .queries = 20, .keys = 70, .heads = {2, 2}});
  call.options = {.bias = {make.normal(DType::f32, {20, 70})},
                  .sinks = make.normal(DType::f32, {2})};
  expect_same_bits(make, call, all_gradients(make, call), {3, 64});
}

TEST(SameGradients, InAWavefrontUnderEachKindOfMask) {
  Factory make;
  Call call = plain_call(make, long_head);
  call.options.q_start = Index{200};
  const Gradients asked = all_gradients(make, call);
  int most_phases = 0;
  for (int kind = 0; kind < mask_kinds; ++kind) {
    call.set_mask(mask_twin(make, kind, reach_of(call)));
    SCOPED_TRACE(summary_of(call));
    most_phases = std::max(most_phases, expect_same_bits(make, call, asked, {7}));
  }
  EXPECT_GT(most_phases, plain_phases);
}

TEST(SameGradients, WhereSequencesHeadsAndRowsShareATable) {
  Factory make;
  for (const Sizes& sizes : {long_head, Sizes{{13}, 10, 70, {4, 2}, {4, 4}}}) {
    Call call = plain_call(make, sizes);
    for (int kind = 0; kind < score_kinds; ++kind) {
      call.set_score_mod(score_twin(make, kind, reach_of(call)));
      if (call.tables().empty()) continue;
      SCOPED_TRACE(summary_of(call));
      expect_same_bits(make, call, all_gradients(make, call), {7});
    }
  }
}

TEST(SameGradients, OnRaptsOwnThreads) {
  Factory make;
  Call call = plain_call(make, long_head);
  call.options.bias = {make.normal(DType::f32, {1, long_head.keys})};
  const Gradients asked = all_gradients(make, call);
  const auto on_threads = [&](int count) {
    set_num_threads(count);
    return differentiate(make, call, asked, cpu_backends().front());
  };
  const Gradients expected = on_threads(1);
  EXPECT_TRUE(same_bits(call, on_threads(4), expected));
  set_num_threads(std::nullopt);
}

}  // namespace
}  // namespace rapt::test
