// Attention over caches, and the decode loop that mostly serves it.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "support/accuracy.hpp"
#include "support/allocations.hpp"
#include "support/cached_call.hpp"
#include "support/fixtures.hpp"
#include "support/formats.hpp"
#include "support/gradients.hpp"
#include "support/random_call.hpp"
#include "support/slice.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

Result tokens_of(const Result& result, Range tokens) {
  return {narrow(result.out, 0, tokens), narrow(result.lse, 1, tokens)};
}

/// Some queries of a packed call against some of its keys, as the only sequence.
Call part_of(Factory& make, Call call, Range queries, Range keys) {
  call.q = narrow(call.q, 0, queries);
  call.k = narrow(call.k, 0, keys);
  call.v = narrow(call.v, 0, keys);
  call.offsets = {make.of(DType::i32, {2}, {0, static_cast<double>(queries.size())}),
                  make.of(DType::i32, {2}, {0, static_cast<double>(keys.size())})};
  return call;
}

struct RandomCaches : testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomCaches, testing::Range(0, 4));

TEST_P(RandomCaches, AgreeWithThePlainCall) {
  for (int seed = GetParam(); seed < 160; seed += 4) {
    if (!is_in_slice(seed)) continue;
    Factory make(seed);
    const CachedCall cached = random_cached_call(make);
    ASSERT_TRUE(is_accurate_everywhere(make, cached))
        << "seed " << seed << ": " << summary_of(cached.call);
  }
}

TEST(Caches, TakeEveryOptionAtOnce) {
  for (const DType stored : {DType::f32, DType::i8, DType::f8_e4m3}) {
    Factory make(static_cast<int>(stored));
    Call call = ragged_call(make, {{1, 70}, {12, 67}, {3, 3}}, {4, 2}, {20, 9}, DType::f32, stored);
    add_random_options(make, call, 1);
    call.options.q_start = std::monostate();
    call.options.window = {.left = 50};
    add_random_functions(make, call, 1);
    call.options.dropout = 0.25;
    call.options.seed = 5;
    CachedCall cached(make, call, {.page_size = 5});
    cached.cache.new_token_mask = tree_mask(make, {3, 4, 12, 12});
    EXPECT_TRUE(is_accurate_everywhere(make, cached)) << summary_of(call);
  }
}

TEST(Caches, TakeATreeOfNewTokensAcrossTiles) {
  Factory make;
  CachedCall cached(make, ragged_call(make, {{70, 130}, {4, 66}}, {1, 1}, {8, 8}), {16});
  cached.cache.new_token_mask = tree_mask(make, {70, 70});
  EXPECT_TRUE(is_accurate_everywhere(make, cached));
}

TEST(Caches, TakeValuesThatAreChannelsOfTheKeys) {
  for (const auto& [heads, stored] : {std::pair(4, DType::f8_e4m3), std::pair(16, DType::bf16)}) {
    Factory make;
    Call call = ragged_call(make, {{1, 66}, {1, 3}}, {heads, 1}, {576, 1}, DType::bf16, stored);
    call.v = narrow(call.k, -1, {0, 512});
    CachedCall cached(make, call, {.page_size = 16});
    cached.v_cache = narrow(cached.k_cache, -1, {0, 512});
    cached.has_batch_axis = true;
    EXPECT_TRUE(is_accurate_everywhere(make, cached)) << heads << " heads";
  }
}

TEST(Caches, MayHaveNoSequencesKeysOrHeads) {
  Factory make;
  for (const Index page_size : {0, 4}) {
    Call none = ragged_call(make, {}, {2, 1}, {4, 4});
    none.q = make.normal(DType::f32, {3, 2, 4});
    for (const Call& call : {none, ragged_call(make, {{2, 0}, {0, 0}}, {2, 1}, {4, 4}),
                             ragged_call(make, {{2, 3}}, {0, 0}, {4, 4})}) {
      EXPECT_TRUE(is_accurate_everywhere(make, CachedCall(make, call, {page_size})));
    }
  }
}

TEST(DecodeLoop, ServesEachCountOfRowsInEachType) {
  Factory make;
  const std::vector<Lengths> sequences = {{1, 66}, {2, 5}, {3, 64}, {4, 9}, {5, 65},
                                          {6, 6},  {7, 9}, {8, 63}, {9, 9}};
  for (const DType stored : {DType::f32, DType::f16, DType::bf16, DType::i8, DType::f8_e4m3}) {
    Call call = ragged_call(make, sequences, {1, 1}, {35, 83}, DType::f32, stored);
    call.options.causal = true;
    EXPECT_TRUE(is_accurate_everywhere(make, CachedCall(make, call, {16}))) << name_of(stored);
  }
}

