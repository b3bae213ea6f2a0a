// What the definition says of empty rows, hidden keys, NaN and large numbers.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "core/argument.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/formula.hpp"
#include "support/gradients.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

constexpr double lowest_float = std::numeric_limits<float>::lowest();

/// Queries `range` of a result that has no batch axes.
Result rows(const Result& result, Range range) {
  return {narrow(result.out, 0, range), narrow(result.lse, 1, range)};
}

testing::AssertionResult is_empty(const Result& result) {
  const testing::AssertionResult of_out = is_all(result.out, 0);
  return of_out ? is_all(result.lse, -infinity) : of_out;
}

testing::AssertionResult is_nan(const Result& result) {
  const testing::AssertionResult of_out = is_all(result.out, not_a_number);
  return of_out ? is_all(result.lse, not_a_number) : of_out;
}

RAPT_TEST_ON_EACH_BACKEND(EmptyRows);

TEST_P(EmptyRows, ComeOfEveryWayToHideAllKeys) {
  Call call = plain_call(make, {.queries = 50, .keys = 130, .heads = {2, 1}});
  for (const Options& options : {
           Options{.causal = true, .q_start = Index{-50}},
           Options{.window = {.left = 3}, .q_start = Index{133}},
           Options{.window = {.left = 0}, .q_start = max_position},
           Options{.key_mask = make.filled(DType::boolean, {130}, 0)},
           Options{.mask = make.filled(DType::boolean, {50, 130}, 0)},
           Options{.bias = {make.filled(DType::f16, {1, 1}, -infinity)}, .softcap = 5},
       }) {
    call.options = options;
    EXPECT_TRUE(is_empty(run(make, call, backend()))) << summary_of(call);
  }
}

TEST_P(EmptyRows, ComeOfHavingNoKeys) {
  Call call = plain_call(make, {.batch = {2}, .queries = 4, .keys = 0, .heads = {2, 2}});
  for (const bool causal : {false, true}) {
    call.options.causal = causal;
    EXPECT_TRUE(is_empty(run(make, call, backend())));
  }
}

TEST_P(EmptyRows, HaveTheSinkAsTheirLse) {
  Call call = plain_call(make, {.queries = 5, .keys = 0});
  for (const double sink : {-3.5, 0x1p100, -infinity}) {
    call.options.sinks = make.filled(DType::f32, {1}, sink);
    const Result result = run(make, call, backend());
    EXPECT_TRUE(is_all(result.out, 0));
    EXPECT_TRUE(is_all(result.lse, sink));
  }
}

TEST_P(EmptyRows, StayEmptyBesideRowsThatSeeNan) {
  Call call = plain_call(make, {.queries = 6, .keys = 4});
  call.options.causal = true;
  for (const MutableTensorView& array : {call.q, call.k, call.v}) fill(array, not_a_number);
  const Result result = run(make, call, backend());
  EXPECT_TRUE(is_empty(rows(result, {0, 2})));
  EXPECT_TRUE(is_nan(rows(result, {2, 6})));
}

TEST_P(EmptyRows, FillThePackedTokensThatNoSequenceOwns) {
  Call call = plain_call(make, {.queries = 12, .keys = 12, .heads = {2, 2}});
  const TensorView offsets = make.of(DType::i32, {4}, {1, 4, 10, 10});
  call.offsets = {offsets, offsets};
  call.options.sinks = make.filled(DType::f32, {2}, 1);
  const Result result = run(make, call, backend());
  EXPECT_TRUE(is_empty(rows(result, {0, 1})));
  EXPECT_TRUE(is_empty(rows(result, {10, 12})));
}

TEST_P(EmptyRows, GiveNoGradientWhateverTheyHoldOrAreGiven) {
  // The first 5 queries see nothing.
  Call call = plain_call(make, {.queries = 35, .keys = 30, .heads = {2, 1}});
  Gradients asked = all_gradients(make, call);
  const MutableTensorView grad_out = make.normal(DType::f32, call.out_shape());
  const MutableTensorView grad_lse = make.normal(DType::f32, call.lse_shape());
  asked.out = grad_out;
  asked.lse = grad_lse;
  const auto with_junk = [&](double junk) {
    fill(narrow(call.q, 0, {0, 5}), junk);
    fill(narrow(grad_out, 0, {0, 5}), junk);
    fill(narrow(grad_lse, 1, {0, 5}), junk);
    return differentiate(make, call, asked, backend());
  };
  for (const Options& options :
       {Options{.causal = true}, Options{.causal = true, .scale = 2},
        Options{.causal = true, .softcap = 5, .dropout = 0.5, .seed = 1}}) {
    call.options = options;
    const Gradients clean = with_junk(0);
    EXPECT_TRUE(is_all(narrow(present(clean.q), 0, {0, 5}), 0));
    for (const double junk : {not_a_number, -infinity, 3e38}) {
      EXPECT_TRUE(same_bits(call, with_junk(junk), clean))
          << " with " << junk << ": " << summary_of(call);
    }
  }
}

