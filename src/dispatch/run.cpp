#include "dispatch/run.hpp"

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "base/interrupt.hpp"
#include "base/text.hpp"
#include "cpu/threads/pool.hpp"

namespace rapt {
namespace {

/// The pieces of one phase, which workers claim in order.
class Phase {
 public:
  Phase(const Job& job, int number, std::byte* workspace)
      : job_(job), number_(number), workspace_(workspace), pieces_(job.pieces(number)) {}

  int workers() const { return static_cast<int>(std::min<Index>(job_.workers(), pieces_)); }

  void work(int worker) {
    const Watch::Joined joined(watch_);
    for (Index piece = next_++; piece < pieces_; piece = next_++) {
      if (watch_ == nullptr || !watch_->is_stopped()) {
        job_.run_piece(number_, piece, worker, workspace_);
      }
      ++done_;
    }
    if (watch_ == nullptr || workers() < 2) return;
    if (watch_->is_on_own_thread()) {
      watch_the_rest();
    } else if (is_awaited_) {
      const std::scoped_lock lock(mutex_);
      progress_.notify_one();
    }
  }

 private:
  /// Only this thread can hear of an interruption, and another's piece may take minutes. Every
  /// piece has been started by now, so this waits for no task that has yet to be scheduled.
  void watch_the_rest() {
    const auto is_done = [this] { return done_ == pieces_; };
    cpu::spin_until(is_done);
    // Workers that end together would otherwise collide on the mutex, and sleep on it.
    if (is_done()) return;
    is_awaited_ = true;
    std::unique_lock lock(mutex_);
    while (!progress_.wait_for(lock, Watch::period, is_done)) watch_->poll();
  }

  const Job& job_;
  int number_;
  std::byte* workspace_;
  Index pieces_;
  Watch* watch_ = Watch::current();
  std::atomic<Index> next_ = 0;
  std::atomic<Index> done_ = 0;
  std::atomic<bool> is_awaited_ = false;
  std::mutex mutex_;
  std::condition_variable progress_;
};

}  // namespace

void run(const Job& job, std::byte* workspace, ParallelFor parallel_for) {
  for (int number = 0; number < job.phases(); ++number) {
    Phase phase(job, number, workspace);
    if (phase.workers() > 1) {
      parallel_for(phase.workers(), [&](int worker) { phase.work(worker); });
    } else {
      phase.work(0);
    }
    if (const Watch* watch = Watch::current(); watch != nullptr && watch->is_stopped()) {
      throw Interrupted();
    }
  }
}

void run(const Job& job, ParallelFor parallel_for) {
  const std::size_t bytes = job.workspace_bytes() + workspace_alignment;
  const Workspace memory = job.allocate(bytes);
  if (!memory)
    fail<OutOfMemoryError>("there is not enough memory for ", bytes, " bytes of workspace");
  run(job, aligned(memory.get()), parallel_for);
}

void run_alone(const Job& job) {
  run(job, [](int count, Task task) {
    for (int index = 0; index < count; ++index) task(index);
  });
}

}  // namespace rapt
