// Sequences with few rows: how their keys are split, what that costs, and that no bit shows it.
#include <cmath>

#include "base/text.hpp"
#include "on_gpu.hpp"
#include "portable/splits.hpp"
#include "support/accuracy.hpp"
#include "support/formats.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using gpu::Splits;

std::size_t workspace_of(Factory& make, const CachedCall& cached, const std::string& backend) {
  OnGpu gpu;
  return gpu(cached).plan_into(gpu(outputs_for(make, cached.call)), backend, 1).workspace_bytes();
}

TEST(Splits, CoverTheKeysInWholeTilesWithinTheirLimit) {
  Random random(1);
  for (int n = 0; n < 20'000; ++n) {
    const auto draw = [&](int bits) {
      return static_cast<int>(random.between(1, Index{1} << random.between(0, bits)));
    };
    const int rows = draw(12);
    const int heads = draw(9);
    const int keys = draw(29);
    SCOPED_TRACE(text(rows, " rows, ", heads, " heads, ", keys, " keys"));
    const Splits splits = Splits::of(rows, heads, keys);
    ASSERT_EQ(splits.keys % gpu::widest_tile, 0);
    ASSERT_LE(splits.keys, gpu::longest_sum);
    ASSERT_EQ((keys - 1) / splits.keys + 1, splits.count);
    // The host sizes the workspace by these two.
    ASSERT_LE(splits.count,
              Splits::limit(rows, heads, static_cast<int>(random.between(keys, gpu::max_count))));
    ASSERT_LE(splits.count, std::max(keys / Splits::least_keys(rows, heads), 1));
  }
}