bool is_seen(const Call& call, const Member& member, Index kv_head, Index j) {
  const Index group = call.heads() / call.kv_heads();
  for (Index h = kv_head * group; h < (kv_head + 1) * group; ++h) {
    for (Index i = 0; i < member.queries.size(); ++i) {
      if (sees(call, member, h, i, j)) return true;
    }
  }
  return false;
}

/// A copy of K or V with junk in each key that no query of its sequence and KV head sees.
MutableTensorView with_unseen_junk(Factory& make, const Call& call, const TensorView& array) {
  const auto junk = [&](const Dims&) {
    return make.random().pick({not_a_number, infinity, -infinity, 3e38});
  };
  const MutableTensorView copy = make.array(array.dtype, array.shape, junk, Strides::tangled);
  for (const Member& member : members_of(call)) {
    for_each_index({member.keys.size(), call.kv_heads()}, [&](const Dims& key) {
      if (!is_seen(call, member, key[1], key[0])) return;
      Dims at = joined(member.entry, {member.keys.begin + key[0], key[1], 0});
      for (Index& c = at[at.size() - 1]; c < array.shape[array.rank() - 1]; ++c) {
        set(copy, at, get(array, at));
      }
    });
  }
  return copy;
}

TEST(UnseenKeys, ChangeNoBitWhateverTheyHold) {
  for_random_calls({20'000, 20'250}, [](Factory& make, const Call& clean) {
    Call dirty = clean;
    dirty.k = with_unseen_junk(make, clean, clean.k);
    dirty.v = with_unseen_junk(make, clean, clean.v);
    for (const std::string& backend : backends_for(clean)) {
      EXPECT_TRUE(same_bits(run(make, dirty, backend), run(make, clean, backend))) << backend;
    }
  });
}

TEST(UnseenKeys, ChangeNoGradientWhateverTheyHold) {
  for_random_calls({25'000, 25'030}, [](Factory& make, Call clean) {
    add_random_dropout(make, clean, 0.3);
    Call dirty = clean;
    dirty.k = with_unseen_junk(make, clean, clean.k);
    dirty.v = with_unseen_junk(make, clean, clean.v);
    const Gradients asked = random_gradients(make, clean);
    for (const std::string& backend : backends_for(clean)) {
      EXPECT_TRUE(same_bits(clean, differentiate(make, dirty, asked, backend),
                            differentiate(make, clean, asked, backend)))
          << " on " << backend;
    }
  });
}

RAPT_TEST_ON_EACH_BACKEND(Nan);

TEST_P(Nan, InAQueryStaysInThatRowAlone) {
  Call call = plain_call(make, {.queries = 50, .keys = 130});
  for (const Options& options :
       {Options{}, Options{.softcap = 5}, Options{.sinks = make.normal(DType::f32, {1})}}) {
    call.options = options;
    set(call.q, {7, 0, 3}, 0);
    const Result clean = run(make, call, backend());
    set(call.q, {7, 0, 3}, not_a_number);
    const Result result = run(make, call, backend());
    EXPECT_TRUE(is_nan(rows(result, {7, 8})));
    for (const Range others : {Range{0, 7}, Range{8, 50}}) {
      EXPECT_TRUE(same_bits(rows(result, others), rows(clean, others)));
    }
  }
}

TEST_P(Nan, InAnyTileOfKeysReachesTheRowsThatSeeIt) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const Index key : {0, 63, 64, 129}) {
      Call call = plain_call(make, {.queries = 130, .keys = 130, .head = {3, 5}}, dtype);
      call.options.causal = true;
      set(call.v, {key, 0, 2}, not_a_number);
      const Result seeing = rows(run(make, call, backend()), {key, 130});
      EXPECT_TRUE(is_all(narrow(seeing.out, -1, {2, 3}), not_a_number)) << "value " << key;
      set(call.k, {key, 0, 1}, not_a_number);
      EXPECT_TRUE(is_nan(rows(run(make, call, backend()), {key, 130}))) << "key " << key;
    }
  }
}

