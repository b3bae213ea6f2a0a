// What the property test cannot see of the tangent passes: long sums, numbers that are not finite,
// any score function, bits, and work that is skipped.
#include "support/tangents.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "base/text.hpp"
#include "cpu/kernels.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/random_call.hpp"
#include "support/random_function.hpp"
#include "support/slice.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

RAPT_TEST_ON_EACH_BACKEND(TangentPasses);

/// The tests own their tangents' memory.
MutableTensorView to_write(const std::optional<TensorView>& tangent) {
  const TensorView array = present(tangent);
  return {const_cast<void*>(array.data), array.dtype, array.shape, array.strides};
}

testing::AssertionResult has_accurate_tangents_of_all(Factory& make, const Call& call) {
  const Tangents direction = all_tangents(make, call);
  return has_accurate_tangents(make, call, direction, all_gradients(make, call));
}

TEST(TangentAccuracy, HoldsWhereSumsAreParked) {
  Factory make;
  for (const Sizes& sizes : {Sizes{.queries = 1, .keys = 4300, .head = {2, 3}},
                             Sizes{.queries = 5, .keys = 4300, .head = {2, 3}},
                             Sizes{.queries = 3200, .keys = 3, .head = {2, 3}}}) {
    Call call = plain_call(make, sizes);
    call.options.sinks = make.normal(DType::f32, {1});
    EXPECT_TRUE(has_accurate_tangents_of_all(make, call)) << ": " << summary_of(call);
  }
}

TEST(TangentAccuracy, HoldsWithEveryOptionAndEachKindOfScoreFunction) {
  for (int kind = 0; kind < score_kinds; ++kind) {
    Factory make(kind);
    const DType dtype = kind % 2 == 0 ? DType::f64 : DType::f32;
    Call call =
        plain_call(make, {.queries = 26, .keys = 70, .heads = {2, 1}, .head = {3, 5}}, dtype);
    call.options = {.causal = true,
                    .bias = {make.normal(dtype, {26, 70})},
                    .softcap = 2.0,
                    .alibi = make.filled(dtype, {2}, 0.1),
                    .sinks = make.normal(dtype, {2}),
                    .dropout = 0.2,
                    .seed = 1};
    call.set_score_mod(score_twin(make, kind, reach_of(call)));
    EXPECT_TRUE(has_accurate_tangents_of_all(make, call)) << ": " << summary_of(call);
  }
}

TEST(TangentAccuracy, HoldsWhereAnUntakenBranchIsNaN) {
  Factory make;
  Call call = plain_call(make, {.queries = 20, .keys = 30, .head = {4, 4}}, DType::f64);
  call.set_score_mod(
      {"a power of the larger scores",
       [](const Expr& s, const auto& /*at*/) { return where(s > 1, s * sqrt(s), s); },
       [](double s, const Pair& /*at*/) {
         const double root = std::sqrt(s);
         return s > 1 ? Modified{s * root, 1.5 * root, {}, 0.75 / root} : Modified{s};
       }});
  EXPECT_TRUE(has_accurate_tangents_of_all(make, call));
}

/// Kernels differentiate a function's graph twice, where the reference runs it on dual numbers.
TEST(TangentAccuracy, HoldsForAnySmoothScoreFunction) {
  for (int seed = 0; seed < 60; ++seed) {
    if (!is_in_slice(seed)) continue;
    Factory make(seed);
    const RandomFunction random = random_function(
        make.random(), {.kind = FunctionRecipe::Kind::score, .smooth = true, .length = 20});
    Call call = plain_call(make, {.queries = 9, .keys = 11, .heads = {2, 1}, .head = {3, 3}},
                           seed % 2 == 0 ? DType::f32 : DType::f64);
    call.options.score_mod = random.function;
    SCOPED_TRACE(random.function.text());
    const Tangents direction = all_tangents(make, call);
    const Gradients asked = all_gradients(make, call);
    const Moved right = run_tangents(make, call, direction, asked, "reference");
    const Moved got = run_tangents(make, call, direction, asked, cpu_backends().front());
    for (std::size_t n = 0; const Wanted& wanted : results_in(call, right)) {
      const auto own = results_in(call, got)[n++].gradient;
      if (!own) continue;
      const std::vector<double> exact = values_of(present(wanted.gradient));
      EXPECT_LE(largest_distance(values_of(*own), exact), 1e-4 * (1 + largest_finite(exact)))
          << wanted.name;
    }
  }
}