TEST(Splits, GiveOneLongSequenceAWorkItemForEachMultiprocessorOfAnH100) {
  for (const int heads : {1, 2, 8, 32}) {
    for (const int group : {1, 4, 7, 8, 32, 71, 128}) {
      for (int queries = 1; queries <= 16; ++queries) {
        const int rows = queries * group;
        ASSERT_TRUE(Splits::is_decoding(queries, rows));
        const int row_blocks = (rows - 1) / Splits::wide_rows + 1;
        ASSERT_GE(Splits::of(rows, heads, 65'536).count * row_blocks * heads, 132)
            << queries << " queries of " << heads * group << ":" << heads << " heads";
      }
    }
  }
}

RAPT_TEST_ON_EACH_GPU_BACKEND(Decoding);

TEST_P(Decoding, IsAccurateWithTheMostSplits) {
  Call call = plain({.keys = 33'000, .head = {8, 8}});
  call.options.sinks = make.normal(DType::f32, {1});
  EXPECT_TRUE(is_accurate_on_gpu(make, call, {}, backend()));
}

TEST_P(Decoding, IsAccurateAtEachCountOfStrips) {
  for (const Index rows : {16, 17, 48, 64, 65}) {
    Call call = plain({.queries = rows, .keys = 1100, .head = {8, 8}});
    call.options.causal = true;
    EXPECT_TRUE(is_accurate_on_gpu(make, call, {}, backend())) << rows;
  }
}

/// There are more sequences than the schedule has threads, and more work items than blocks.
TEST_P(Decoding, HasTheSameBitsWhenABlockTakesSeveralSplits) {
  std::vector<Lengths> sequences(1100, {1, 0});
  sequences.back().keys = 1900;
  const Call packed = ragged(sequences, {1, 1});
  const Result together = run_on_gpu(make, CachedCall(make, packed, {64}), backend());
  const Result apart = run_on_gpu(make, alone(packed, members_of(packed).back()), backend());
  EXPECT_TRUE(same_bits(apart, rows_of(together, {1099, 1100})));
}

TEST_P(Decoding, IsAccurateWhenManyHeadsMakeMoreRowsThanABlockHas) {
  for (const auto& [queries, heads] : {std::pair<Index, Heads>{16, {9, 1}}, {2, {70, 2}}}) {
    Call call = plain({.queries = queries, .keys = 1200, .heads = heads, .head = {8, 8}});
    call.options = {.causal = true, .sinks = make.normal(DType::f32, {heads.query})};
    EXPECT_TRUE(is_accurate_on_gpu(make, call, {}, backend())) << queries;
  }
}

/// The workspace has room for the splits of sequences that are as long as the pool. These go round
/// it, so the first has a block for each split, and the others find no room.
TEST_P(Decoding, HasTheSameBitsWhenSharedPagesLeaveNoRoomForStates) {
  constexpr Index pages = 5;
  constexpr Index pool_keys = 64 * pages;
  // A cache of bytes leaves the warps the least shared memory to merge in.
  for (const DType stored : {dtype(), DType::i8}) {
    Call packed = ragged_call(make, {{1, 2 * pool_keys}, {20, 4 * pool_keys}, {16, 5 * pool_keys}},
                              {1, 1}, {16, 16}, dtype(), stored);
    packed.options.sinks = make.normal(DType::f32, {1});
    for (const MutableTensorView& array : {packed.k, packed.v}) {
      for_each_index(array.shape, [&](const Dims& at) {
        set(array, at, get(array, {at[0] % pool_keys, at[1], at[2]}));
      });
    }
    const auto with_pool = [&](Index size) {
      CachedCall cached(make, packed, {64});
      const auto pool_of = [&](const TensorView& tokens) {
        return make.array(stored, {size, 64, 1, 16}, [&](const Dims& at) {
          return get(tokens, {at[0] % pages * 64 + at[1], 0, at[3]});
        });
      };
      cached.k_cache = pool_of(packed.k);
      cached.v_cache = pool_of(packed.v);
      cached.cache.page_table =
          make.array(DType::i32, {3, 25}, [&](const Dims& at) { return at[1] % pages; });
      return cached;
    };
    const CachedCall tight = with_pool(pages);
    const CachedCall roomy = with_pool(11 * pages);
    const auto bytes_for = [](int rows, int keys) {
      return sizeof(float) * Splits::state_size(16) * rows * Splits::of(rows, 1, keys).count;
    };
    ASSERT_LT(workspace_of(make, tight, backend()), bytes_for(16, 5 * pool_keys));
    ASSERT_GT(workspace_of(make, roomy, backend()), 2 * bytes_for(20, 4 * pool_keys));
    EXPECT_TRUE(same_bits(run_on_gpu(make, tight, backend()), run_on_gpu(make, roomy, backend())));
  }
}

TEST_P(Decoding, HasAWorkspaceThatIgnoresTheWidthOfThePageTable) {
  const Call call = ragged({{1, 600}, {2, 40}});
  CachedCall cached(make, call, {16});
  const auto workspace_with = [&](Index width) {
    cached.cache.page_table = make.filled(DType::i32, {2, width}, 0);
    return workspace_of(make, cached, backend());
  };
  EXPECT_EQ(workspace_with(38), workspace_with(20'000));
  EXPECT_LT(workspace_with(38), 64 * cached.k_cache.shape[0] * 16);
}

/// Each sequence has one key, whose weight is 1. So its output is its value, and its lse is the
/// channel of its key that q picks. The A100 has no instruction to widen float8.
TEST(ByteCaches, WidenEveryNumberExactly) {
  using enum DType;
  for (const auto& [card, q_type, stored] : {std::tuple(Card::h100, bf16, f8_e4m3),
                                             {Card::a100, bf16, f8_e4m3},
                                             {Card::a100, f16, i8}}) {
    Factory make;
    const Call call =
        ragged_call(make, std::vector<Lengths>(256, {1, 1}), {1, 1}, {8, 8}, q_type, stored);
    for (Index n = 0; n < Index{256} * 8; ++n) {
      const Dims at{n / 8, 0, n % 8};
      const bool is_picked = n % 8 == n / 8 % 8;
      set(call.q, at, is_picked ? 1 : 0);
      static_cast<std::uint8_t*>(call.k.data)[n] = is_picked ? n / 8 : 0;
      static_cast<std::uint8_t*>(call.v.data)[n] = n / 8 + 32 * (n % 8);
    }
    CachedCall cached(make, call, {});
    cached.has_batch_axis = true;
    cached.call.options.scale = 1.0;
    cached.cache.k_scale = cached.cache.v_scale = 1.0;
    const Result result = run_on_gpu(make, cached, sm80, card);
    const auto number = [](const TensorView& array, const Dims& at) {
      const double stored_as = get(array, at);
      return array.dtype == f8_e4m3 ? float8_value(static_cast<int>(stored_as)) : stored_as;
    };
    for_each_index(call.v.shape, [&](const Dims& at) {
      const double key = number(call.k, {at[0], 0, at[0] % 8});
      const double value = std::isnan(key) ? key : number(call.v, at);
      const double lse = get(result.lse, {0, at[0]});
      EXPECT_TRUE(std::isnan(key) ? std::isnan(lse)
                                  : std::abs(lse - key) <= 0x1p-22 * std::abs(key))
          << key << " " << lse;
      const double out = get(result.out, at);
      EXPECT_TRUE(std::isnan(value) ? std::isnan(out) : out == value) << value << " " << out;
    });
  }
}

}  // namespace
}  // namespace rapt::test
