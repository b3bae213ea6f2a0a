// Attention weights, and their totals for each key.
#include "core/weights.hpp"

#include <gtest/gtest.h>

#include "base/text.hpp"
#include "core/argument.hpp"
#include "dispatch/registry.hpp"
#include "dispatch/run.hpp"
#include "mask/lookup.hpp"
#include "support/accuracy.hpp"
#include "support/allocations.hpp"
#include "support/fixtures.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"
#include "support/weights.hpp"

namespace rapt::test {
namespace {

using Numbers = std::vector<Index>;

TEST(Weights, OfRandomCallsAgreeWithTheFormula) {
  for_random_calls({5000, 5300}, [](Factory& make, Call call) {
    if (call.offsets) return;
    add_random_dropout(make, call, 0.3);
    expect_accurate_weights(make, call, random_selection(make.random(), call));
    expect_accurate_totals(make, call);
  });
}

TEST(Weights, OfScatteredRowsKeepTheirPositionsAndHeadsInEveryKindOfFunction) {
  for (int kind = 0; kind < std::max(score_kinds, mask_kinds); ++kind) {
    Factory make(kind);
    Call call = plain_call(
        make, {.batch = {2}, .queries = 200, .keys = 67, .heads = {3, 1}, .head = {4, 1}});
    call.options.q_start = TensorView(make.of(DType::i32, {2}, {0, 5}));
    call.set_score_mod(score_twin(make, kind % score_kinds, reach_of(call)));
    call.set_mask(mask_twin(make, kind % mask_kinds, reach_of(call)));
    SCOPED_TRACE(summary_of(call));
    expect_accurate_weights(make, call, {Numbers{199, 3, 4, 4, 9, 60, 61, 63}, Numbers{2, 0}});
  }
}

TEST(Weights, OfFewRowsAreJoinedFromSplitsOfTheKeys) {
  for (const Index queries : {1, 20}) {
    Factory make(queries);
    Call call =
        plain_call(make, {.queries = queries, .keys = 3100, .heads = {2, 1}, .head = {5, 1}});
    call.options.sinks = make.normal(DType::f32, {2});
    expect_accurate_totals(make, call);
    call.options.window.left = 1500;  // It hides the split that has the sink.
    expect_accurate_totals(make, call);
  }
}

RAPT_TEST_ON_EACH_BACKEND(WeightsRules);

/// Through a job, with a dirty workspace of just the size that it asks for.
MutableTensorView run_job(Factory& make, const Call& call, const std::string& name, bool per_key,
                          int threads) {
  const Backend& backend = std::ranges::find(registry(), name, &Candidate::name)->backend();
  const Problem problem = describe_without_values(call.q, call.k, call.options);
  const MutableTensorView out =
      make.poisoned(DType::f32, per_key ? key_weights_shape(problem) : weights_shape(problem, {}));
  const KeyWeights totals = per_key ? describe_key_weights(problem, out) : KeyWeights{};
  const ChosenWeights chosen = per_key ? ChosenWeights{} : describe_weights(problem, {}, out);
  const auto job = per_key ? backend.plan_key_weights(problem, totals, threads)
                           : backend.plan_weights(problem, chosen, threads);
  std::byte* const workspace =
      aligned(make.poisoned_bytes(job->workspace_bytes() + workspace_alignment).data());
  EXPECT_EQ(allocations_in([&] {
              for (int phase = 0; phase < job->phases(); ++phase) {
                for (Index piece = job->pieces(phase) - 1; piece >= 0; --piece) {
                  job->run_piece(phase, piece, static_cast<int>(piece % job->workers()), workspace);
                }
              }
            }),
            0);
  return out;
}

TEST_P(WeightsRules, TheThreadsChangeNoBit) {
  // The reference has one way to sum, and is slow.
  const int channels = backend() == "reference" ? 1 : 64;
  for (const auto& [queries, keys] : {std::pair{2, 5000}, {30, 2100}, {330, 330}}) {
    Call call = plain_call(
        make, {.queries = queries, .keys = keys, .heads = {2, 1}, .head = {channels, 1}});
    call.options.causal = true;
    for (const bool per_key : {false, true}) {
      const MutableTensorView alone = run_job(make, call, backend(), per_key, 1);
      for (const int threads : {2, 7}) {
        EXPECT_TRUE(same_bits(run_job(make, call, backend(), per_key, threads), alone));
      }
    }
  }
}

TEST_P(WeightsRules, ANanReachesOnlyThePairsThatItsRowsSee) {
  for (const Index queries : {4, 60}) {
    const Call call = plain_call(make, {.queries = queries, .keys = 70});
    set(call.q, {1, 0, 3}, not_a_number);
    set(call.k, {69, 0, 0}, not_a_number);
    const Options options{.causal = true, .q_start = Index{0}, .backend = backend()};
    const MutableTensorView out = make.poisoned(DType::f32, {1, queries, 70});
    weights(call.q, call.k, out, {}, options);
    for_each_index(out.shape, [&](const Dims& at) {
      EXPECT_EQ(std::isnan(get(out, at)), at[1] == 1 && at[2] <= 1);
      EXPECT_EQ(get(out, at) == 0, at[2] > at[1]);
    });
    const MutableTensorView totals = make.poisoned(DType::f32, {1, 70});
    key_weights(call.q, call.k, totals, options);
    for (Index j = 0; j < 70; ++j) {
      EXPECT_EQ(std::isnan(get(totals, {0, j})), j <= 1);
      EXPECT_EQ(get(totals, {0, j}) == 0, j >= queries);
    }
  }
}

TEST_P(WeightsRules, HugeScoresLoseNothing) {
  const Options options{.bias = {make.filled(DType::f32, {1, 1}, -3e38)}, .backend = backend()};
  const MutableTensorView out = make.poisoned(DType::f32, {1, 30, 128});
  weights(make.filled(DType::f32, {30, 1, 4}, 0), make.normal(DType::f32, {128, 1, 4}), out, {},
          options);
  EXPECT_TRUE(is_all(out, 1.0 / 128));
}

TEST_P(WeightsRules, AlibiIsExactBetweenRowsFarApart) {
  constexpr Index length = (Index{1} << 24) + 10;
  const float zero = 0;
  const MutableTensorView out = make.poisoned(DType::f32, {1, 2, 2});
  weights({&zero, {length, 1, 1}, {0, 0, 0}}, {&zero, {2, 1, 1}, {0, 0, 0}}, out,
          {.rows = Numbers{0, -1}},
          {.alibi = make.filled(DType::f32, {1}, 200), .backend = backend()});
  EXPECT_EQ(get(out, {0, 1, 0}), static_cast<float>(std::exp(-200.0)));
  EXPECT_EQ(get(out, {0, 1, 1}), 1);
}

TEST_P(WeightsRules, AScoreFunctionsFaultIsRaisedOnlyForChosenRows) {
  const Call call = plain_call(make, {.queries = 40, .keys = 40});
  const Table table(make.normal(DType::f32, {30}));
  using Arg = const Expr&;
  const Options options{
      .score_mod = [&](Arg s, Arg /*b*/, Arg /*h*/, Arg p, Arg /*j*/) { return s + table[p]; },
      .backend = backend()};
  const MutableTensorView row = make.poisoned(DType::f32, {1, 1, 40});
  weights(call.q, call.k, row, {.rows = Numbers{29}}, options);
  EXPECT_TRUE(throws<IndexError>(
      "score_mod", [&] { weights(call.q, call.k, row, {.rows = Numbers{30}}, options); }));
  EXPECT_TRUE(throws<IndexError>("score_mod", [&] {
    key_weights(call.q, call.k, make.poisoned(DType::f32, {1, 40}), options);
  }));
}

TEST(Weights, AMaskFunctionIsBuiltOnlyAroundTheChosenRowsAndHeads) {
  Factory make;
  const Call call =
      plain_call(make, {.queries = 640, .keys = 640, .heads = {2, 2}, .head = {1, 1}});
  using Arg = const Expr&;
  const Options options{
      .mask = [](Arg /*b*/, Arg h, Arg p, Arg j) { return (h + p * j) % 7 != 0; }};
  const Problem problem =
      describe_without_values(call.q, call.k, options, {Numbers{5, -1}, Numbers{1}});
  const auto keys_seen = [&](Index head, Range positions) {
    return mask::count_keys(*problem.masking.blocks, {0, {head, head + 1}, positions}, {0, 640});
  };
  EXPECT_EQ(keys_seen(1, {5, 6}), 640);
  EXPECT_EQ(keys_seen(1, {639, 640}), 640);
  EXPECT_EQ(keys_seen(1, {64, 576}), 0);
  EXPECT_EQ(keys_seen(0, {0, 640}), 0);
}

TEST(Weights, BadArgumentsAreNamedBeforeAnythingIsWritten) {
  Factory make;
  const Call call = plain_call(make, {.queries = 5, .keys = 16, .heads = {4, 2}});
  const MutableTensorView out = make.poisoned(DType::f32, {4, 1, 16});
  const MutableTensorView totals = make.poisoned(DType::f32, {2, 16});
  const Selection last{.rows = Numbers{-1}};
  const auto refused = [&](std::string_view words, const Selection& selection,
                           const Options& options = {}) {
    return throws<ArgumentError>(words, [&] { weights(call.q, call.k, out, selection, options); });
  };
  EXPECT_TRUE(
      refused("rows holds 5, but q has 5 rows; expected numbers from -5 to 4", {Numbers{5}}));
  EXPECT_TRUE(refused("rows holds -6", {Numbers{-6}}));
  EXPECT_TRUE(refused("heads holds 4", {last.rows, Numbers{0, 1, 2, 4}}));
  EXPECT_TRUE(refused("out has shape (4, 1, 16); expected (4, 5, 16)", {}));
  EXPECT_TRUE(refused("lse", last, {.lse = make.poisoned(DType::f32, {4, 5})}));
  EXPECT_TRUE(refused("statistics", last, {.statistics = make.poisoned(DType::f32, {4, 5, 2})}));
  EXPECT_TRUE(refused("out overlaps bias", last, {.bias = {out}}));
  EXPECT_TRUE(throws<ArgumentError>("out has shape", [&] { key_weights(call.q, call.k, out); }));
  EXPECT_TRUE(throws<ArgumentTypeError>(
      "but k is float64", [&] { key_weights(call.q, make.copy(call.k, DType::f64), totals); }));
  EXPECT_TRUE(throws<ArgumentTypeError>(
      "out", [&] { key_weights(call.q, call.k, make.poisoned(DType::i32, totals.shape)); }));
  EXPECT_TRUE(is_untouched(out));
  EXPECT_TRUE(is_untouched(totals));
}

}  // namespace
}  // namespace rapt::test
