// Rapt's own pool, and how many threads it uses.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cpu/threads/count.hpp"
#include "cpu/threads/pool.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"

namespace rapt::test {
namespace {

/// A wait that lasts this long would never end.
constexpr std::chrono::seconds forever{60};

bool runs_each_index_once(int count) {
  std::vector<std::atomic<int>> runs(count);
  cpu::run_on_pool(count, [&](int index) { ++runs.at(index); });
  return std::count(runs.begin(), runs.end(), 1) == count;
}

bool runs_at_the_same_time(int count) {
  const auto deadline = std::chrono::steady_clock::now() + forever;
  std::atomic<int> arrived = 0;
  std::atomic<bool> met = true;
  cpu::run_on_pool(count, [&](int) {
    ++arrived;
    while (arrived < count && std::chrono::steady_clock::now() < deadline)
      std::this_thread::yield();
    if (arrived < count) met = false;
  });
  return met;
}

void on_threads(int count, FunctionRef<void(int)> body) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
  for (std::thread& thread : threads) thread.join();
}

testing::AssertionResult holds_in_a_forked_child(const std::function<bool()>& condition) {
  // A thread that is still starting may hold a sanitizer's locks, so each first runs a task.
  EXPECT_TRUE(runs_at_the_same_time(17));
  const pid_t child = fork();
  if (child == 0) {
    alarm(forever.count());
    _exit(condition() ? 0 : 1);
  }
  int status = -1;
  if (child > 0) waitpid(child, &status, 0);
  return testing::AssertionResult(status == 0) << "the child's wait status is " << status;
}

TEST(Pool, RunsEachIndexOnce) {
  for (const int count : {0, 1, 2, 17, 3}) EXPECT_TRUE(runs_each_index_once(count)) << count;
}

TEST(Pool, RunsTasksInParallel) { EXPECT_TRUE(runs_at_the_same_time(4)); }

TEST(Pool, RunsEachIndexOfBriefJobsOnceWhetherOrNotItIsAwake) {
  for (int round = 0; round < 200; ++round) {
    std::vector<std::atomic<int>> runs(3);
    cpu::run_on_pool_if_awake(3, [&](int index) { ++runs.at(index); });
    ASSERT_EQ(std::count(runs.begin(), runs.end(), 1), 3);
  }
}

TEST(Pool, LeavesABriefJobToItsCallerAfterAPause) {
  std::this_thread::sleep_for(10 * cpu::patience);
  cpu::run_on_pool_if_awake(4, [caller = std::this_thread::get_id()](int) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
  });
}

TEST(Pool, ServesManyCallersAtOnce) {
  on_threads(8, [](int caller) {
    for (int round = 0; round < 200; ++round) {
      ASSERT_TRUE(runs_each_index_once(1 + (caller + round) % 6));
    }
  });
}

TEST(Pool, ServesACallFromOneOfItsOwnTasks) {
  cpu::run_on_pool(4, [](int) { EXPECT_TRUE(runs_each_index_once(4)); });
}

TEST(Pool, IsParallelAgainInAChildThatWasForkedWhileItWasBusy) {
  std::atomic<bool> done = false;
  std::atomic<int> rounds = 0;
  std::thread busy([&] {
    for (; !done; ++rounds) cpu::run_on_pool(3, [](int) {});
  });
  // Once its threads exist the pool allocates nothing, so no fork finds a sanitizer's heap locked.
  while (rounds < 100) std::this_thread::yield();
  for (int child = 0; child < 5; ++child) {
    EXPECT_TRUE(holds_in_a_forked_child([] { return runs_at_the_same_time(3); }));
  }
  done = true;
  busy.join();
}

class SharedCall : public testing::Test {
 protected:
  bool gives_the_same_bits() const {
    Factory own;
    return same_bits(run_planned(own, call_, backend_, 2), expected_);
  }

 private:
  Factory make_;
  const std::string backend_ = cpu_backends().front();
  const Call call_ =
      plain_call(make_, {.queries = 128, .keys = 128, .heads = {2, 2}, .head = {32, 32}});
  const Result expected_ = run_planned(make_, call_, backend_, 2);
};

TEST_F(SharedCall, GivesTheSameBitsToManyCallers) {
  on_threads(6, [&](int) { EXPECT_TRUE(gives_the_same_bits()); });
}

TEST_F(SharedCall, GivesTheSameBitsInAForkedChild) {
  EXPECT_TRUE(holds_in_a_forked_child([&] { return gives_the_same_bits(); }));
}

