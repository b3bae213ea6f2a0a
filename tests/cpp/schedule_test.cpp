// The schedule is a function of sizes, so it is tested for machines much larger than this one.
#include "cpu/jobs/forward_schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "core/argument.hpp"
#include "support/random_call.hpp"
#include "support/schedules.hpp"

namespace rapt::test {
namespace {

using cpu::KernelShape;
using cpu::Piece;
using cpu::Schedule;

/// How many pieces hold each row: by batch entry, token, KV head and place in its group.
std::vector<int> visits_of(const Problem& problem, const Schedule& schedule) {
  const Batch& batch = problem.batch;
  const Index group = problem.heads.group();
  const Index entries = batch.packed() ? 1 : batch.entries();
  std::vector<int> visits(entries * batch.query_tokens * problem.heads.query);
  for (const Piece& piece : schedule.pieces) {
    // A split row is counted with its first split, and expect_sound counts the splits.
    for (Index n = 0; n < piece.sequences && piece.splits.begin == 0; ++n) {
      const Placement placement = batch.placement(piece.placement + n);
      const Index first =
          batch.packed() ? placement.queries.begin : placement.entry * batch.query_tokens;
      const Range rows = n == 0 ? piece.rows : Range{0, placement.queries.size() * group};
      EXPECT_LE(rows.size(), schedule.most_rows);
      for (Index head = piece.kv_heads.begin; head < piece.kv_heads.end; ++head) {
        for (Index row = rows.begin; row < rows.end; ++row) {
          ++visits.at((first + row / group) * problem.heads.query + head * group + row % group);
        }
      }
    }
  }
  return visits;
}

void expect_sound(const Problem& problem, KernelShape shape, int threads) {
  SCOPED_TRACE(text(shape.lanes, " lanes, ", threads, " threads"));
  const Schedule schedule = cpu::schedule_forward(problem, shape, threads);
  EXPECT_GE(schedule.workers, 1);
  EXPECT_LE(schedule.workers, threads);
  for (const Piece& piece : schedule.pieces) {
    ASSERT_FALSE(piece.rows.empty() || piece.kv_heads.empty());
    ASSERT_EQ(piece.rows.begin % shape.strip_rows, 0);
    ASSERT_LE(piece.rows.size(), schedule.most_rows);
  }
  Index states = 0;
  for (const Piece& piece : schedule.pieces) {
    if (piece.split >= 0) states += piece.kv_heads.size() * piece.rows.size() * piece.splits.size();
  }
  EXPECT_EQ(states, schedule.state_rows);
  const std::vector<int> visits = visits_of(problem, schedule);
  EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), std::ssize(visits));
}

void expect_sound(const Problem& problem) {
  for (const KernelShape shape : kernel_shapes) {
    for (const int threads : {1, 2, 7, 64}) expect_sound(problem, shape, threads);
  }
}

TEST(Schedule, HoldsEveryRowOfARandomCallOnce) {
  for_random_calls({60'000, 60'150},
                   [](Factory&, const Call& call) { expect_sound(problem_of(call)); });
}

TEST(Schedule, HoldsEveryRowOfALargeCallOnce) {
  expect_sound(problem_of({.queries = 4099, .keys = 9000, .head = {1024, 1024}}, {.causal = true}));
  expect_sound(problem_of({.batch = {3}, .queries = 1001, .keys = 1001, .heads = {14, 2}}));
  expect_sound(problem_of({.batch = {5}, .keys = 300, .heads = {101, 101}, .head = {64, 64}}));
  expect_sound(problem_of({.batch = {3}, .queries = 7, .keys = 9001, .heads = {36, 2}}));
}

/// The share of the threads' time that is spent working, if each claims the next piece when free.
double efficiency(const Problem& problem, KernelShape shape, int threads) {
  const Schedule schedule = cpu::schedule_forward(problem, shape, threads);
  std::vector<double> work;
  for (const Piece& piece : schedule.pieces) {
    const Sequence s = problem.sequence(problem.batch.placement(piece.placement));
    Range keys{0, s.keys};
    if (piece.split >= 0) {
      const cpu::SplitSequence& split = schedule.split[piece.split];
      keys = keys.within(
          {split.keys_of(piece.splits.begin).begin, split.keys_of(piece.splits.end).begin});
    }
    work.push_back(pairs_in(s, piece.rows, keys, shape) *
                   static_cast<double>(piece.kv_heads.size() * piece.sequences));
  }
  return std::accumulate(work.begin(), work.end(), 0.0) /
         (threads * time_for(work, schedule.workers));
}