/// In bfloat16 throughout, so that the processors that multiply pairs do. The spoiled token lies
/// inside a strip and a tile, so it shares its products with pairs that are hidden.
TEST_P(Nan, CrossesOnlyThePairsThatAreVisible) {
  for (const Index tokens : {6, 100}) {
    const Index token = tokens - 3;
    const Range before{0, token};
    Call call =
        plain_call(make, {.queries = tokens, .keys = tokens, .head = {35, 35}}, DType::bf16);
    call.options.causal = true;
    Gradients asked = renewed(make, all_gradients(make, call), DType::bf16);
    const MutableTensorView grad_out = make.normal(DType::bf16, call.out_shape());
    asked.out = grad_out;
    const Result clean = run(make, call, backend());
    const Gradients clean_gradients = differentiate(make, call, asked, backend());
    const auto agree = [](const TensorView& a, const TensorView& b, Range part) {
      return same_bits(narrow(a, 0, part), narrow(b, 0, part));
    };
    const auto channel = [](const TensorView& array, Range part) {
      return narrow(narrow(array, 0, part), -1, {33, 34});
    };

    set(grad_out, {token, 0, 33}, infinity);
    const Gradients of_keys = differentiate(make, call, asked, backend());
    EXPECT_TRUE(is_all(channel(present(of_keys.v), {0, token + 1}), infinity));
    EXPECT_TRUE(agree(present(of_keys.v), present(clean_gradients.v), {token + 1, tokens}));
    EXPECT_TRUE(agree(present(of_keys.k), present(clean_gradients.k), {token + 1, tokens}));

    set(call.v, {token, 0, 33}, -infinity);
    const Result result = run(make, call, backend());
    EXPECT_TRUE(is_all(channel(result.out, {token, tokens}), -infinity));
    EXPECT_TRUE(agree(result.out, clean.out, before));

    set(call.k, {token, 0, 2}, not_a_number);
    const Gradients of_rows = differentiate(make, call, asked, backend());
    EXPECT_TRUE(agree(present(of_rows.q), present(clean_gradients.q), before));
  }
}

/// Decoding rows share each load of V, and sum the keys in an order that depends on their group.
TEST_P(Nan, InAValueChangesNoBitOfTheDecodingRowsThatDoNotSeeIt) {
  constexpr Index keys = 90;
  constexpr Index spoiled = 37;
  for (Index queries = 2; queries <= 8; ++queries) {
    for (const bool by_bias : {false, true}) {
      Call call = plain_call(make, {.queries = queries, .keys = keys, .head = {16, 112}});
      const auto sees = [](const Dims& pair) { return pair[0] == 0 || pair[1] != spoiled; };
      if (by_bias) {
        call.options.bias = {make.array(DType::f32, {queries, keys}, [&](const Dims& pair) {
          return sees(pair) ? 0 : -infinity;
        })};
      } else {
        call.options.mask = make.array(DType::boolean, {queries, keys}, sees);
      }
      const Result clean = run(make, call, backend());
      fill(narrow(call.v, 0, {spoiled, spoiled + 1}), not_a_number);
      const Result result = run(make, call, backend());
      EXPECT_TRUE(is_all(rows(result, {0, 1}).out, not_a_number)) << summary_of(call);
      EXPECT_TRUE(same_bits(rows(result, {1, queries}), rows(clean, {1, queries})))
          << summary_of(call);
    }
  }
}

TEST_P(Nan, InAValueSurvivesAWeightThatUnderflows) {
  Call call = plain_call(make, {.keys = 130});
  const MutableTensorView bias = make.filled(DType::f32, {1, 130}, 0);
  set(bias, {0, 129}, 1e4);
  call.options.bias = {bias};
  fill(narrow(call.v, 0, {0, 1}), not_a_number);
  EXPECT_TRUE(is_all(run(make, call, backend()).out, not_a_number));
}

TEST_P(Nan, InABiasOrASinkReachesItsRow) {
  Call call = plain_call(make, {.keys = 70});
  const MutableTensorView bias = make.filled(DType::bf16, {1, 70}, 0);
  set(bias, {0, 3}, not_a_number);
  for (const Options& options :
       {Options{.bias = {bias}}, Options{.sinks = make.filled(DType::f32, {1}, not_a_number)}}) {
    call.options = options;
    EXPECT_TRUE(is_nan(run(make, call, backend()))) << summary_of(call);
  }
}

TEST_P(Nan, InTheBiasOfAHiddenPairChangesNothing) {
  Call call = plain_call(make, {.queries = 70, .keys = 70});
  call.options.causal = true;
  const Result clean = run(make, call, backend());
  call.options.bias = {make.array(DType::f32, {70, 70}, [](const Dims& at) {
    return at[1] <= at[0] ? 0 : at[1] % 2 == 0 ? not_a_number : infinity;
  })};
  EXPECT_TRUE(same_bits(run(make, call, backend()), clean));
}

RAPT_TEST_ON_EACH_BACKEND(LargeNumbers);

