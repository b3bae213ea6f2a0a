// Calls from many threads at once. They must give the bits of a call that is made alone, and under
// TSan they must not race.
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <thread>

#include "support/accuracy.hpp"
#include "support/entry_points.hpp"
#include "support/fixtures.hpp"

namespace rapt::test {
namespace {

constexpr int callers = 8;

/// They start together.
void on_callers(FunctionRef<void(int caller)> body) {
  std::latch start(callers);
  std::vector<std::thread> threads;
  threads.reserve(callers);
  for (int caller = 0; caller < callers; ++caller) {
    threads.emplace_back([&, caller] {
      start.arrive_and_wait();
      body(caller);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

using Results = std::vector<std::vector<std::byte>>;

Results results_in_any_order(const std::vector<EntryPoint>& entries, int seed,
                             FunctionRef<void(Random&)> between) {
  Factory make(seed);
  Results results(entries.size());
  for (const Index n : make.random().permutation(std::ssize(entries))) {
    const Use use = entries[n].prepare(make);
    between(make.random());
    use.run();
    results[n] = use.results();
  }
  return results;
}

/// The calls that are made alone come last, so that they warm nothing up.
void expect_the_bits_of_calls_alone(FunctionRef<void(Random&)> between) {
  Factory make;
  const std::vector<EntryPoint> entries = entry_points(make);
  std::vector<Results> got(callers);
  on_callers([&](int caller) { got[caller] = results_in_any_order(entries, caller, between); });
  const Results alone = results_in_any_order(entries, 0, [](Random&) {});
  for (const Results& results : got) {
    for (std::size_t n = 0; n < entries.size(); ++n) {
      EXPECT_TRUE(results[n] == alone[n]) << entries[n].name;
    }
  }
}

TEST(FirstUseByManyThreads, GivesTheBitsOfCallsAlone) {
  expect_the_bits_of_calls_alone([](Random&) {});
}

TEST(ManyThreads, GetTheBitsOfCallsAloneWhileTheThreadCountChanges) {
  expect_the_bits_of_calls_alone(
      [](Random& random) { set_num_threads(random.pick<std::optional<int>>({{}, 1, 2, 3, 6})); });
  set_num_threads(std::nullopt);
}

TEST(ManyThreads, EachHaveTheirOwnScopedBackEnd) {
  Factory make;
  const Call call = plain_call(make, {.queries = 30, .keys = 70});
  const std::vector<std::string> names = cpu_backends();
  const std::string usual = explain(call.q, call.k, call.v).backend;
  on_callers([&](int caller) {
    Factory own;
    for (std::size_t round = 0; round < names.size(); ++round) {
      EXPECT_EQ(explain(call.q, call.k, call.v).backend, usual);
      const std::string& name = names[(caller + round) % names.size()];
      const UseBackend scope(name);
      const MutableTensorView out = outputs_for(own, call).out;
      attention(call.q, call.k, call.v, out);
      EXPECT_TRUE(same_bits(out, run(own, call, name).out)) << name;
    }
  });
}

TEST(ManyThreads, MayShareOutThePiecesOfOnePlan) {
  Factory make;
  const Call call =
      plain_call(make, {.batch = {2}, .queries = 4, .keys = 2500, .heads = {4, 2}, .head = {8, 8}});
  const Result result = outputs_for(make, call);
  const Plan plan = plan_into(result, call, "cpu-generic", callers);
  ASSERT_GT(plan.workers(), 2);
  ASSERT_EQ(plan.phases(), 2);
  const std::span<std::byte> workspace = make.poisoned_bytes(plan.workspace_bytes());
  for (int phase = 0; phase < plan.phases(); ++phase) {
    on_callers([&](int worker) {
      for (Index piece = worker; worker < plan.workers() && piece < plan.pieces(phase);
           piece += plan.workers()) {
        plan.run_piece(phase, piece, worker, workspace);
      }
    });
  }
  EXPECT_TRUE(same_bits(result, run(make, call, "cpu-generic")));
}

TEST(ManyThreads, EachHearOfTheirOwnFaultInASharedFunction) {
  Factory make;
  Call call = plain_call(make, {.queries = 100, .keys = 100, .heads = {4, 4}});
  const Table table(make.normal(DType::f32, {100}));
  call.options.score_mod = [&](const Expr& s, const Expr&, const Expr&, const Expr& p,
                               const Expr&) { return s + table[p]; };
  on_callers([&](int caller) {
    Factory own;
    Call shifted = call;
    shifted.options.q_start = Index{50} * (caller % 2);
    const auto attend = [&] { run_planned(own, shifted, "cpu-generic", 3); };
    if (caller % 2 == 0) {
      EXPECT_NO_THROW(attend());
    } else {
      EXPECT_TRUE(throws<IndexError>("100", attend));
    }
  });
}

TEST(ManyThreads, MayBuildOnOneExpressionAndBeTheLastToDropIt) {
  Expr sum = 0;
  for (int n = 1; n <= 100; ++n) sum += n;
  std::vector<std::optional<Expr>> copies(callers, std::exchange(sum, 0));
  on_callers([&](int caller) {
    const Expr own = std::exchange(copies[caller], std::nullopt).value_or(0);
    const Function function = [&](const Expr&, const Expr&, const Expr&, const Expr& j) {
      return j < own - 5049 + caller;
    };
    EXPECT_EQ(std::ranges::count(BlockMask(function, 1, 20).blocks(1, 1), BlockKind::full),
              1 + caller);
  });
}

}  // namespace
}  // namespace rapt::test