/// Splits have 1,024 keys for each 32 rows. Some of these end just before one, and some just after.
Call split_call(Factory& make, DType dtype = DType::f32) {
  return ragged_call(make, {{1, 2049}, {2, 1025}, {1, 1024}, {5, 1027}}, {4, 2}, {5, 3}, dtype);
}

TEST(DecodeSplits, AreMergedWithSinksCountedOnce) {
  Factory make;
  for (const DType dtype : {DType::f32, DType::f64}) {
    Call call = split_call(make, dtype);
    call.options = {.causal = true, .sinks = make.of(DType::f32, {4}, {8, 0, -infinity, 6})};
    EXPECT_TRUE(is_accurate_everywhere(make, CachedCall(make, call, {48})));
  }
}

TEST(DecodeSplits, MayBeHiddenInPartOrWhole) {
  Factory make;
  Call call = split_call(make);
  call.options = {.window = {.left = 30}, .dropout = 0.5, .seed = 1};
  EXPECT_TRUE(is_accurate_everywhere(make, CachedCall(make, call, {})));
  const auto first_and_last = [](const Dims& at) { return at[0] != 1 && at[1] % 2048 == 0; };
  call.options = {.key_mask = make.array(DType::boolean, {4, 2049}, first_and_last)};
  EXPECT_TRUE(is_accurate_everywhere(make, CachedCall(make, call, {})));
}

TEST(DecodeSplits, ServeUpTo128Rows) {
  Factory make;
  for (const auto& [rows, keys] : {Lengths{33, 2060}, Lengths{128, 4110}}) {
    Call call = ragged_call(make, {{1, keys}}, {rows, 1}, {4, 4});
    call.options = {.window = {.left = 40}, .sinks = make.normal(DType::f32, {rows})};
    EXPECT_TRUE(is_accurate_everywhere(make, CachedCall(make, call, {100}))) << rows << " rows";
  }
}

TEST(DecodeGradients, AgreeWithTheReferenceAcrossSplits) {
  Factory make;
  Call call = plain_call(make, {.queries = 2, .keys = 1030, .heads = {2, 1}, .head = {5, 3}});
  call.options = {.causal = true, .sinks = make.normal(DType::f32, {2})};
  EXPECT_TRUE(is_accurate_everywhere(make, call, all_gradients(make, call)));
}

RAPT_TEST_ON_EACH_BACKEND(Decoding);

TEST_P(Decoding, ReadsEveryFloat8AndInt8Exactly) {
  const auto patterns = [](const Dims& at) { return at[2]; };
  for (const DType stored : {DType::f8_e4m3, DType::i8}) {
    for (const Index rows : {1, 9}) {
      Call call = ragged_call(make, {{rows, 1}}, {1, 1}, {4, 256}, DType::f32, stored);
      call.v = make.array(DType::u8, {1, 1, 256}, patterns);
      call.v.dtype = stored;
      CachedCall cached(make, call, {});
      cached.cache.v_scale = 0.5;
      const TensorView out = cached.run(make, backend()).out;
      for (Index c = 0; c < 256; ++c) {
        const auto pattern = static_cast<int>(c);
        const double value =
            stored == DType::i8 ? (pattern + 128) % 256 - 128 : float8_value(pattern);
        ASSERT_TRUE(is_all(narrow(out, -1, {c, c + 1}), value / 2)) << name_of(stored) << " " << c;
      }
    }
  }
}

