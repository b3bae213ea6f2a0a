// The emulator is trusted because it passes a correct attention kernel, and names the line of each
// mistake that is planted in it.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "harness/subjects.hpp"
#include "support/factory.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using subject::Bug;
using subject::head_size;

constexpr int ragged = 200;  // Four tiles, the last of them partial.

struct Head {
  Head(int rows, Bug bug) : length(rows) {
    const InContext context(hopper);
    Mirror mirror(hopper);
    const auto input = [&](const TensorView& array) {
      return static_cast<const std::uint16_t*>(mirror(array).data);
    };
    const subject::Attention call{
        input(q), input(k), input(v), static_cast<std::uint16_t*>(mirror(out).data), length, bug};
    const unsigned blocks = (length + subject::tile_rows - 1) / subject::tile_rows;
    const Shape shape{blocks, subject::attend_threads, subject::attend_shared_bytes};
    require_success(launch(subject_named("attend"), shape, call), "attend");
    mirror.fetch();
  }

  double error() const {
    const std::vector<double> queries = values_of(q);
    const std::vector<double> keys = values_of(k);
    const std::vector<double> values = values_of(v);
    double worst = 0;
    for (Index i = 0; i < length; i += 7) {  // Odd, so that it meets every lane's rows.
      double sum = 0;
      double row[head_size] = {};
      for (Index j = 0; j < length; ++j) {
        double score = 0;
        for (int c = 0; c < head_size; ++c) {
          score += queries[i * head_size + c] * keys[j * head_size + c];
        }
        const double weight = std::exp(score / 8);
        sum += weight;
        for (int c = 0; c < head_size; ++c) row[c] += weight * values[j * head_size + c];
      }
      for (int c = 0; c < head_size; ++c) {
        const double error = std::abs(get(out, {i, c}) - row[c] / sum);
        worst = std::isnan(error) ? infinity : std::max(worst, error);
      }
    }
    return worst;
  }

  int length;
  Factory make;
  MutableTensorView q = make.normal(DType::bf16, {length, head_size});
  MutableTensorView k = make.normal(DType::bf16, {length, head_size});
  MutableTensorView v = make.normal(DType::bf16, {length, head_size});
  MutableTensorView out = make.poisoned(DType::bf16, {length, head_size});
};

int line(const char* name) { return line_named("attention_kernel.hpp", name); }
std::string at(const char* name) { return text("[^ ]*attention_kernel.hpp:", line(name)); }

testing::AssertionResult is_caught(Bug bug, const std::string& pattern, int length = ragged) {
  return faults(pattern, [&] { Head(length, bug); });
}

TEST(CorrectKernel, RaisesNoAlarmAndGivesAttention) {
  for (const int length : {1, 63, 64, 65, ragged}) {
    EXPECT_LT(Head(length, Bug::none).error(), 8e-3) << length;
  }
}

TEST(PlantedBug, NoBarrierAfterTheWait) {
  // The first warp to run finds another warp's copy not yet begun, or another lane's unordered.
  EXPECT_TRUE(is_caught(Bug::no_barrier_after_wait,
                        at("queries") + ": .* reads .*(nothing has written|with no sync_warp)"));
}

TEST(PlantedBug, NoBarrierBeforeTheRefill) {
  EXPECT_TRUE(is_caught(Bug::no_barrier_before_refill,
                        at("copy") + ": .* copies to .* read at " + at("keys") + " with no sync_"));
}

TEST(PlantedBug, CopiesThatAreNotAwaited) {
  const std::string in_flight = ": .* reads .* started at " + at("copy") + " is in flight";
  EXPECT_TRUE(is_caught(Bug::no_wait, at("queries") + in_flight));
  EXPECT_TRUE(is_caught(Bug::wait_off_by_one, at("queries") + in_flight));
  EXPECT_TRUE(is_caught(Bug::last_commit_skipped, at("keys") + in_flight));
}

TEST(PlantedBug, NoWarpBarrier) {
  EXPECT_TRUE(is_caught(Bug::no_warp_barrier,
                        at("unstage") + ": .* wrote at " + at("stage") + " with no sync_warp"));
}

TEST(PlantedBug, BarrierSkippedByOneWarp) {
  // With two tiles no refill follows, so there is no race to give it away.
  const int length = 2 * subject::tile_rows;
  const std::string either = "(" + at("arrival") + "|" + at("refill") + ")";
  EXPECT_TRUE(is_caught(Bug::barrier_skipped_by_one_warp,
                        either + ": .* waits at sync_block, but .* is at sync_block at " + either,
                        length));
}

TEST(PlantedBug, MisalignedCopyOrMatrix) {
  EXPECT_TRUE(is_caught(Bug::misaligned_source, at("copy") + ": .* not aligned"));
  EXPECT_TRUE(is_caught(Bug::misaligned_matrix, at("queries") + ": .* not aligned to 16 bytes"));
}

TEST(PlantedBug, AbsentRowsLeftUnwritten) {
  EXPECT_TRUE(is_caught(Bug::absent_rows_left_unwritten,
                        "(" + at("queries") + "|" + at("keys") + "): .* nothing has written"));
}

TEST(PlantedBugDeathTest, ThatOnlyASanitizerSees) {
  if (!is_sanitized) GTEST_SKIP() << "this build has no sanitizers";
  subjects_for(90);
  EXPECT_DEATH(Head(ragged, Bug::read_past_the_end), "use-after-poison.*" + at("copy"));
  EXPECT_DEATH(Head(1, Bug::misaligned_vector_store), at("output") + ".* misaligned address");
}

BankUse use_at(const std::vector<BankUse>& all, const char* name) {
  const auto found =
      std::find_if(all.begin(), all.end(), [number = line(name)](const BankUse& use) {
        return use.kernel == "attend" && use.file.ends_with("attention_kernel.hpp") &&
               use.line == number;
      });
  if (found == all.end()) throw std::invalid_argument(name);
  return *found;
}

TEST(BankConflicts, VanishWithTheSwizzle) {
  for (const Bug bug : {Bug::none, Bug::no_swizzle}) {
    take_bank_use();
    EXPECT_LT(Head(subject::tile_rows, bug).error(), 8e-3);
    const std::vector<BankUse> all = take_bank_use();
    EXPECT_EQ(all.size(), 6U);

    // A phase moves 128 bytes, and every warp reads all of K and V. Without the swizzle, the eight
    // rows of a phase start in one bank.
    const auto expect = [&](const char* name, int tiles, int ways) {
      const BankUse use = use_at(all, name);
      EXPECT_EQ(use.phases, tiles * subject::tile_bytes / 128) << name;
      EXPECT_EQ(use.conflicts, bug == Bug::none ? 0 : (ways - 1) * use.phases) << name;
    };
    expect("copy", 3, 1);
    expect("queries", 1, 8);
    expect("keys", 4, 8);
    expect("values", 4, 8);
    expect("stage", 1, 8);
    expect("unstage", 1, 1);
  }
}

}  // namespace
}  // namespace rapt::test