/// Key 5 and query 2 are in no visible pair.
TEST_P(TangentPasses, LetNoHiddenNaNThroughAndGiveAnEmptyRowZeros) {
  const auto is_seen = [](const Dims& at) { return at[0] != 2 && at[1] != 5; };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const auto& [queries, by_bias] :
         {std::pair<Index, bool>{20, false}, {20, true}, {3, true}}) {
      const bool hides_by_bias = by_bias;  // Clang 14 cannot capture a binding.
      Call call = plain_call(make, {.queries = queries, .keys = 70, .head = {5, 3}}, dtype);
      call.options.softcap = 4.0;
      call.options.bias = {make.array(DType::f32, {queries, 70}, [&](const Dims& at) {
        return hides_by_bias && !is_seen(at) ? -infinity : 0;
      })};
      if (!hides_by_bias) call.options.mask = make.array(DType::boolean, {queries, 70}, is_seen);
      call.options.score_mod = [](Arg s, Arg, Arg, Arg, Arg) { return s + sigmoid(s); };
      const Tangents direction = all_tangents(make, call);
      const Gradients asked = all_gradients(make, call);
      const Moved clean = run_tangents(make, call, direction, asked, backend());
      EXPECT_TRUE(is_all(narrow(clean.tangents.out, 0, {2, 3}), 0));
      EXPECT_TRUE(is_all(narrow(clean.tangents.lse, 1, {2, 3}), 0));

      for (const auto& keys : {call.k, call.v, to_write(direction.k), to_write(direction.v)}) {
        fill(narrow(keys, 0, {5, 6}), not_a_number);
      }
      const MutableTensorView dot_bias = to_write(direction.bias[0]);
      for (const auto& rows : {call.q, to_write(direction.q), to_write(asked.out), dot_bias}) {
        fill(narrow(rows, 0, {2, 3}), not_a_number);
      }
      fill(narrow(dot_bias, 1, {5, 6}), infinity);
      EXPECT_TRUE(same_bits(call, run_tangents(make, call, direction, asked, backend()), clean))
          << ": " << summary_of(call);
    }
  }
}

TEST_P(TangentPasses, CarryANaNToJustThePairsThatSeeIt) {
  Call call = plain_call(make, {.queries = 30, .keys = 30, .head = {4, 4}});
  call.options.causal = true;
  const Gradients asked = all_gradients(make, call);
  for (const auto input : {&Tangents::q, &Tangents::k, &Tangents::v}) {
    const Tangents direction = all_tangents(make, call);
    const Moved clean = run_tangents(make, call, direction, asked, backend());
    // The first query sees only the first key, and only the last query sees the last key.
    const bool is_query = input == &Tangents::q;
    const Range spoilt = is_query ? Range{0, 1} : Range{29, 30};
    const Range rest = is_query ? Range{1, 30} : Range{0, 29};
    fill(narrow(to_write(direction.*input), 0, spoilt), not_a_number);
    const Moved got = run_tangents(make, call, direction, asked, backend());

    const auto expect_confined = [&](const TensorView& actual, const TensorView& before) {
      EXPECT_TRUE(is_all(narrow(actual, 0, spoilt), not_a_number));
      EXPECT_TRUE(same_bits(narrow(actual, 0, rest), narrow(before, 0, rest)));
    };
    const auto gradient = is_query ? &Gradients::k : &Gradients::q;
    expect_confined(got.tangents.out, clean.tangents.out);
    expect_confined(present(present(got.gradients).*gradient),
                    present(present(clean.gradients).*gradient));
  }
}

/// One key takes each row's whole weight, unless a pass rounds the scores in a way of its own.
TEST_P(TangentPasses, RecomputeHugeScoresExactly) {
  for (const Index queries : {1, 12, 40}) {
    Call call = plain_call(make, {.queries = queries, .keys = 260, .head = {40, 40}});
    call.options.scale = 1e7;
    Tangents direction = all_tangents(make, call);
    direction.q = direction.k = std::nullopt;
    direction.v = call.v;
    const Moved got = run_tangents(make, call, direction, {}, backend());
    EXPECT_EQ(values_of(got.tangents.out), values_of(got.saved.out)) << queries;
  }
}

