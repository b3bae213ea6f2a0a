#include "cpu/threads/pool.hpp"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace rapt::cpu {
namespace {

class Pool {
 public:
  void run(int count, Task task) {
    Request request{.task = task, .count = count, .unfinished = count};
    std::unique_lock lock(mutex_);
    grow(count - 1);
    request.next = waiting_.exchange(&request);
    for (int i = 1; i < count; ++i) work_arrived_.notify_one();
    while (request.claimed < count) serve(request, lock);
    wait(work_done_, lock, [&] { return request.unfinished == 0; });
  }

 private:
  /// One call of run(), on its caller's stack. It is listed until its last index is claimed.
  struct Request {
    Task task;
    int count;
    std::atomic<int> unfinished;
    int claimed = 0;
    Request* next = nullptr;
  };

  template <class Condition>
  static void wait(std::condition_variable& change, std::unique_lock<std::mutex>& lock,
                   const Condition& condition) {
    if (condition()) return;
    lock.unlock();
    spin_until(condition);
    lock.lock();
    change.wait(lock, condition);
  }

  void serve(Request& request, std::unique_lock<std::mutex>& lock) {
    const int index = request.claimed++;
    if (request.claimed == request.count) unlist(request);
    lock.unlock();
    request.task(index);
    lock.lock();
    if (--request.unfinished == 0) work_done_.notify_all();
  }

  void unlist(const Request& request) {
    Request* before = waiting_;
    if (before == &request) {
      waiting_ = request.next;
      return;
    }
    while (before->next != &request) before = before->next;
    before->next = request.next;
  }

  void grow(int threads) noexcept {
    try {
      for (; threads_ < threads; ++threads_) std::thread([this] { work(); }).detach();
    } catch (const std::exception&) {
      // The system has no more threads to give. Those that exist do the work.
      return;
    }
  }

  [[noreturn]] void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      wait(work_arrived_, lock, [this] { return waiting_ != nullptr; });
      serve(*waiting_, lock);
    }
  }

  std::mutex mutex_;  ///< Guards every write. The atomics are also read without it, when spinning.
  std::condition_variable work_arrived_;
  std::condition_variable work_done_;
  std::atomic<Request*> waiting_ = nullptr;
  int threads_ = 0;
};

/// Never destroyed, since its threads outlive main(). A forked child has none of those threads and
/// may find the mutex locked, so it abandons this pool and makes another.
constinit std::atomic<Pool*> current_pool = nullptr;

const int fork_handler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* found = current_pool;
  if (found != nullptr) return *found;
  auto made = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

}  // namespace

void run_on_pool(int count, Task task) {
  if (count > 0) pool().run(count, task);
}

void run_on_pool_if_awake(int count, Task task) {
  using Clock = std::chrono::steady_clock;
  static constinit std::atomic<Clock::time_point> awake_until{};
  if (Clock::now() < awake_until.load(std::memory_order_relaxed)) {
    run_on_pool(count, task);
  } else {
    for (int index = 0; index < count; ++index) task(index);
  }
  awake_until.store(Clock::now() + patience, std::memory_order_relaxed);
}

}  // namespace rapt::cpu
