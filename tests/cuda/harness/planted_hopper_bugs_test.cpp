// The emulator's Hopper is trusted because it passes a correct pipeline, and names the line of each
// mistake that is planted in it.
#include <bit>
#include <set>

#include "base/text.hpp"
#include "harness/hopper_subjects.hpp"
#include "support/random.hpp"

namespace rapt::test {
namespace {

using subject::side;
using subject::Slip;

constexpr bool by_tma = true;
constexpr bool by_threads = false;
constexpr std::size_t square = std::size_t{side} * side;

struct Cubes {
  Cubes(Slip slip, bool uses_tma, unsigned blocks, std::size_t count)
      : numbers(count * square), owners(count) {
    // With such small integers, every sum is exact.
    Random random(1);
    std::vector<std::uint16_t> matrices;
    for (int& number : numbers) {
      number = static_cast<int>(random.between(-1, 1));
      matrices.push_back(std::bit_cast<std::uint32_t>(static_cast<float>(number)) >> 16);
    }
    std::vector<std::uint64_t> claims(1);
    std::vector<std::uint32_t> turns(2);
    OnHopper gpu;
    MapRequest map{gpu(matrices)};
    map.sizes[3] = count;
    gpu.run(
        "cube", {blocks, subject::cube_threads, subject::cube_shared_bytes},
        subject::Cube{map.encode(), static_cast<std::uint16_t*>(map.base), gpu(sums), gpu(claims),
                      gpu(turns), gpu(owners), static_cast<int>(count), uses_tma, slip});
  }

  std::vector<float> expected() const {
    std::vector<float> both(2 * square);
    for (const int* x = numbers.data(); x != numbers.data() + numbers.size(); x += square) {
      for (std::size_t i = 0; i < square; i += side) {
        for (std::size_t j = 0; j < square; j += side) {
          int dot = 0;
          for (int c = 0; c < side; ++c) dot += x[i + c] * x[j + c];
          float* row = &both[i];
          for (int c = 0; c < side; ++c)
            row[c] = row[square + c] += static_cast<float>(dot * x[j + c]);
        }
      }
    }
    return both;
  }