void expect_balanced(const Problem& problem) {
  for (const KernelShape shape : kernel_shapes) {
    EXPECT_GE(efficiency(problem, shape, 2), 0.95) << shape.lanes << " lanes";
    EXPECT_GE(efficiency(problem, shape, 64), 0.85) << shape.lanes << " lanes";
  }
}

constexpr HeadSizes usual{64, 64};

TEST(Balance, OfOneHead) {
  expect_balanced(problem_of({.queries = 16384, .keys = 16384, .head = usual}));
}

TEST(Balance, OfOneCausalHead) {
  expect_balanced(problem_of({.queries = 8192, .keys = 8192, .head = usual}, {.causal = true}));
}

TEST(Balance, OfCausalHeadsThatDoNotDivideAmongTheThreads) {
  for (const Heads heads : {Heads{3, 3}, Heads{25, 25}, Heads{28, 4}, Heads{71, 1}}) {
    SCOPED_TRACE(heads.query);
    expect_balanced(problem_of({.queries = 2048, .keys = 2048, .heads = heads, .head = usual},
                               {.causal = true}));
  }
}

TEST(Balance, OfASlidingWindow) {
  expect_balanced(problem_of({.queries = 16384, .keys = 16384, .head = usual},
                             {.causal = true, .window = {.left = 1023}}));
}

TEST(Balance, OfOneLongPackedSequenceAmongShortOnes) {
  constexpr std::array offsets = {0, 100, 130, 8000, 8001, 8192};
  const TensorView view(offsets.data(), {std::ssize(offsets)});
  expect_balanced(problem_of({.queries = 8192, .keys = 8192, .heads = {2, 2}, .head = usual},
                             {.causal = true}, Offsets{view, view}));
}

TEST(Balance, OfADecodingBatch) {
  expect_balanced(problem_of({.batch = {32}, .keys = 4096, .heads = {32, 8}, .head = usual}));
}

TEST(Balance, OfOneLongCache) {
  expect_balanced(problem_of({.keys = 32768, .heads = {32, 8}, .head = usual}));
  expect_balanced(problem_of({.keys = 131072, .heads = {8, 1}, .head = usual}));
}

// To ask a mask about every head, for each piece, would take time quadratic in the heads.
TEST(Schedule, CostsEachPieceByItsOwnHeads) {
  const Options options{.mask = [](const Expr& /*b*/, const Expr& h, const Expr& /*p*/,
                                   const Expr& j) { return h == 0 || j < 64; }};
  for (const Heads heads : {Heads{64, 64}, Heads{4096, 1}}) {
    const Problem problem = problem_of({.keys = 65536, .heads = heads, .head = usual}, options);
    const Schedule schedule = cpu::schedule_forward(problem, kernel_shapes[2], 2);
    const auto holds_first_head = [](const Piece& piece) {
      return piece.kv_heads.begin == 0 && piece.rows.begin == 0;
    };
    const auto first = std::ranges::find_if(schedule.pieces, holds_first_head);
    ASSERT_GT(schedule.pieces.size(), 8U);
    for (const Piece& piece : schedule.pieces) {
      EXPECT_TRUE(holds_first_head(piece) || piece.cost < first->cost / 100);
    }
  }
}

TEST(Schedule, GivesEachOfTwoWorkersOnePieceOfABriefCall) {
  const Problem problem = problem_of({.keys = 64, .heads = {12, 12}, .head = usual});
  const Schedule schedule = cpu::schedule_forward(problem, kernel_shapes[2], 64);
  EXPECT_TRUE(schedule.is_brief);
  EXPECT_EQ(schedule.workers, 2);
  EXPECT_EQ(schedule.pieces.size(), 2U);
  const Problem longer = problem_of({.keys = 1024, .heads = {12, 12}, .head = usual});
  EXPECT_FALSE(cpu::schedule_forward(longer, kernel_shapes[2], 64).is_brief);
}

TEST(Schedule, JoinsTinySequences) {
  const Problem problem =
      problem_of({.batch = {5000}, .queries = 3, .keys = 3, .heads = {4, 4}, .head = usual});
  EXPECT_LE(cpu::schedule_forward(problem, kernel_shapes[2], 2).pieces.size(), 40U);
  expect_sound(problem);
}

TEST(Schedule, WakesNoThreadForATinyCall) {
  const Problem problem = problem_of({.keys = 16, .heads = {2, 2}, .head = usual});
  for (const KernelShape shape : kernel_shapes) {
    EXPECT_EQ(cpu::schedule_forward(problem, shape, 64).workers, 1);
  }
}

}  // namespace
}  // namespace rapt::test
