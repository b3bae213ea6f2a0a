// The backward schedule is a function of sizes, so it is tested for large machines and long heads.
#include "cpu/jobs/backward_schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "base/text.hpp"
#include "cpu/jobs/backward.hpp"
#include "cpu/jobs/cost.hpp"
#include "support/random_call.hpp"
#include "support/schedules.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using cpu::BackwardPiece;
using cpu::BackwardSchedule;
using cpu::KernelShape;
using cpu::tile_keys;

/// Asks for the gradient of every bias. No other array bears on a schedule.
BackwardSchedule schedule_of(const Problem& problem, KernelShape shape, int threads) {
  BackwardArrays arrays;
  for (const auto& [name, bias, axes] : problem.scoring.biases) {
    arrays.grad_biases.push_back({name, {nullptr, bias.dtype, bias.shape, bias.strides}, axes});
  }
  cpu::Kernels kernels = cpu::generic::kernels;
  kernels.shape = shape;
  return cpu::schedule_backward(problem, arrays, kernels, threads);
}

/// The part of one unit that one piece runs.
struct Step {
  Index phase;
  Index piece;
  cpu::Unit unit;
  Sequence sequence;
  Range rows;
  Range keys;
};

void for_each_step(const Problem& problem, const BackwardSchedule& schedule,
                   const std::function<void(const Step&)>& visit) {
  for (Index phase = 0; phase < std::ssize(schedule.phases); ++phase) {
    for (Index number = 0; number < std::ssize(schedule.phases[phase]); ++number) {
      const BackwardPiece& piece = schedule.phases[phase][number];
      for (Index n = piece.units.begin; n < piece.units.end; ++n) {
        cpu::Unit unit = schedule.units.at(n);
        const Sequence s = problem.sequence(problem.batch.placement(unit.placement));
        for (const Index end = unit.kv_head + unit.kv_heads; unit.kv_head < end; ++unit.kv_head) {
          visit({phase, number, unit, s, piece.is_cell ? piece.rows : Range{0, s.rows()},
                 piece.is_cell ? piece.keys : Range{0, s.keys}});
        }
      }
    }
  }
}

bool is_hidden(const Sequence& s, Range rows, Range keys) {
  return rows.empty() || s.keys_in_band(s.tokens_of(rows)).within(keys).empty();
}

/// Follows the sums of one unit. Each strip must go from the first key to the last, and each tile
/// from the last row to the first, one step a phase, passing over only what the band hides.
class Sums {
 public:
  Sums(const Sequence& s, KernelShape shape)
      : strip_rows_(shape.strip_rows),
        strips_(cpu::ceil_div(s.rows(), strip_rows_), {.next = 0, .last = s.keys}),
        tiles_(cpu::ceil_div(s.keys, tile_keys), {.next = s.rows(), .last = 0}) {}

  void add(const Step& step) {
    const auto& [phase, piece, unit, s, rows, keys] = step;
    ASSERT_TRUE(rows.begin % strip_rows_ == 0 && keys.begin % tile_keys == 0);
    for (Index row = rows.begin; row < rows.end; row += strip_rows_) {
      Sum& sum = strips_.at(row / strip_rows_);
      const Range own = Range{row, row + strip_rows_}.within(rows);
      const Range passed{sum.next, keys.begin};
      ASSERT_TRUE(sum.advance(phase, passed, is_hidden(s, own, passed), keys.end)) << "row " << row;
    }
    for (Index key = keys.begin; key < keys.end; key += tile_keys) {
      Sum& sum = tiles_.at(key / tile_keys);
      const Range own = Range{key, key + tile_keys}.within(keys);
      const Range passed{rows.end, sum.next};
      ASSERT_TRUE(sum.advance(phase, passed, is_hidden(s, passed, own), rows.begin))
          << "key " << key;
    }
  }

  bool are_finished() const {
    const auto is_finished = [](const Sum& sum) { return sum.phase >= 0 && sum.next == sum.last; };
    return std::all_of(strips_.begin(), strips_.end(), is_finished) &&
           std::all_of(tiles_.begin(), tiles_.end(), is_finished);
  }