  std::vector<int> numbers;
  std::vector<std::uint32_t> owners;
  std::vector<float> sums = std::vector<float>(2 * square, -1);
};

/// In the pattern, <name> stands for the place of the line that is so named.
testing::AssertionResult is_found(Slip slip, std::string pattern, bool uses_tma = by_tma) {
  for (std::size_t open = 0; (open = pattern.find('<')) != std::string::npos;) {
    const std::size_t length = pattern.find('>') - open - 1;
    const int line = line_named("cube_kernel.hpp", pattern.substr(open + 1, length));
    pattern.replace(open, length + 2, text("[^ ]*cube_kernel.hpp:", line));
  }
  return faults(pattern, [&] { Cubes(slip, uses_tma, 1, 5); });
}

TEST(CorrectPipeline, RaisesNoAlarmAndGivesTheSums) {
  for (const bool uses_tma : {by_tma, by_threads}) {
    for (const unsigned blocks : {1, 5}) {
      const Cubes cubes(Slip::none, uses_tma, blocks, 7);
      EXPECT_EQ(cubes.sums, cubes.expected()) << uses_tma << ' ' << blocks;
    }
  }
}

TEST(CorrectPipeline, RunsInBlocksThatTakeTurns) {
  const std::vector<std::uint32_t> owners = Cubes(Slip::none, by_tma, 5, 24).owners;
  int changes = 0;
  for (std::size_t n = 1; n < owners.size(); ++n) changes += owners[n] != owners[n - 1] ? 1 : 0;
  EXPECT_GT(changes, 3);  // One block after another could not do that.
  EXPECT_LE(std::set(owners.begin(), owners.end()).size(), 3U);
}

TEST(PlantedSlip, InWaitingForAStage) {
  EXPECT_TRUE(is_found(Slip::no_barrier_after_init,
                       "(<await full>|<await empty>): .* as an mbarrier .*(not one|initialised at "
                       ".* with no sync)"));
  EXPECT_TRUE(is_found(Slip::no_wait_for_full,
                       "<first>: .* reads .*(nothing has written|started at <load> is in flight)"));
  EXPECT_TRUE(
      is_found(Slip::no_wait_for_empty,
               "(<write note>: .* read at <note>|all its arrivals|after its phase's last)"));
  EXPECT_TRUE(is_found(Slip::note_after_arrival, "<note>: .* wrote at <late note> with no sync"));
  EXPECT_TRUE(is_found(Slip::note_announced_as_a_copy,
                       "<note>: .* wrote at <write note> with no sync", by_threads));
}

TEST(PlantedSlip, InReleasingAStage) {
  EXPECT_TRUE(
      is_found(Slip::release_before_wait,
               "<load>: .* loads to .*(started at <second> is in flight|read at <second>)"));
  EXPECT_TRUE(is_found(Slip::release_by_one_warp,
                       "(<write note>: .* read at <note>|<note>: .* wrote at <write note>)"));
  EXPECT_TRUE(is_found(Slip::release_by_every_lane, "<release>: .* no thread has seen its last"));
}

TEST(PlantedSlip, InCountingAtAnMbarrier) {
  EXPECT_TRUE(is_found(Slip::too_few_bytes,
                       "no thread can go on.*<await full>: .* 1 of 1 arrivals and 8192 of 8208 "
                       "bytes.*<await empty>: thread 256 .* 0 of 8 arrivals"));
  EXPECT_TRUE(is_found(Slip::too_many_bytes, "<load>: .* too many bytes .* 8192 of 8176 bytes"));
  EXPECT_TRUE(is_found(Slip::idle_warp_waits, "(could lap the wait of .* at <idle>|<idle>: )"));
  EXPECT_TRUE(is_found(Slip::store_over_barrier, "<clobber>: .* thread 0 made an mbarrier at"));
}

TEST(PlantedSlip, InALoad) {
  EXPECT_TRUE(is_found(Slip::misaligned_box, "<load>: .* not aligned to 1024"));
  EXPECT_TRUE(is_found(Slip::map_outside_parameter, "<load>: .* in the parameter"));
  EXPECT_TRUE(faults("cube_kernel.hpp:.* block 0 exits with this copy in flight",
                     [] { Cubes(Slip::load_never_awaited, by_tma, 1, 1); }));
}

TEST(PlantedSlip, InAProxyFence) {
  EXPECT_TRUE(is_found(Slip::copies_not_fenced,
                       "<first>: .* wrote at <copy> with no fence_shared_proxy", by_threads));
  for (const Slip slip : {Slip::stores_not_fenced, Slip::fence_before_stores}) {
    EXPECT_TRUE(is_found(slip, "<store>: .* wrote at <stage> with no fence_shared_proxy"));
  }
}

TEST(PlantedSlip, InAFenceOfProducts) {
  EXPECT_TRUE(is_found(Slip::no_first_fence, "<first>: .* first product with no fence_products"));
  EXPECT_TRUE(is_found(Slip::no_fence_after_packing, "<second>: .* `a` with no fence_products"));
  EXPECT_TRUE(is_found(Slip::no_fence_after_scaling, "<second>: .* sums with no fence_products"));
}

TEST(PlantedSlip, WithAProductInFlight) {
  EXPECT_TRUE(
      is_found(Slip::scale_in_flight, "<await second>: .* sums of the product at <second>"));
  EXPECT_TRUE(
      is_found(Slip::repack_in_flight, "<await second>: .* `a` of the product at <second>"));
  EXPECT_TRUE(is_found(Slip::no_commit, "(changed the|started at) .*<second> .*in flight"));
  EXPECT_TRUE(is_found(Slip::exit_with_product, "<first>: .* exits with this product in flight"));
  EXPECT_TRUE(is_found(Slip::chain_of_two_shapes, "<wider>: .* another shape, .* from <first>"));
}

TEST(PlantedSlip, InTheOperandsOfAProduct) {
  EXPECT_TRUE(is_found(Slip::descriptors_differ, "<first>: .* differ within the warpgroup"));
  EXPECT_TRUE(is_found(Slip::descriptor_without_swizzle, "<first>: .* not the 128-byte swizzle"));
  EXPECT_TRUE(is_found(Slip::misaligned_descriptor, "<first>: .* not aligned to the swizzle"));
  EXPECT_TRUE(is_found(Slip::one_warp_skips_product, "<chained>: thread 32 .* is at .* <first>"));
}

TEST(PlantedSlip, RoundABulkStore) {
  EXPECT_TRUE(is_found(Slip::no_barrier_before_bulk,
                       "<store>: .* reads .*(nothing has written|wrote at <stage> with no sync)"));
  EXPECT_TRUE(is_found(Slip::no_barrier_after_bulk, "<stage>: .* writes .* read at <store> with"));
  EXPECT_TRUE(is_found(Slip::bulk_reads_not_awaited, "<stage>: .* at <store> is in flight"));
}

TEST(PlantedSlip, RoundACounter) {
  EXPECT_TRUE(is_found(Slip::counter_before_writes, "<pass>: .* write at <store> is in flight"));
  EXPECT_TRUE(
      is_found(Slip::no_fence_before_counter, "<pass>: .* no fence_global_proxy .* <store>"));
  EXPECT_TRUE(
      is_found(Slip::no_fence_after_counter, "<store>: .* no fence_global_proxy .* <turn>"));
  EXPECT_TRUE(
      is_found(Slip::counter_never_set, "can go on.*<turn>: thread 0 .* for 1, and finds 0"));
}

TEST(PlantedSlip, AtANamedBarrier) {
  EXPECT_TRUE(is_found(Slip::counts_differ, "<meet>: .* counts (96|128) threads at barrier 1"));
  EXPECT_TRUE(is_found(Slip::arrive_twice, "<twice>: .* arrives again at barrier [34]"));
}

TEST(PlantedSlip, InSharingRegisters) {
  EXPECT_TRUE(is_found(Slip::too_many_registers, "<greedy>: .* its 168 registers and the 64 that"));
  EXPECT_TRUE(is_found(Slip::shrink_upward, "<upward>: .* shrinks from 168 registers to 176"));
}

}  // namespace
}  // namespace rapt::test
