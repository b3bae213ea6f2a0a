// Writes to caches, and bad input to the calls that write and read them.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <utility>

#include "core/argument.hpp"
#include "cpu/backends.hpp"
#include "support/accuracy.hpp"
#include "support/cache_writes.hpp"
#include "support/fixtures.hpp"
#include "support/formats.hpp"
#include "support/hosts.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

TEST(Float8, WidensExactlyRoundsToNearestEvenAndSaturates) {
  const auto through = [](float x) { return static_cast<float>(Float8E4M3::from(x)); };
  for (int pattern = 0; pattern < 256; ++pattern) {
    const Float8E4M3 x{static_cast<std::uint8_t>(pattern)};
    EXPECT_EQ(Float8E4M3::from(static_cast<float>(x)).bits, pattern);
    EXPECT_EQ(std::isnan(static_cast<float>(x)), pattern % 128 == 127);
    if (pattern % 128 >= 126) continue;
    EXPECT_EQ(static_cast<float>(x), float8_value(pattern));
    const auto tie = static_cast<float>((float8_value(pattern) + float8_value(pattern + 1)) / 2);
    EXPECT_EQ(through(std::nextafter(tie, 0.0F)), float8_value(pattern));
    EXPECT_EQ(through(tie), float8_value(pattern + pattern % 2));
    EXPECT_EQ(through(std::nextafter(tie, 2 * tie)), float8_value(pattern + 1));
  }
  for (const double x : {448.0, 465.0, 1e30, infinity}) {
    EXPECT_EQ(through(static_cast<float>(x)), 448);
    EXPECT_EQ(through(static_cast<float>(-x)), -448);
  }
}

TEST(CacheWrites, PutEachTokenInItsSlotInAnyTypeAndLayout) {
  for (int seed = 0; seed < 120; ++seed) {
    Factory make(seed);
    ASSERT_TRUE(random_write_is_exact(make)) << "seed " << seed;
  }
}

TEST(CacheWrites, RoundAndSaturateInt8AndCopyItAsItIs) {
  Factory make;
  const TensorView k = make.of(DType::f32, {1, 1, 9}, {1, 3, -5, 1.01, 255, -257, 3e38, -3e38, 0});
  const TensorView v = make.of(DType::i8, {1, 1, 2}, {-128, 7});
  const MutableTensorView k_cache = make.poisoned(DType::i8, {1, 1, 1, 9});
  const MutableTensorView v_cache = make.poisoned(DType::i8, {1, 1, 1, 2});
  write_cache(k_cache, v_cache, k, v, make.of(DType::i32, {1}, {0}),
              {.k_scale = 2.0, .v_scale = 2.0});
  EXPECT_EQ(values_of(k_cache), (std::vector<double>{0, 2, -2, 1, 127, -128, 127, -128, 0}));
  EXPECT_EQ(values_of(v_cache), values_of(v));
}

/// Every bfloat16, which includes each tie of the 8-bit types, and then its float32 neighbours.
TEST(CacheWrites, HaveTheSameBitsOnEveryInstructionSet) {
  constexpr int channels = 1021;
  constexpr Index heads = 193;
  std::vector<std::uint32_t> numbers(heads * channels);
  for (std::uint32_t n = 0; n < numbers.size(); ++n) numbers[n] = (n / 3 << 16) + n % 3 - 1;
  const auto written = [&](const cpu::Kernels& kernels, DType stored, bool finds_scales) {
    const Index row = Index{channels + 1} * 4;
    std::vector<std::byte> cache(heads * row);
    const MutableSlice scales{cache.data() + (row - 4), DType::f32, row, 0, 0};
    kernels.write({{reinterpret_cast<const std::byte*>(numbers.data()), DType::f32, row - 4, 0, 4},
                   {cache.data(), stored, row, 0, size_of(stored)},
                   heads,
                   channels,
                   nullptr,
                   finds_scales ? scales : MutableSlice{}});
    return cache;
  };
  std::vector<const cpu::Kernels*> all{&cpu::widest_kernels(DType::f32)};
#if defined(__x86_64__)
  if (std::ranges::count(cpu_backends(), "cpu-avx2") > 0) all.push_back(&cpu::avx2::kernels);
#endif
  for (const cpu::Kernels* kernels : all) {
    for (const DType stored : {DType::f16, DType::bf16, DType::i8, DType::f8_e4m3}) {
      for (int finds = 0; finds < (size_of(stored) == 1 ? 2 : 1); ++finds) {
        EXPECT_TRUE(written(*kernels, stored, finds == 1) ==
                    written(cpu::generic::kernels, stored, finds == 1))
            << name_of(stored);
      }
    }
  }
  const std::vector<std::byte> float8 = written(*all.front(), DType::f8_e4m3, false);
  for (std::size_t n = 0; n < numbers.size(); ++n) {
    const auto x = std::bit_cast<float>(numbers[n]);
    const auto got = static_cast<int>(float8[n / channels * (channels + 1) * 4 + n % channels]);
    ASSERT_EQ(got, std::isfinite(x) ? Float8E4M3::from(x).bits : 0x7f) << x;
  }
}