class ThreadCount : public testing::Test {
 protected:
  void TearDown() override { set_num_threads(std::nullopt); }

  const ScopedVariable variable{"OMP_NUM_THREADS", nullptr};
  const int cpus = cpu::usable_cpus();
};

TEST_F(ThreadCount, FollowsOmpNumThreadsUpToTheUsableCpus) {
  EXPECT_EQ(get_num_threads(), cpus);
  for (const char* one : {"1", "1,8"}) {
    variable.set(one);
    EXPECT_EQ(get_num_threads(), 1) << one;
  }
  for (const char* ignored : {"", "0", "-1", "many", "99999999999999999999"}) {
    variable.set(ignored);
    EXPECT_EQ(get_num_threads(), cpus) << ignored;
  }
}

TEST_F(ThreadCount, ThatWasSetOutranksAllElseUntilItIsCleared) {
  variable.set("1");
  set_num_threads(cpus + 3);
  EXPECT_EQ(get_num_threads(), cpus + 3);
  EXPECT_EQ(cpu::thread_count(cpu::ThreadCount{1, "a host"}).count, cpus + 3);
  for (const int bad : {0, -1, cpu::max_threads + 1}) {
    EXPECT_TRUE(throws<ArgumentError>("thread count", [=] { set_num_threads(bad); }));
  }
  EXPECT_EQ(get_num_threads(), cpus + 3);
  set_num_threads(std::nullopt);
  EXPECT_EQ(get_num_threads(), 1);
}

TEST_F(ThreadCount, OfAHostOutranksTheVariable) {
  variable.set("1");
  const cpu::ThreadCount count = cpu::thread_count(cpu::ThreadCount{cpus, "a host"});
  EXPECT_EQ(count.count, cpus);
  EXPECT_EQ(count.source, "a host");
}

/// A made-up tree of control groups.
class Cgroups : public testing::Test {
 protected:
  void SetUp() override {
    root_ = testing::TempDir() + "rapt-cgroups-XXXXXX";
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const char* contents) const {
    const std::filesystem::path path = root_ + "/" + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << contents;
  }

  std::optional<int> cpus() const { return cpu::cgroup_cpus(root_ + "/membership", root_); }

 private:
  std::string root_;
};

TEST_F(Cgroups, SetNoLimitWithoutAQuota) {
  EXPECT_EQ(cpus(), std::nullopt);
  write("membership", "0::/job\n");
  EXPECT_EQ(cpus(), std::nullopt);
  for (const char* contents : {"max 100000\n", "", "nonsense\n", "100000 0\n", "100000\n"}) {
    write("job/cpu.max", contents);
    EXPECT_EQ(cpus(), std::nullopt) << contents;
  }
}

TEST_F(Cgroups, RoundAQuotaUp) {
  write("membership", "0::/\n");
  write("cpu.max", "250000 100000\n");
  EXPECT_EQ(cpus(), 3);
  write("cpu.max", "1000 100000\n");
  EXPECT_EQ(cpus(), 1);
  write("cpu.max", "18446744073709551615 1\n");
  EXPECT_EQ(cpus(), cpu::max_threads);
}

TEST_F(Cgroups, TakeTheTightestQuotaOfAGroupAndItsParents) {
  write("membership", "a line that means nothing\n0::/pods/pod:1/job\n");
  write("pods/cpu.max", "800000 100000\n");
  write("pods/pod:1/cpu.max", "400000 100000\n");
  write("pods/pod:1/job/cpu.max", "600000 100000\n");
  write("pods/pod:2/cpu.max", "100000 100000\n");
  EXPECT_EQ(cpus(), 4);
}

TEST_F(Cgroups, OfVersionOneAreReadFromTheCpuControllerAlone) {
  write("membership", "5:cpuset:/other\n4:cpu,cpuacct:/job\n3:memory:/other\n");
  write("cpu/other/cpu.cfs_quota_us", "100000\n");
  write("cpu/other/cpu.cfs_period_us", "100000\n");
  write("cpu/job/cpu.cfs_quota_us", "-1\n");
  write("cpu/job/cpu.cfs_period_us", "50000\n");
  EXPECT_EQ(cpus(), std::nullopt);
  write("cpu/job/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(cpus(), 2);
}

// In a container without its own namespace, the mount's root is the group that the path names.
TEST_F(Cgroups, FallBackOnTheRootOfTheMount) {
  write("membership", "0::/docker/0123abcd\n");
  write("cpu.max", "200000 100000\n");
  EXPECT_EQ(cpus(), 2);
}

}  // namespace
}  // namespace rapt::test
