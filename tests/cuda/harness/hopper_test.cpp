// The rules of Hopper's instructions and of its driver, one at a time.
#include <gmock/gmock.h>

#include <algorithm>
#include <functional>

#include "harness/hopper_subjects.hpp"
#include "support/random.hpp"

namespace rapt::test {
namespace {

using subject::Form;

std::vector<float> run_on_floats(const char* name, unsigned threads, std::vector<float> numbers,
                                 int a = 0, int b = 0) {
  OnHopper gpu;
  gpu.run(name, {1, threads, 4096},
          subject::Small{reinterpret_cast<std::uint32_t*>(gpu(numbers)), a, b});
  return numbers;
}

TEST(HopperTarget, IsNeededForItsInstructions) {
  EXPECT_TRUE(faults("needs sm_90a", [] {
    OnHopper().run("store_four", {1, 32, 512}, subject::Small{nullptr, 16}, false);
  }));
}

TEST(HopperTarget, LoadsOnlyOnHopper) {
  const InContext context(ampere);
  EXPECT_TRUE(faults("sm_90a cannot run", [] { function_in(hopper_subjects(), "cube"); }));
}

TEST(TensorMaps, FollowTheDriversRules) {
  OnHopper gpu;
  std::vector<std::uint16_t> numbers(4096);
  const MapRequest valid{gpu(numbers)};
  EXPECT_NO_THROW(valid.encode());
  const auto is_refused = [&](const char* reason, const std::function<void(MapRequest&)>& change) {
    MapRequest request = valid;
    change(request);
    return faults(reason, [&] { request.encode(); });
  };
  EXPECT_TRUE(is_refused("rank", [](auto& map) { map.rank = 0; }));
  EXPECT_TRUE(is_refused("rank", [](auto& map) { map.rank = 6; }));
  EXPECT_TRUE(
      is_refused("aligned", [](auto& map) { map.base = static_cast<char*>(map.base) + 8; }));
  EXPECT_TRUE(is_refused("sizes", [](auto& map) { map.sizes[2] = 0; }));
  EXPECT_TRUE(is_refused("sizes", [](auto& map) { map.sizes[3] = (1ULL << 32) + 1; }));
  EXPECT_TRUE(is_refused("strides", [](auto& map) { map.strides[1] = 136; }));
  EXPECT_TRUE(is_refused("strides", [](auto& map) { map.strides[2] = 1ULL << 40; }));
  EXPECT_TRUE(is_refused("sides", [](auto& map) { map.box[1] = 0; }));
  EXPECT_TRUE(is_refused("sides", [](auto& map) { map.box[2] = 257; }));
  EXPECT_TRUE(is_refused("multiple of 16 bytes", [](auto& map) { map.box[0] = 60; }));
  EXPECT_TRUE(is_refused("within its swizzle", [](auto& map) { map.box[0] = 72; }));
  EXPECT_TRUE(is_refused("element strides", [](auto& map) { map.steps[1] = 9; }));
  const InContext older(ampere);
  EXPECT_TRUE(faults("came with sm_90", [&] { valid.encode(); }));
}

void load_box_of(const std::function<gpu::TensorMap(MapRequest)>& encode, int channel = 0) {
  OnHopper gpu;
  std::vector<std::uint32_t> words(2048);
  const subject::Box call{{}, encode({gpu(words)}), gpu(words), {channel}};
  gpu.run("load_one_box", {1, 32, 8200}, call);
}

TEST(Tma, NeedsAnEncodedMapAndAlignedRows) {
  EXPECT_NO_THROW(load_box_of(&MapRequest::encode, 8));
  EXPECT_TRUE(faults("not aligned to 16", [] { load_box_of(&MapRequest::encode, 4); }));
  EXPECT_TRUE(faults("never encoded", [] { load_box_of([](auto) { return gpu::TensorMap{}; }); }));
}

TEST(Tma, StaysWithinAllocations) {
  if (!is_sanitized) GTEST_SKIP() << "this build has no sanitizers";
  EXPECT_TRUE(faults("beyond any allocation", [] {
    load_box_of([](MapRequest map) {
      map.strides[1] += 16;
      return map.encode();
    });
  }));
  EXPECT_TRUE(faults("beyond any allocation",
                     [] { run_on_floats("add_in_bulk", 32, std::vector<float>(8), 32, 4); }));
}

TEST(Tma, AddsLateAndFlushesSubnormalNumbers) {
  // The third sum is a tie, and the fourth is subnormal.
  EXPECT_THAT(
      run_on_floats("add_in_bulk", 32,
                    {1, 0x1p-126F, 1, 0x3p-127F, 2, 0x1p-127F, 0x1p-24F, -0x1p-126F}, 16, 4),
      testing::ElementsAre(3, 0x1p-126F, 1, 0, 1, testing::_, testing::_, testing::_));
}

TEST(Tma, CopiesWholeAlignedChunks) {
  const std::vector<float> numbers(16);
  EXPECT_TRUE(faults("multiple of 16", [&] { run_on_floats("add_in_bulk", 32, numbers, 24, 4); }));
  EXPECT_TRUE(faults("not aligned", [&] { run_on_floats("add_in_bulk", 32, numbers, 16, 2); }));
}

TEST(Wgmma, DeliversAtTheWaitThatCoversItsLastProduct) {
  EXPECT_THAT(run_on_floats("wait_in_steps", 128, {0, 0}),
              testing::ElementsAre(testing::IsNan(), 32));
}

/// The exponents of a draw lie within `spread` of `centre`, on a scale from 0 to 255.
struct Draw {
  int centre;
  int spread;
  int zeros_in_eight;
};

std::vector<std::uint32_t> random_operands(Random& random, const Draw& draw, bool is_bfloat16) {
  const auto number = [&](int centre, int exponent_bits, int fraction_bits) -> std::uint32_t {
    const auto sign = random.between(0, 1) << (exponent_bits + fraction_bits);
    if (random.between(0, 7) < draw.zeros_in_eight) return sign;
    const Index exponent =
        std::clamp<Index>(centre + random.between(-draw.spread, draw.spread), 0, 255);
    return sign | exponent >> (8 - exponent_bits) << fraction_bits |
           random.between(0, (1 << fraction_bits) - 1);
  };
  const auto half = [&] {
    return is_bfloat16 ? number(draw.centre, 8, 7) : number(draw.centre, 5, 10);
  };
  const auto pair = [&] {
    const std::uint32_t low = half();
    return half() << 16 | low;
  };
  std::vector<std::uint32_t> words(subject::image_bytes / 4);
  std::generate_n(words.begin(), 512, pair);
  const int centre = is_bfloat16 ? 2 * draw.centre - 127 : 127 + (draw.centre - 127) / 4;
  for (int n = 0; n < 128 * subject::words_per_thread; ++n) {
    words.push_back(n % subject::words_per_thread < 4 ? pair() : number(centre, 8, 23));
  }
  return words;
}

TEST(Wgmma, RoundsAsTheProductsOfAWarpDo) {
  // Like sizes, unlike ones, both ends of the range, all of it, and nearly or only zeros.
  Random random(1);
  for (const Draw& draw : {Draw{127, 0, 0},
                           {127, 12, 1},
                           {76, 4, 1},
                           {64, 4, 1},
                           {177, 2, 1},
                           {190, 2, 1},
                           {4, 8, 1},
                           {127, 130, 2},
                           {127, 3, 7},
                           {127, 0, 8}}) {
    for (const bool is_bfloat16 : {false, true}) {
      const std::vector<std::uint32_t> operands = random_operands(random, draw, is_bfloat16);
      const auto multiplied = [&](Form form) {
        std::vector<std::uint32_t> words = operands;
        OnHopper gpu;
        gpu.run("multiply_wide", {1, 128, subject::image_bytes},
                subject::Wide{gpu(words), 0, 1ULL << 62 | 64ULL << 32 | 64, form, 64, is_bfloat16});
        return words;
      };
      EXPECT_TRUE(multiplied(Form::from_registers) == multiplied(Form::by_warps))
          << draw.centre << ' ' << draw.spread << ' ' << is_bfloat16;
    }
  }
}

TEST(BankConflicts, OfStoredMatricesAreCounted) {
  for (const auto& [stride, conflicts] : {std::pair{16, 0}, {64, 12}, {128, 28}}) {
    take_bank_use();
    run_on_floats("store_four", 32, std::vector<float>(128), stride);
    const int line = line_named("small_hopper_kernels.hpp", "store matrices");
    EXPECT_THAT(take_bank_use(), testing::Contains(testing::FieldsAre("store_four", testing::_,
                                                                      line, 4, conflicts)));
  }
}

}  // namespace
}  // namespace rapt::test