 private:
  struct Sum {
    Index next;
    Index last;
    Index phase = -1;

    /// The first step clears the sum, so it may pass over nothing.
    bool advance(Index now, Range passed, bool may_pass, Index to) {
      const bool in_order =
          passed.begin == passed.end || (!passed.empty() && phase >= 0 && may_pass);
      next = to;
      return std::exchange(phase, now) < now && in_order;
    }
  };

  Index strip_rows_;
  std::vector<Sum> strips_;
  std::vector<Sum> tiles_;
};

void expect_sound(const Problem& problem, KernelShape shape, int threads) {
  SCOPED_TRACE(text(shape.lanes, " lanes, ", threads, " threads"));
  const BackwardSchedule schedule = schedule_of(problem, shape, threads);
  EXPECT_GE(schedule.workers, 1);
  EXPECT_LE(schedule.workers, threads);

  std::map<std::pair<Index, Index>, Sums> units;
  for_each_step(problem, schedule, [&](const Step& step) {
    if (testing::Test::HasFailure()) return;
    const std::pair unit(step.unit.placement, step.unit.kv_head);
    units.try_emplace(unit, step.sequence, shape).first->second.add(step);
  });
  if (!problem.k.tensor.empty() || !problem.q.tensor.empty()) {
    EXPECT_EQ(std::ssize(units), problem.batch.placements() * problem.heads.kv);
  }
  for (const auto& [unit, sums] : units) ASSERT_TRUE(sums.are_finished());
}

void expect_sound(const Problem& problem) {
  for (const KernelShape shape : kernel_shapes) {
    for (const int threads : {1, 2, 64}) expect_sound(problem, shape, threads);
  }
}

TEST(BackwardSchedule, KeepsTheOrderOfEverySumOfARandomCall) {
  for_random_calls({90'000, 90'040},
                   [](Factory&, const Call& call) { expect_sound(problem_of(call)); });
}

constexpr HeadSizes usual{64, 64};

TEST(BackwardSchedule, KeepsTheOrderOfEverySumOfALargeCall) {
  for (const Options& options :
       {Options{}, Options{.causal = true}, Options{.causal = true, .q_start = Index{-300}},
        Options{.window = {.left = 200, .right = 70}}}) {
    expect_sound(problem_of({.queries = 1001, .keys = 1500, .head = usual}, options));
  }
  expect_sound(problem_of({.queries = 201, .keys = 700, .heads = {15, 3}, .head = usual}));

  constexpr std::array offsets = {7, 100, 100, 1400, 1401, 1990};
  const TensorView view(offsets.data(), {std::ssize(offsets)});
  expect_sound(problem_of({.queries = 2000, .keys = 2000, .head = usual}, {.causal = true},
                          Offsets{view, view}));
}

/// Whether no two pieces of a phase add to one element of one replica of the first bias. Keys are
/// cut only between tiles, so each tile's first stands for it.
bool keeps_bias_apart(const Problem& problem, const BackwardSchedule& schedule) {
  std::map<std::tuple<Index, Index, const std::byte*>, Index> owners;
  bool apart = true;
  for_each_step(problem, schedule, [&](const Step& step) {
    const Index group = problem.heads.group();
    for (Index row = step.rows.begin; row < step.rows.end; ++row) {
      const Index head = step.unit.kv_head * group + row % group;
      for (Index key = step.keys.begin; key < step.keys.end; key += tile_keys) {
        const std::tuple element(step.phase, step.unit.replica,
                                 step.sequence.biases[0].at(head, row / group, key));
        apart &= owners.try_emplace(element, step.piece).first->second == step.piece;
      }
    }
  });
  return apart;
}

