#pragma once

#include <chrono>
#include <thread>

namespace rapt::cpu {

/// Waking a sleeping thread takes about this long, so waiting this long first at most doubles the
/// cost, and calls that follow each other closely find the threads awake.
inline constexpr std::chrono::microseconds patience{50};

template <class Condition>
void spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

}  // namespace rapt::cpu