TEST_P(Decoding, OneTokenAtATimeAgreesWithPrefillAndStaysInsideItsArrays) {
  constexpr Index tokens = 300;
  Call whole = plain_call(make, {.queries = tokens, .keys = tokens, .head = {7, 5}});
  whole.options.causal = true;
  static const Expectation expected(whole);  // Each back end draws the same numbers.

  // Each step's keys end at an inaccessible page.
  const Pages k_memory(tokens * 7 * sizeof(float));
  const Pages v_memory(tokens * 5 * sizeof(float));
  const auto at_end = [](const Pages& memory, const TensorView& all, Index count) {
    const Index channels = all.shape[2];
    float* const first =
        reinterpret_cast<float*>(std::to_address(memory.bytes().end())) - count * channels;
    std::copy_n(static_cast<const float*>(all.data), count * channels, first);
    return TensorView(first, {1, count, 1, channels});
  };
  const Result result = outputs_for(make, whole);
  for (Index length = 1; length <= tokens; ++length) {
    const Result row = tokens_of(result, {length - 1, length});
    const std::array<Index, 2> offsets{0, 1};
    attention_cached(narrow(whole.q, 0, {length - 1, length}), at_end(k_memory, whole.k, length),
                     at_end(v_memory, whole.v, length), {&length, {1}}, row.out,
                     {.cu_seqlens_q = TensorView(offsets.data(), {2})},
                     {.causal = true, .lse = row.lse, .backend = backend()});
  }
  EXPECT_TRUE(expected.admits(result));
}

TEST_P(Decoding, IgnoresNanInTheUnusedTailOfACache) {
  const Call call = ragged_call(make, {{1, 1}, {1, 3}}, {1, 1}, {64, 64}, DType::f16);
  for (const MutableTensorView& array : {call.q, call.k, call.v}) fill(array, 0.5);
  for (const Index page_size : {0, 2}) {
    EXPECT_TRUE(is_all(CachedCall(make, call, {page_size}).run(make, backend()).out, 0.5));
  }
}

TEST_P(Decoding, IgnoresNanInHiddenKeysAndKeepsItFromSeenOnes) {
  const auto is_seen = [](const Dims& at) { return at[1] % 3 != 0; };
  const auto as_bias = [&](const Dims& at) { return is_seen(at) ? 0 : -infinity; };
  for (const Options& options :
       {Options{.key_mask = make.array(DType::boolean, {1, 1100}, is_seen)},
        Options{.mask = make.array(DType::boolean, {1, 1100}, is_seen)},
        Options{.bias = {make.array(DType::f32, {1, 1100}, as_bias)}}}) {
    Call call = ragged_call(make, {{2, 1100}}, {1, 1}, {3, 3});
    call.options = options;
    const auto result = [&] { return CachedCall(make, call, {64}).run(make, backend()); };
    const Result clean = result();
    for (const Index j : {0, 63, 1023, 1098}) {
      fill(narrow(call.k, 0, {j, j + 1}), not_a_number);
      fill(narrow(call.v, 0, {j, j + 1}), not_a_number);
    }
    EXPECT_TRUE(same_bits(result(), clean));
    fill(narrow(call.k, 0, {1024, 1100}), not_a_number);  // All of the second split.
    EXPECT_TRUE(is_all(result().out, not_a_number));
  }
}

TEST_P(Decoding, SumsALongFloat16CacheInFloat32) {
  const Call call = ragged_call(make, {{1, 4096}}, {1, 1}, {1, 16}, DType::f16);
  fill(call.q, 0);
  fill(call.v, 100);
  EXPECT_TRUE(is_all(CachedCall(make, call, {}).run(make, backend()).out, 100));
}

TEST_P(Decoding, GivesTheWholeGradientToOneKeyAtHugeScores) {
  // Unless both passes round a score alike, its weight here is e to the power of thousands.
  for (const Index rows : {1, 2, 3, 8}) {
    Call call = plain_call(make, {.queries = rows, .keys = 70, .head = {37, 1}});
    call.options.scale = 1e10;
    Gradients asked = all_gradients(make, call);
    asked.out = make.filled(DType::f32, call.out_shape(), 1);
    double total = 0;
    for (const double x : values_of(present(differentiate(make, call, asked, backend()).v))) {
      EXPECT_EQ(x, std::round(x));
      total += x;
    }
    EXPECT_EQ(total, rows);
  }
}

/// The lanes beside a few rows hold other scores, whose weights may be anything.
TEST_P(Decoding, KeepsGradientsFiniteBesideLowScoresAndAHiddenNan) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const Index rows : {1, 2, 3, 5, 8}) {
      Call call = plain_call(make, {.queries = rows, .keys = 9}, dtype);
      fill(call.q, 6);
      fill(call.k, -6);
      fill(narrow(call.k, 0, {4, 5}), not_a_number);
      call.options.key_mask =
          make.array(DType::boolean, {9}, [](const Dims& at) { return at[0] != 4; });
      const Gradients got = differentiate(make, call, all_gradients(make, call), backend());
      for (const auto& gradient : {got.q, got.k, got.v}) {
        for (const double x : values_of(present(gradient))) ASSERT_TRUE(std::isfinite(x)) << rows;
      }
    }
  }
}