TEST_P(LargeNumbers, LeaveNoResidueWhenTheMaximumIsSubtracted) {
  const MutableTensorView x = make.filled(DType::bf16, {1, 1, 64}, 133120);
  EXPECT_TRUE(is_all(run(make, {x, x, x}, backend()).out, 133120));
}

TEST_P(LargeNumbers, AsScoresPickOneValueExactly) {
  for (const double size : {1e3, 1e10, 3e38}) {
    for (const Index best : {0, 70, 129}) {
      const Call call = plain_call(make, {.keys = 130, .head = {1, 16}});
      fill(call.q, size);
      fill(call.k, -1);
      set(call.k, {best, 0, 0}, 1);
      const Result result = run(make, call, backend());
      EXPECT_TRUE(same_bits(result.out, narrow(call.v, 0, {best, best + 1}))) << size;
      EXPECT_TRUE(same_bits(result.lse, call.q)) << size;
    }
  }
}

/// Some processors sum unscaled pairs of bfloat16.
TEST_P(LargeNumbers, AsProductsMayOverflowUnlessTheirScoresDo) {
  const Call call = plain_call(make, {.queries = 20, .keys = 3, .head = {64, 2}}, DType::bf16);
  fill(call.q, 4e18);
  fill(call.k, 4e18);
  fill(call.v, 3);
  EXPECT_TRUE(is_all(run(make, call, backend()).out, 3));
}

TEST_P(LargeNumbers, AsScoresAreTamedByASoftcap) {
  Call call = plain_call(make, {.keys = 1, .head = {1, 16}});
  fill(call.q, 1e19);
  fill(call.k, -1e19);
  call.options.softcap = 0.125;
  EXPECT_TRUE(is_all(run(make, call, backend()).lse, -0.125));
}

TEST_P(LargeNumbers, TheLowestFloatIsABiasLikeAnyOther) {
  Call call = plain_call(make, {.keys = 128});
  call.v = make.array(DType::f32, {128, 1, 1}, [](const Dims& at) { return at[0]; });
  call.options.bias = {make.filled(DType::f32, {1, 128}, lowest_float)};
  const Result result = run(make, call, backend());
  EXPECT_TRUE(is_all(result.out, 63.5));
  EXPECT_TRUE(is_all(result.lse, lowest_float));
}

TEST_P(LargeNumbers, FirstTilesThatABiasSilencesLeaveNoTrace) {
  Call call = plain_call(make, {.queries = 3, .keys = 160});
  const Expectation expected(
      {call.q, narrow(call.k, 0, {128, 160}), narrow(call.v, 0, {128, 160})});
  for (const double silence : {lowest_float, -infinity}) {
    call.options.bias = {make.array(DType::f32, {1, 160},
                                    [=](const Dims& at) { return at[1] < 128 ? silence : 0; })};
    EXPECT_TRUE(expected.admits(run(make, call, backend()))) << silence;
  }
}

TEST_P(LargeNumbers, Float16IsSummedInFloat32) {
  const Call call{.q = make.filled(DType::f16, {1, 1, 16}, 0),
                  .k = make.normal(DType::f16, {4096, 1, 16}),
                  .v = make.filled(DType::f16, {4096, 1, 16}, 100)};
  EXPECT_TRUE(is_all(run(make, call, backend()).out, 100));
}

TEST_P(LargeNumbers, AsOffsetsDoNotWrap) {
  Call near = plain_call(make, {.batch = {2}, .queries = 2, .keys = 2, .heads = {2, 2}});
  near.options.mask = make.of(DType::boolean, {2, 2}, {0, 1, 1, 1});
  const Result expected = run(make, near, backend());

  // Only the pages that are written take up memory.
  constexpr Index far_bytes = Index{1} << 32;
  constexpr Index slot_bytes = 4096;
  const Pages pages(far_bytes + 8 * slot_bytes);
  for (int axis = 0; axis < 3; ++axis) {
    std::byte* slot = pages.bytes().data();
    const auto spread = [&](const TensorView& array) {
      MutableTensorView far(slot += slot_bytes, array.dtype, array.shape, array.strides);
      far.strides[axis % array.rank()] = far_bytes / size_of(array.dtype);
      for_each_index(array.shape, [&](const Dims& at) { set(far, at, get(array, at)); });
      return far;
    };
    const Call call{spread(near.q), spread(near.k), spread(near.v),
                    Options{.mask = spread(present(near.mask_array()))}};
    const Result poisoned = outputs_for(make, near);
    const Result result{spread(poisoned.out), spread(poisoned.lse)};
    run_into(result, call, backend());
    EXPECT_TRUE(same_bits(result, expected)) << "axis " << axis;
  }
}

}  // namespace
}  // namespace rapt::test