TEST(CacheWrites, StoreNothingOnAnyThreadIfOneNumberIsRefused) {
  Factory make;
  const TensorView k = make.normal(DType::f32, {1, 61, 1, 1024});
  const MutableTensorView v = make.copy(k, DType::f32);
  const TensorView slots = make.array(DType::i32, {1, 61}, [](const Dims& at) { return at[1]; });
  const auto refuses = [&](DType stored, double value, const WriteOptions& options) {
    set(v, {0, 60, 0, 511}, value);
    const MutableTensorView both = make.poisoned(stored, {2, 61, 1, 1024});
    EXPECT_TRUE(throws<ArgumentError>("(token, head, channel) = (60, 0, 511)", [&] {
      perform(SerialHost{3}, describe_write(narrow(both, 0, {0, 1}), narrow(both, 0, {1, 2}), k, v,
                                            slots, options));
    }));
    EXPECT_TRUE(is_untouched(both));
  };
  for (const double value : {infinity, -infinity, not_a_number}) {
    refuses(DType::i8, value, {.k_scale = 1.0, .v_scale = 1.0});
  }
  refuses(DType::f8_e4m3, -464.5, {.k_scale = 1.0});
}

TEST(CacheWrites, AreSharedAmongThreads) {
  Factory make;
  const TensorView k = make.normal(DType::f32, {1, 61, 1, 1024});
  const MutableTensorView both = make.poisoned(DType::bf16, {2, 61, 1, 1024});
  const TensorView slots = make.array(DType::i32, {1, 61}, [](const Dims& at) { return at[1]; });
  int tasks = 0;
  perform(SerialHost{3, {}, &tasks},
          describe_write(narrow(both, 0, {0, 1}), narrow(both, 0, {1, 2}), k, k, slots, {}));
  EXPECT_EQ(tasks, 3);
  EXPECT_TRUE(same_bits(narrow(both, 0, {1, 2}), make.copy(k, DType::bf16)));
}

TEST(CacheWrites, AndReadsReachPastFourGigabytes) {
  constexpr Index row = Index{1} << 30;
  std::unique_ptr<Pages> memory;
  try {
    memory = std::make_unique<Pages>((4 * row + 64) * sizeof(Float16));
  } catch (const std::exception&) {
    GTEST_SKIP() << "8 GiB of address space were refused";
  }
  Factory make;
  const MutableTensorView cache(memory->bytes().data(), DType::f16, {5, 4, 1, 16},
                                {row, 16, 16, 1});
  const TensorView k = make.filled(DType::f16, {1, 3, 1, 16}, 2);
  write_cache(cache, cache, k, k, make.of(DType::i32, {1, 3}, {16, 17, 18}));
  EXPECT_TRUE(is_all(narrow(narrow(cache, 0, {4, 5}), 1, {0, 3}), 2));
  EXPECT_TRUE(is_all(narrow(cache, 0, {0, 4}), 0));
  for (const std::string& backend : cpu_backends()) {
    const MutableTensorView out = make.poisoned(DType::f16, k.shape);
    attention_cached(k, cache, cache, make.of(DType::i32, {1}, {3}), out,
                     {.page_table = make.of(DType::i32, {1, 1}, {4})}, {.backend = backend});
    EXPECT_TRUE(is_all(out, 2)) << backend;
  }
}

/// Two pages of four slots, and arguments that are good until a test spoils one.
class BadInput : public testing::Test {
 protected:
  void write() const { write_cache(k_cache, v_cache, k, v, slots, options); }
  void read() const { attention_cached(q, k_cache, v_cache, lengths, out, cache, read_options); }

  /// Whether the call fails so, and writes nothing, while `argument` is `bad`.
  template <class Failure = ArgumentError, class Argument>
  testing::AssertionResult refuses(void (BadInput::*call)() const, std::string_view words,
                                   Argument& argument, const std::type_identity_t<Argument>& bad) {
    const Argument good = std::exchange(argument, bad);
    const testing::AssertionResult verdict = throws<Failure>(words, [&] { (this->*call)(); });
    argument = good;
    if (is_untouched(memory) && is_untouched(out)) return verdict;
    return testing::AssertionFailure() << "something was written";
  }
  static constexpr auto writing = &BadInput::write;
  static constexpr auto reading = &BadInput::read;

  TensorView integers(const Dims& shape, const std::vector<double>& values) {
    return make.of(DType::i64, shape, values);
  }

