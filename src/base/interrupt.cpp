#include "base/interrupt.hpp"

#include <utility>

namespace rapt {
namespace {

thread_local Watch* current_watch = nullptr;

}  // namespace

Watch::Watch(bool (*is_asked_to_stop)()) noexcept
    : is_asked_to_stop_(is_asked_to_stop), outer_(std::exchange(current_watch, this)) {}

Watch::~Watch() { current_watch = outer_; }

Watch* Watch::current() noexcept { return current_watch; }

Watch::Joined::Joined(Watch* watch) noexcept : outer_(std::exchange(current_watch, watch)) {}

Watch::Joined::~Joined() { current_watch = outer_; }

bool Watch::poll() noexcept {
  using Clock = std::chrono::steady_clock;
  if (!is_stopped() && is_on_own_thread() && Clock::now() >= next_) {
    is_stopped_ = is_asked_to_stop_();
    next_ = Clock::now() + period;
  }
  return is_stopped();
}

bool is_interrupted() noexcept { return current_watch != nullptr && current_watch->poll(); }

bool is_interrupted_lazily() noexcept {
  thread_local unsigned calls = 0;
  Watch* const watch = current_watch;
  return watch != nullptr && (++calls % 8 == 0 ? watch->poll() : watch->is_stopped());
}

}  // namespace rapt