TEST(BackwardSchedule, GivesAnElementOfABiasToOnePieceOfAPhase) {
  const Sizes sizes{.batch = {2, 2}, .queries = 17, .keys = 256, .heads = {6, 2}, .head = usual};
  const Dims pairs{2, 2, 6, 17, 256};
  const Pages unread(pairs[0] * contiguous_strides(pairs)[0] * sizeof(float));
  const KernelShape shape = kernel_shapes[1];
  for_each_index({2, 2, 2, 2, 2}, [&](const Dims& shares) {
    const Dims own = broadcast_along(pairs, shares);
    SCOPED_TRACE(text(own));
    const TensorView bias(unread.bytes().data(), DType::f32, own, contiguous_strides(own));
    const Problem problem = problem_of(sizes, {.bias = {bias}});
    for (const int threads : {2, 64}) {
      EXPECT_TRUE(keeps_bias_apart(problem, schedule_of(problem, shape, threads))) << threads;
      expect_sound(problem, shape, threads);
    }
  });
}

/// The share of the threads' time that is spent working, if each claims the next piece when free
/// and all wait for the end of each phase.
double efficiency(const Problem& problem, KernelShape shape, int threads) {
  const BackwardSchedule schedule = schedule_of(problem, shape, threads);
  std::vector<std::vector<double>> work;
  work.reserve(schedule.phases.size());
  for (const auto& pieces : schedule.phases) work.emplace_back(pieces.size());
  double total = 0;
  for_each_step(problem, schedule, [&](const Step& step) {
    const double pairs = pairs_in(step.sequence, step.rows, step.keys, shape);
    work[step.phase][step.piece] += pairs;
    total += pairs;
  });
  double time = 0;
  for (const std::vector<double>& pieces : work) time += time_for(pieces, schedule.workers);
  return total / (threads * time);
}

void expect_balanced(const Options& options) {
  const Problem problem = problem_of({.queries = 32768, .keys = 32768, .head = usual}, options);
  EXPECT_GE(efficiency(problem, kernel_shapes[3], 2), 0.95);
  EXPECT_GE(efficiency(problem, kernel_shapes[3], 64), 2.0 / 3);
}

TEST(BackwardBalance, OfOneHead) { expect_balanced({}); }
TEST(BackwardBalance, OfOneCausalHead) { expect_balanced({.causal = true}); }
TEST(BackwardBalance, OfASlidingWindow) {
  expect_balanced({.causal = true, .window = {.left = 1023}});
}

TEST(BackwardBalance, OfShortSequencesThatShareOneBias) {
  Factory make;
  const Problem problem =
      problem_of({.batch = {64}, .queries = 49, .keys = 49, .heads = {4, 4}, .head = usual},
                 {.bias = {make.normal(DType::f32, {49, 49})}});
  EXPECT_GE(efficiency(problem, kernel_shapes[2], 16), 0.95);
}

TEST(BackwardSchedule, NeedsNoWavefrontWhereThereAreHeadsEnough) {
  const Problem problem =
      problem_of({.batch = {8}, .queries = 2048, .keys = 2048, .heads = {32, 32}, .head = usual});
  EXPECT_EQ(schedule_of(problem, kernel_shapes[2], 64).phases.size(), 1U);
  EXPECT_GE(efficiency(problem, kernel_shapes[2], 64), 0.95);
}

TEST(BackwardWorkspace, GrowsNoFasterThanTheLength) {
  const auto bytes_for = [](Index tokens, int threads) {
    const Problem problem =
        problem_of({.queries = tokens, .keys = tokens, .heads = {3, 3}, .head = usual},
                   {.causal = true, .dropout = 0.1, .seed = 1});
    const BackwardArrays arrays;
    return cpu::BackwardJob(cpu::generic::kernels, problem, arrays, threads).workspace_bytes();
  };
  // Sums in float32 of dQ, dK and dV, for each of the three heads.
  constexpr std::size_t token_bytes = 3 * (3 * 64) * sizeof(float);
  constexpr std::size_t worker_bytes = std::size_t{1} << 20;
  for (const int threads : {1, 2, 16}) {
    for (const Index tokens : {1 << 10, 1 << 15, 1 << 20}) {
      EXPECT_LE(bytes_for(tokens, threads), tokens * token_bytes + threads * worker_bytes)
          << tokens << " tokens, " << threads << " threads";
    }
  }
}

}  // namespace
}  // namespace rapt::test
