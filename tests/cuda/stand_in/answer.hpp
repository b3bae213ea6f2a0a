// What the driver's functions have in common: one lock, and refusals that give their reason.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <functional>
#include <stdexcept>
#include <string>

#include "stand_in/inspection.hpp"

namespace rapt::stand_in {

/// cuGetErrorString tells the reason, if the thread's latest refusal has the status asked about.
struct Refusal : std::runtime_error {
  Refusal(CUresult result, const std::string& reason) : runtime_error(reason), status(result) {}

  CUresult status;
};

inline void require(bool condition, CUresult status, const std::string& reason) {
  if (!condition) throw Refusal(status, reason);
}

/// Runs the body of one of the driver's functions, under the lock.
CUresult answer(const std::function<void()>& body) noexcept;

void count(Event event);

/// For state that must outlive the static objects of whoever loaded the driver.
template <class T>
T& lasting() {
  static T& value = *new T;
  return value;
}

}  // namespace rapt::stand_in