  Factory make;
  const MutableTensorView memory = make.poisoned(DType::f32, {5, 4, 2, 6});
  MutableTensorView k_cache = narrow(memory, 0, {0, 2});
  MutableTensorView v_cache = narrow(memory, 0, {2, 4});
  TensorView k = make.normal(DType::f32, {3, 2, 6});
  TensorView v = make.normal(DType::f32, {3, 2, 6});
  TensorView slots = integers({3}, {5, -1, 0});
  WriteOptions options;

  TensorView q = make.normal(DType::f32, {2, 3, 2, 6});
  TensorView lengths = integers({2}, {4, 3});
  MutableTensorView out = make.poisoned(DType::f32, q.shape);
  CacheOptions cache;
  Options read_options;
};

TEST_F(BadInput, InSlotsLeavesTheCacheAsItWas) {
  EXPECT_TRUE(refuses(writing, "holds 8 for token 2", slots, integers({3}, {0, 1, 8})));
  EXPECT_TRUE(refuses(writing, "holds -2 for token 1", slots, integers({3}, {0, -2, 1})));
  EXPECT_TRUE(refuses(writing, "7 twice, for tokens 0 and 2", slots, integers({3}, {7, 1, 7})));
  EXPECT_TRUE(refuses(writing, "one for each token, (3,)", slots, integers({2}, {0, 1})));
  EXPECT_TRUE(refuses<ArgumentTypeError>(writing, "slots is float32", slots,
                                         make.filled(DType::f32, {3}, 0)));
  slots = integers({3}, {-1, -1, -1});
  write();
  EXPECT_TRUE(is_untouched(memory));
}

TEST_F(BadInput, InArraysLeavesTheCacheAsItWas) {
  EXPECT_TRUE(refuses(writing, "v has 5 channels", v, narrow(v, 2, {0, 5})));
  EXPECT_TRUE(refuses(writing, "v has 2 tokens", v, narrow(v, 0, {0, 2})));
  EXPECT_TRUE(refuses(writing, "v_cache has 1 rows or pages", v_cache, narrow(v_cache, 0, {0, 1})));
  EXPECT_TRUE(refuses(writing, "v_cache has 3 slots", v_cache, narrow(v_cache, 1, {0, 3})));
  EXPECT_TRUE(refuses(writing, "v_cache overlaps k_cache", v_cache, narrow(memory, 0, {1, 3})));
  EXPECT_TRUE(refuses(writing, "v overlaps k_cache", v,
                      TensorView(memory.data, v.dtype, v.shape, v.strides)));
  EXPECT_TRUE(refuses(writing, "may overlap", v_cache,
                      {v_cache.data, DType::f32, v_cache.shape, {0, 12, 6, 1}}));
  EXPECT_TRUE(refuses(writing, "v_scale is -1", options.v_scale, -1.0));
  EXPECT_TRUE(refuses<ArgumentTypeError>(writing, "v is int8", v.dtype, DType::i8));
  EXPECT_TRUE(refuses<ArgumentTypeError>(writing, "v_cache is float16", v_cache.dtype, DType::f16));
  EXPECT_TRUE(refuses(writing, "v is on cuda", v.device, {DeviceKind::cuda}));
  k_cache.dtype = v_cache.dtype = DType::i8;
  EXPECT_TRUE(refuses(writing, "v_scale is absent", options.k_scale, 1.0));
}

TEST_F(BadInput, IsAValueThatDisagreesWithTheKeyWhoseChannelsItShares) {
  v_cache = narrow(k_cache, 3, {1, 5});
  const TensorView other = narrow(v, 2, {1, 5});
  v = make.copy(narrow(k, 2, {1, 5}), DType::f32);
  EXPECT_TRUE(refuses(writing, "expected v to be k[..., 1:5]", v, other));
  EXPECT_TRUE(refuses(writing, "expected v to be k[..., 1:5]", v, narrow(k, 2, {0, 4})));
  EXPECT_TRUE(refuses(writing, "v_scale differs", options.k_scale, 2.0));
  write();
  EXPECT_TRUE(same_bits(narrow(narrow(k_cache, 0, {0, 1}), 1, {0, 1}), narrow(k, 0, {2, 3})));
}

TEST_F(BadInput, IsTokenScalesThatMayNotBeWrittenOrBound) {
  k_cache.dtype = v_cache.dtype = DType::f8_e4m3;
  const TensorView scales = make.poisoned(DType::f32, leading(k_cache.shape, 3));
  EXPECT_TRUE(refuses(writing, "v_scale is read-only", options.v_scale, scales));
  Plan plan =
      plan_attention_cached(q, k_cache, v_cache, lengths, out, {.k_scale = scales, .v_scale = 1.0});
  EXPECT_TRUE(throws<ArgumentError>("k_scale cannot", [&] { plan.bind({.k_scale = 2.0}); }));
  EXPECT_TRUE(throws<ArgumentError>("v_scale cannot", [&] { plan.bind({.v_scale = scales}); }));
}

