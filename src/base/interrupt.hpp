// Lets a host stop long work, as Python must on Ctrl-C. Loops ask is_interrupted() now and then,
// and leave their results unfinished if it says so.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

namespace rapt {

/// Thrown once all the work has stopped.
class Interrupted : public std::exception {};

/// While it lives, work that this thread starts may be interrupted.
class Watch {
 public:
  /// `is_asked_to_stop` is called on this thread alone, and at most once in each period.
  explicit Watch(bool (*is_asked_to_stop)()) noexcept;
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  /// Asking may wait for Python's lock, for 5 ms if another thread is busy.
  static constexpr std::chrono::milliseconds period{100};

  /// The one that this thread works under, or null.
  static Watch* current() noexcept;

  /// While it lives, this thread works under `watch`, which may be another thread's, or null.
  class Joined {
   public:
    explicit Joined(Watch* watch) noexcept;
    Joined(const Joined&) = delete;
    Joined& operator=(const Joined&) = delete;
    ~Joined();

   private:
    Watch* outer_;
  };

  bool is_on_own_thread() const noexcept { return std::this_thread::get_id() == thread_; }
  bool is_stopped() const noexcept { return is_stopped_.load(std::memory_order_relaxed); }

  /// Asks the host, if it is time to.
  bool poll() noexcept;

 private:
  bool (*is_asked_to_stop_)();
  std::thread::id thread_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_ = std::chrono::steady_clock::now() + period;
  std::atomic<bool> is_stopped_ = false;
  Watch* outer_;
};

/// Asking costs about as much as reading the clock. It is not inline, so kernels may call it.
bool is_interrupted() noexcept;

/// Reads the clock at only one call in eight, for steps that may be as short as that reading.
bool is_interrupted_lazily() noexcept;

}  // namespace rapt