TEST(SameTangents, WhateverTheThreadsAndInAWavefront) {
  for (int seed = 0; seed < 6; ++seed) {
    Factory make(seed);
    Call call = plain_call(make, {.queries = 50, .keys = 260, .heads = {2, 1}, .head = {5, 9}},
                           float_type(make.random()));
    add_random_options(make, call, seed == 0 ? 0 : 0.3);
    add_random_functions(make, call, seed < 3 ? 0 : 0.7);
    add_random_dropout(make, call, 0.3);
    const Tangents direction = all_tangents(make, call);
    const Gradients asked = all_gradients(make, call);
    for (const std::string& backend : kernels_for(call.q.dtype)) {
      EXPECT_TRUE(same_bits(call, run_tangents(make, call, direction, asked, backend, 7),
                            run_tangents(make, call, direction, asked, backend, 1)))
          << " on " << backend << ": " << summary_of(call);
    }
  }
}

TEST_P(TangentPasses, GiveASequenceTheSameBitsWithoutItsBatchMates) {
  Call call = plain_call(make, {.batch = {3}, .queries = 20, .keys = 70, .head = {5, 3}});
  call.options.causal = true;
  Tangents direction = all_tangents(make, call);
  Gradients asked = all_gradients(make, call);
  Moved together = run_tangents(make, call, direction, asked, backend());

  const auto keep_one = [](auto&&... arrays) { ((arrays = narrow(arrays, 0, {1, 2})), ...); };
  const auto keep_one_of = [&](auto& some) {
    keep_one(some.out);
    for (auto* each : {&some.q, &some.k, &some.v}) *each = narrow(present(*each), 0, {1, 2});
  };
  Gradients gradients = present(together.gradients);
  keep_one(call.q, call.k, call.v, direction.lse, together.tangents.lse, together.tangents.out);
  keep_one_of(direction);
  keep_one_of(asked);
  keep_one_of(gradients);
  asked.lse = narrow(present(asked.lse), 0, {1, 2});
  together.gradients = gradients;
  EXPECT_TRUE(same_bits(call, run_tangents(make, call, direction, asked, backend()), together));
}

/// What only a skipped product would read lies in inaccessible pages.
TEST(TangentKernels, SkipTheProductsOfAbsentTangentsAndUnwantedGradients) {
  constexpr int channels = 256;  // A tile is then 64 KiB, which is whole pages on every system.
  for (const std::string& backend : kernels_for(DType::f32)) {
    Factory make;
    const Call call =
        plain_call(make, {.queries = 10, .keys = cpu::tile_keys, .head = {4, channels}});
    const Tangents all = all_tangents(make, call);
    const Gradients asked = all_gradients(make, call);
    Call blind = call;
    blind.v = make.copy(call.v, DType::f32);
    forbid(blind.v.data, sizeof(float) * cpu::tile_keys * channels);

    // If only V moves, neither pass needs V itself.
    const Tangents of_v{.v = all.v, .out = all.out, .lse = all.lse};
    const Moved along_v = run_tangents(make, call, of_v, asked, backend);
    const Tangents again = renewed(make, of_v);
    const Gradients gradients = renewed(make, asked);
    push_forward_into(again, along_v.saved, blind, backend);
    differentiate_into(gradients, again, along_v.saved, blind, backend);
    EXPECT_TRUE(same_bits(call, Moved{along_v.saved, again, gradients}, along_v));

    // The tangent of dV needs neither V nor its tangent.
    const Gradients only_v{.out = asked.out, .v = asked.v};
    Moved along_all = run_tangents(make, call, all, only_v, backend);
    along_all.tangents.v = blind.v;
    differentiate_into(only_v, along_all.tangents, along_all.saved, blind, backend);
    EXPECT_TRUE(same_bits(call, only_v, present(along_all.gradients)));
  }
}

}  // namespace
}  // namespace rapt::test
