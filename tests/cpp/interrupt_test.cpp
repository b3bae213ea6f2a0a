// A host's way to stop long work.
#include "base/interrupt.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "core/argument.hpp"
#include "cpu/threads/pool.hpp"
#include "dispatch/run.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"

namespace rapt::test {
namespace {

using Clock = std::chrono::steady_clock;

/// Work that has not stopped by then never would.
constexpr std::chrono::seconds too_long{60};

bool always() { return true; }
bool never() { return false; }

/// Each piece calls `work`.
class JobOf : public Job {
 public:
  JobOf(int workers, Index pieces, std::function<void()> work)
      : workers_(workers), pieces_(pieces), work_(std::move(work)) {}

  int workers() const override { return workers_; }
  std::size_t workspace_bytes() const override { return 0; }
  int phases() const override { return 2; }
  Index pieces(int /*phase*/) const override { return pieces_; }
  void run_piece(int /*phase*/, Index /*piece*/, int /*worker*/,
                 std::byte* /*workspace*/) const override {
    work_();
  }

 private:
  int workers_;
  Index pieces_;
  std::function<void()> work_;
};

/// Whether the condition came to hold.
template <class Condition>
bool wait_until(const Condition& condition) {
  for (const auto deadline = Clock::now() + too_long; Clock::now() < deadline;) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

TEST(Interruption, AsksTheHostOnItsOwnThreadAndAtMostOnceInAPeriod) {
  static thread_local int asked;
  asked = 0;
  const auto start = Clock::now();
  Watch watch([] { return ++asked == 2; });
  std::thread other([&] {
    const Watch::Joined joined(&watch);
    EXPECT_TRUE(wait_until(is_interrupted));
    EXPECT_EQ(asked, 0);
  });
  EXPECT_TRUE(wait_until(is_interrupted));
  EXPECT_GE(Clock::now() - start, 2 * Watch::period);
  other.join();
  EXPECT_EQ(asked, 2);
}

TEST(Interruption, EndsWithItsWatchAndReachesNoOtherThread) {
  const Watch outer(never);
  {
    const Watch inner(always);
    ASSERT_TRUE(wait_until(is_interrupted));
    std::thread([] { EXPECT_FALSE(is_interrupted()); }).join();
  }
  EXPECT_EQ(Watch::current(), &outer);
  EXPECT_FALSE(is_interrupted());
}

TEST(Interruption, StartsNoMorePiecesOrPhases) {
  int started = 0;
  const JobOf job(1, 5, [&] {
    ++started;
    EXPECT_TRUE(wait_until(is_interrupted));
  });
  const Watch watch(always);
  EXPECT_THROW(run_alone(job), Interrupted);
  EXPECT_EQ(started, 1);
}

TEST(Interruption, IsHeardAfterTheWatchingThreadHasRunOutOfPieces) {
  const std::thread::id watcher = std::this_thread::get_id();
  std::atomic<bool> other_works = false;
  std::atomic<bool> other_was_stopped = false;
  const JobOf job(2, 2, [&] {
    if (std::this_thread::get_id() == watcher) {
      EXPECT_TRUE(wait_until([&] { return other_works.load(); }));
    } else {
      other_works = true;
      other_was_stopped = wait_until(is_interrupted);
    }
  });
  const Watch watch(always);
  EXPECT_THROW(rapt::run(job, &cpu::run_on_pool), Interrupted);
  EXPECT_TRUE(other_was_stopped);
}

TEST(Interruption, ThatNeverComesLetsEveryPieceRunOnAnyScheduler) {
  std::atomic<int> done = 0;
  const JobOf job(4, 9, [&] { ++done; });
  const Watch watch(never);
  rapt::run(job, &cpu::run_on_pool);
  run_alone(job);
  EXPECT_EQ(done, 2 * 2 * 9);
}

/// Its keys are one broadcast row, so it takes almost no memory.
struct EndlessCall {
  Factory make;
  Call call = plain_call(make, {.queries = 200, .heads = {2, 2}, .head = {8, 8}});
  Options options{.backend = "cpu-generic"};

  EndlessCall() {
    for (MutableTensorView* tokens : {&call.k, &call.v}) {
      tokens->shape[0] = Index{1} << 32;
      tokens->strides[0] = 0;
    }
  }

  void forward() { attention(call.q, call.k, call.v, outputs_for(make, call).out, options); }

  void backward() {
    const TensorView statistics = make.filled(DType::f32, joined(call.lse_shape(), {2}), 1);
    attention_backward(call.q, call.k, call.v, {call.q, statistics},
                       {.out = call.q, .q = make.poisoned(DType::f32, call.q.shape)}, options);
  }
};

void expect_to_stop(FunctionRef<void()> work) {
  const auto start = Clock::now();
  const Watch watch(always);
  EXPECT_THROW(work(), Interrupted);
  EXPECT_LT(Clock::now() - start, too_long);
}

TEST(Interruption, StopsSomeCallersWhileTheOthersFinish) {
  Factory make;
  const Call small = plain_call(make, {.queries = 100, .keys = 100, .heads = {4, 4}});
  const Result expected = run(make, small, "cpu-generic");
  std::atomic<int> working = 3;
  const auto stopped = [&](const std::function<void()>& work) {
    return std::thread([&working, work] {
      expect_to_stop(work);
      --working;
    });
  };
  std::array threads{stopped([] { EndlessCall().forward(); }), stopped([] {
                       EndlessCall endless;
                       endless.call.k.shape[0] = endless.call.v.shape[0] = Index{1} << 22;
                       endless.backward();
                     }),
                     stopped([] {
                       BlockMask([](const Expr&, const Expr&, const Expr& p,
                                    const Expr& j) { return sin(p * j) > 0; },
                                 1 << 20, 1 << 20);
                     })};
  do {
    Factory own;
    const Watch watch(never);
    EXPECT_TRUE(same_bits(run_planned(own, small, "cpu-generic", 3), expected));
  } while (working > 0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace rapt::test
