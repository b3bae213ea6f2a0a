// The emulator's rules, one at a time.
#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <set>

#include "base/element.hpp"
#include "base/text.hpp"
#include "harness/subjects.hpp"

namespace rapt::test {
namespace {

using Words = std::vector<std::uint32_t>;

constexpr int shared_bytes = 1024;

void misbehave(subject::Misdeed misdeed, int b = 0) {
  run_small("misbehave", {1, 64, shared_bytes}, {}, misdeed, b);
}

std::string at(const char* name) {
  return text("[^ ]*small_kernels.hpp:", line_named("small_kernels.hpp", name));
}

TEST(Emulator, AllowsWhatAGpuAllows) {
  Words words(64);
  Words expected(64);
  for (std::uint32_t n = 0; n < 64; ++n) {
    words[n] = n + 1;
    expected[n] = n % 2 == 0 ? 2 * (n + 1) : 0;
  }
  EXPECT_EQ(run_small("behave", {3, 96, 512}, words), expected);
}

TEST(Emulator, FindsRacesInAnyOrder) {
  for (int order = 0; order < 8; ++order) {
    EXPECT_TRUE(faults("writes .* wrote at .* with no sync_block",
                       [] { misbehave(subject::write_after_write); }));
    EXPECT_TRUE(faults("(lanes of warp 1 read|thread 0 wrote) at .* with no sync_block",
                       [] { misbehave(subject::write_after_reads_of_two_warps); }));
    EXPECT_TRUE(faults("reads .* which thread 0 wrote at .* with no sync_warp",
                       [] { misbehave(subject::rely_on_shuffle); }));
    EXPECT_TRUE(faults("thread (3[2-9]|[4-6][0-9]) of block 0 reads shared byte 512",
                       [] { misbehave(subject::rely_on_warp_barrier); }));
  }
}

TEST(Emulator, GuardsCopiesInFlight) {
  EXPECT_TRUE(faults("writes .* started at " + at("lost copy") + " is in flight",
                     [] { misbehave(subject::write_under_copy); }));
  EXPECT_TRUE(faults(at("lost copy") + ": .* exits with this copy in flight",
                     [] { misbehave(subject::exit_with_copy); }));
}

TEST(Emulator, KeepsSharedAccessesInBoundsAndAligned) {
  EXPECT_NO_THROW(misbehave(subject::access_at_b, shared_bytes - 8));
  for (const int place : {-8, shared_bytes}) {
    EXPECT_TRUE(faults("out of bounds", [&] { misbehave(subject::access_at_b, place); }));
  }
  EXPECT_TRUE(faults("not aligned to 8 bytes", [] { misbehave(subject::access_at_b, 4); }));
}

TEST(Emulator, KeepsTheLanesOfAWarpTogether) {
  EXPECT_TRUE(faults(at("odd") + ": .* waits at sync_warp, but .* sync_warp at " + at("even"),
                     [] { misbehave(subject::diverge); }));
  EXPECT_TRUE(faults("waits at ballot, but thread (31|63) has exited",
                     [] { misbehave(subject::exit_some_lanes); }));
}

TEST(Emulator, RefusesTheLowestBitOfZero) {
  EXPECT_NO_THROW(misbehave(subject::ask_lowest_bit_of_b, 8));
  EXPECT_TRUE(faults("lowest set bit of 0", [] { misbehave(subject::ask_lowest_bit_of_b, 0); }));
}

TEST(Emulator, GivesTuringNoneOfAmperesInstructions) {
  EXPECT_EQ(run_small("append", {}, {0}, 7, 0, turing), Words{7});
  for (const char* name : {"behave", "load_four", "multiply", "convert"}) {
    EXPECT_TRUE(faults("came with sm_80",
                       [&] { run_small(name, {1, 32, 512}, Words(320), 0, 0, turing); }));
  }
}

TEST(EmulatorDeathTest, ChecksTheIndicesOfLocalArrays) {
  if (!is_sanitized) GTEST_SKIP() << "this build has no sanitizers";
  misbehave(subject::index_local_array_at_b, 1);
  EXPECT_DEATH(misbehave(subject::index_local_array_at_b, 2), "index 2 out of bounds");
}

TEST(Emulator, RunsEachThreadOnceInVariedOrders) {
  constexpr std::uint32_t threads = 6 * 128;
  std::set<std::uint32_t> first_blocks;
  std::set<std::uint32_t> first_warps;
  std::set<std::uint32_t> first_lanes;
  for (int run = 0; run < 20; ++run) {
    const Words order = run_small("queue_up", {6, 128}, Words(1 + threads));
    EXPECT_EQ(order[0], threads);
    EXPECT_EQ(std::set(order.begin() + 1, order.end()).size(), threads);
    first_blocks.insert(order[1] / 128);
    first_warps.insert(order[1] % 128 / 32);
    first_lanes.insert(order[1] % 32);
  }
  EXPECT_GT(first_blocks.size(), 1U);
  EXPECT_GT(first_warps.size(), 1U);
  EXPECT_GT(first_lanes.size(), 1U);
}

TEST(Emulator, ExchangesWithinEachWarp) {
  const Words got = run_small("exchange", {1, 64}, Words(3 * 64), 32 + 5, 6);
  for (std::size_t thread = 0; thread < 64; ++thread) {
    EXPECT_EQ(got[3 * thread], thread < 32 ? 0x49249249U : 0x92492492U);
    EXPECT_EQ(got[3 * thread + 1], thread / 32 * 32 + 5);
    EXPECT_EQ(got[3 * thread + 2], thread ^ 6);
  }
}

/// What `convert` makes of each.
Words converted(const std::vector<float>& numbers) {
  const auto blocks = static_cast<unsigned>(numbers.size() / 32 + 1);
  Words words(std::size_t{blocks} * 32 * 4);
  for (std::size_t n = 0; n < numbers.size(); ++n) {
    words[4 * n] = std::bit_cast<std::uint32_t>(numbers[n]);
  }
  return run_small("convert", {blocks}, words);
}

TEST(Emulator, RoundsAsTheLibraryDoes) {
  // At each exponent, the ties of both types and their neighbours.
  std::vector<float> numbers{65519.996F, 65520, INFINITY, -INFINITY};
  for (std::uint32_t exponent = 0; exponent < 255; ++exponent) {
    for (const std::uint32_t tie : {0x1000, 0x3000, 0x8000, 0x18000, 0x400000, 0x7ff000}) {
      for (std::uint32_t fraction = tie - 1; fraction <= tie + 1; ++fraction) {
        numbers.push_back(std::bit_cast<float>(fraction << 31 | exponent << 23 | fraction));
      }
    }
    numbers.push_back(std::bit_cast<float>(exponent << 23));
  }
  const Words got = converted(numbers);
  for (std::size_t n = 0; n < numbers.size(); ++n) {
    const auto packed = [&](DType dtype) {
      std::uint32_t word = 0;
      write_float(reinterpret_cast<std::byte*>(&word), dtype, numbers[n]);
      write_float(reinterpret_cast<std::byte*>(&word) + 2, dtype, 1);
      return word;
    };
    const std::uint32_t halves = packed(DType::f16);
    ASSERT_EQ(got[4 * n], packed(DType::bf16)) << numbers[n];
    ASSERT_EQ(got[4 * n + 1], halves) << numbers[n];
    ASSERT_EQ(std::bit_cast<float>(got[4 * n + 2]),
              read_float(reinterpret_cast<const std::byte*>(&halves), DType::f16));
  }
}

/// c plus 16 times a · b, on tensor cores.
float sum_of_products(float c, float a, float b, int gpu) {
  const auto both_halves = [](float x) {
    return (std::bit_cast<std::uint32_t>(x) >> 16) * 0x10001;
  };
  Words words(320, std::bit_cast<std::uint32_t>(c));
  for (std::size_t n = 0; n < words.size(); ++n) {
    if (n % 10 < 6) words[n] = both_halves(n % 10 < 4 ? a : b);
  }
  return std::bit_cast<float>(run_small("multiply", {}, words, 1, 0, gpu)[6]);
}

TEST(Emulator, AlignsAndTruncatesAsTensorCoresDo) {
  // Each product is in the last bit that Hopper keeps beside a 1, and past Ampere's last.
  EXPECT_EQ(sum_of_products(1, 0x1p-12F, 0x1p-13F, hopper), 1 + 0x1p-21F);
  EXPECT_EQ(sum_of_products(1, 0x1p-12F, 0x1p-13F, ampere), 1);
  EXPECT_EQ(sum_of_products(1, 0x1p-13F, 0x1.fp-13F, hopper), 1);
  EXPECT_EQ(sum_of_products(-1, 0x1p-13F, 0x1.fp-13F, hopper), -1);
  // The sum is 2 + 3.5 units in its last place, which to nearest would be 4.
  EXPECT_EQ(sum_of_products(2 - 0x1p-23F, 0x1p-12F, 0x1p-12F, hopper), 2 + 3 * 0x1p-22F);
  // Ampere adds eight at a time. The first sum passes 2, and beside that the rest are lost.
  EXPECT_EQ(sum_of_products(2 - 0x1p-23F, 0x1p-12F, 0x1p-12F, ampere), 2 + 0x1p-22F);
  EXPECT_TRUE(std::isnan(sum_of_products(1, 0, INFINITY, hopper)));
  EXPECT_EQ(sum_of_products(1, -1, INFINITY, ampere), -INFINITY);
}

TEST(Emulator, KeepsNaNAndFlushesTheFastPower) {
  const Words got = converted({NAN, -126, -127});
  const auto number = [&](int n, int word) { return std::bit_cast<float>(got[4 * n + word]); };
  EXPECT_EQ(got[0] & 0xffff, 0x7fffU);
  EXPECT_EQ(got[1] & 0xffff, 0x7fffU);
  EXPECT_TRUE(std::isnan(number(0, 2)));
  EXPECT_EQ(number(1, 3), 0x1p-126F);
  EXPECT_EQ(number(2, 3), 0);
}

TEST(BankConflicts, FollowThePhasesOfEachWidth) {
  struct Case {
    int bytes, stride, phases, conflicts;
  };
  for (const auto& [bytes, stride, phases, conflicts] : {Case{4, 4, 1, 0},
                                                         {4, 8, 1, 1},
                                                         {4, 128, 1, 31},
                                                         {4, 132, 1, 0},
                                                         {8, 8, 2, 0},
                                                         {8, 16, 2, 2},
                                                         {8, 136, 2, 0},
                                                         {16, 16, 4, 0},
                                                         {16, 64, 4, 12},
                                                         {16, 144, 4, 0}}) {
    take_bank_use();
    run_small("stride", {1, 32, 32 * 144}, {}, bytes, stride);
    const int broadcast = line_named("small_kernels.hpp", "broadcast");
    using testing::_;
    EXPECT_THAT(take_bank_use(),
                testing::ElementsAre(testing::FieldsAre("stride", _, _, phases, conflicts),
                                     testing::FieldsAre("stride", _, broadcast, 1, 0)))
        << bytes << " bytes every " << stride;
  }
}

}  // namespace
}  // namespace rapt::test