TEST_P(Decoding, HasTheSameBitsForAnyThreadsPagesAndBatchMates) {
  Call call = ragged_call(make, {{1, 2100}, {9, 70}, {2, 130}}, {4, 2}, {9, 5}, DType::bf16);
  call.options = {.causal = true, .sinks = make.normal(DType::f32, {4})};
  call.out_type = DType::f32;
  const Result expected = run(make, call, backend());
  int threads = 0;
  for (const Storage storage : {Storage{0, Order::head_major}, Storage{1, Order::token_major},
                                Storage{37, Order::tangled}}) {
    const Result result = outputs_for(make, call);
    const Plan plan = CachedCall(make, call, storage).plan_into(result, backend(), threads += 2);
    plan.run(make.poisoned_bytes(plan.workspace_bytes()));
    EXPECT_TRUE(same_bits(result, expected)) << "pages of " << storage.page_size;
  }
  for (const Member& member : members_of(call)) {
    const CachedCall alone(make, part_of(make, call, member.queries, member.keys), {64});
    EXPECT_TRUE(same_bits(alone.run(make, backend()), tokens_of(expected, member.queries)));
  }
}

TEST_P(Decoding, PlansReadTheTokenScalesThatAreBoundWhenTheyRun) {
  const Call call = ragged_call(make, {{1, 300}, {30, 70}}, {2, 2}, {4, 4}, DType::f32, DType::i8);
  CachedCall cached(make, call, {8});
  const MutableTensorView first = make.copy(cached.token_scales(make), DType::f32);
  const MutableTensorView second = make.copy(cached.token_scales(make), DType::f32);
  cached.cache.k_scale = cached.cache.v_scale = first;
  const Result result = outputs_for(make, call);
  Plan plan = cached.plan_into(result, backend(), 1);
  plan.bind({.v_scale = second});
  fill(first, 0.02);
  plan.run(make.poisoned_bytes(plan.workspace_bytes()));
  cached.cache.v_scale = second;
  EXPECT_TRUE(same_bits(result, cached.run(make, backend())));
}

TEST_P(Decoding, PlansMoveToTheNextLayerWithoutAllocating) {
  const Call call = ragged_call(make, {{1, 1030}, {3, 9}}, {2, 2}, {4, 4}, DType::f32, DType::i8);
  CachedCall first(make, call, {8});
  first.cache.new_token_mask = tree_mask(make, {3, 3});
  CachedCall next = first;
  next.k_cache = first.v_cache;
  next.v_cache = first.k_cache;
  next.cache.k_scale = TensorView(make.of(DType::f16, {2}, {0.02, 0.005}));
  next.cache.v_scale = 3.0;
  MutableTensorView flat = make.filled(DType::boolean, {64}, 1);
  flat = {narrow(flat, 0, {32, 33}).data,
          flat.dtype,
          {3, 3},
          present(first.cache.new_token_mask).strides};
  next.cache.new_token_mask = flat;
  const Result expected = next.run(make, backend());

  const Result result = outputs_for(make, call);
  Plan plan = first.plan_into(result, backend(), 1);
  fill(first.lengths, 9999);
  const std::span<std::byte> workspace = make.poisoned_bytes(plan.workspace_bytes());
  const Arrays arrays{.k = next.k_cache,
                      .v = next.v_cache,
                      .k_scale = next.cache.k_scale,
                      .v_scale = next.cache.v_scale,
                      .new_token_mask = flat};
  EXPECT_EQ(allocations_in([&] { plan.bind(arrays); }), 0);
  EXPECT_TRUE(throws<ArgumentError>(
      "v_scale is 0", [&] { plan.bind({.k = first.k_cache, .k_scale = 1.0, .v_scale = 0.0}); }));
  EXPECT_TRUE(
      throws<ArgumentError>("as planned", [&] { plan.bind({.out = result.lse, .k_scale = 1.0}); }));
  EXPECT_EQ(allocations_in([&] { plan.run(workspace); }), 0);
  EXPECT_TRUE(same_bits(result, expected));
}

}  // namespace
}  // namespace rapt::test
