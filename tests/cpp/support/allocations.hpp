// Watches the heap, through a replacement of operator new.
#pragma once

#include <cstdint>

#include "rapt/threads.hpp"

namespace rapt::test {

/// How many times any thread allocates while `body` runs.
std::int64_t allocations_in(FunctionRef<void()> body);

/// While it lives, one of this thread's allocations fails: the one after `successes` others.
class FailingAllocation {
 public:
  explicit FailingAllocation(std::int64_t successes);
  FailingAllocation(const FailingAllocation&) = delete;
  FailingAllocation& operator=(const FailingAllocation&) = delete;
  ~FailingAllocation();

  bool happened() const { return successes_ < 0; }

 private:
  std::int64_t successes_;
};

}  // namespace rapt::test
