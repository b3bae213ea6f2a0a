// Threads of control that take turns on one thread of the host.
//
// The sanitizers are not told of a switch, which would cost four times the switch itself. That is
// sound as long as nothing on a fiber throws, and none of its frames has ASan's guards.
#pragma once

#include <cstddef>
#include <span>

/// Saves the caller in `*from`, and resumes `to`.
extern "C" void rapt_switch_fiber(void** from, void* to) noexcept;

namespace rapt::emulator {

/// A stack with a guard page below it.
class Stack {
 public:
  Stack();
  Stack(const Stack&) = delete;
  Stack& operator=(const Stack&) = delete;
  ~Stack();

  /// A fiber that will call `body`, which must not return. It replaces the stack's last one.
  void* start(void (*body)());

  /// All the frames of its fiber, which is not running.
  std::span<const std::byte> frames_of(const void* fiber) const {
    return {static_cast<const std::byte*>(fiber), top()};
  }

 private:
  std::byte* top() const;

  std::byte* memory_;
};

}  // namespace rapt::emulator