TEST_F(BadInput, InLengthsOrPagesIsNamed) {
  EXPECT_TRUE(refuses(reading, "kv_lengths[1] is 5", lengths, integers({2}, {4, 5})));
  EXPECT_TRUE(refuses(reading, "kv_lengths[0] is -1", lengths, integers({2}, {-1, 0})));
  EXPECT_TRUE(refuses(reading, "kv_lengths has shape", lengths, integers({1}, {1})));
  EXPECT_TRUE(
      refuses(reading, "(tokens, heads, channels)", cache.cu_seqlens_q, integers({2}, {0, 3})));
  cache.page_table = integers({2, 2}, {1, 0, 1, -1});
  EXPECT_TRUE(refuses(reading, "capacity, 8", lengths, integers({2}, {9, 0})));
  EXPECT_TRUE(refuses(reading, "page_table[1, 1] is -1", lengths, integers({2}, {8, 5})));
  EXPECT_TRUE(
      refuses(reading, "page_table[1, 0] is 2", cache.page_table, integers({2, 1}, {0, 2})));
  EXPECT_TRUE(refuses(reading, "page_table has shape", cache.page_table, integers({1, 1}, {0})));
  EXPECT_TRUE(refuses(reading, "reach 2 pages", cache.page_table, integers({3}, {0, 1, 0})));
  EXPECT_TRUE(refuses(reading, "page_table[1, 0] is 2", cache.page_table, integers({2}, {0, 2})));
  k_cache.shape[0] = v_cache.shape[0] = 1;
  EXPECT_TRUE(refuses(reading, "k_cache has 1 rows", cache.page_table, std::nullopt));
}

TEST_F(BadInput, InTheOptionsOfACachedCallIsNamed) {
  EXPECT_TRUE(refuses(reading, "k_scale is nan", cache.k_scale, not_a_number));
  EXPECT_TRUE(refuses(reading, "is 0 for KV head 1", cache.v_scale,
                      TensorView(make.of(DType::f32, {2}, {1, 0}))));
  EXPECT_TRUE(refuses(reading, "v_scale has shape", cache.v_scale,
                      TensorView(make.filled(DType::f32, {3}, 1))));
  EXPECT_TRUE(refuses(reading, "new_token_mask has shape", cache.new_token_mask,
                      make.filled(DType::boolean, {3, 4}, 1)));
  EXPECT_TRUE(refuses(reading, "key_mask has shape", read_options.key_mask,
                      make.filled(DType::boolean, {2, 3}, 1)));
  EXPECT_TRUE(refuses(reading, "out overlaps v_cache", out.data, v_cache.data));
  Plan plan = plan_attention_cached(q, k_cache, v_cache, lengths, out);
  EXPECT_TRUE(throws<ArgumentError>("without such a scale", [&] { plan.bind({.k_scale = 2.0}); }));
  k_cache.dtype = v_cache.dtype = DType::i8;
  EXPECT_TRUE(refuses(reading, "k_scale is absent", cache.v_scale, 1.0));
  EXPECT_TRUE(
      refuses<ArgumentTypeError>(reading, "over an 8-bit cache", q, make.copy(q, DType::f64)));
}

TEST_F(BadInput, IsFloat8AnywhereButInACache) {
  const TensorView float8 = make.poisoned(DType::f8_e4m3, {2});
  const auto expect_refused = [&](auto& argument, const auto& bad) {
    EXPECT_TRUE(refuses<ArgumentTypeError>(reading, "float8_e4m3fn", argument, bad));
  };
  for (DType* dtype : {&q.dtype, &out.dtype, &lengths.dtype}) expect_refused(*dtype, float8.dtype);
  for (auto* option : {&read_options.sinks, &read_options.alibi, &read_options.key_mask,
                       &cache.new_token_mask, &cache.page_table}) {
    expect_refused(*option, float8);
  }
  expect_refused(read_options.bias, std::vector{float8});
  expect_refused(cache.k_scale, float8);
  k_cache.dtype = v_cache.dtype = DType::f8_e4m3;
  EXPECT_TRUE(
      throws<ArgumentTypeError>("k is float8", [&] { attention(q, k_cache, v_cache, out); }));
  EXPECT_TRUE(throws<ArgumentTypeError>("only a KV cache", [&] { const Table table(float8); }));
  EXPECT_TRUE(
      throws<ArgumentTypeError>("only a KV cache", [] { cast(Expr(1.0), DType::f8_e4m3); }));
}

}  // namespace
}  // namespace rapt::test
