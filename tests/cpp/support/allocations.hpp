// Watches the heap, through a replacement of operator new.
#pragma once

#include <cstdint>

#include "rapt/threads.hpp"

namespace rapt::test {

/// How many times any thread allocates while `body` runs.
std::int64_t allocations_in(FunctionRef<void()> body);

/// How many allocations, of any thread, have not been freed.
std::int64_t live_allocations();

enum class Shortage : std::uint8_t { brief, lasting };

/// While it lives, this thread's allocation after `successes` others fails. If the shortage lasts,
/// so do all the later ones.
class FailingAllocation {
 public:
  explicit FailingAllocation(std::int64_t successes, Shortage shortage = Shortage::brief);
  FailingAllocation(const FailingAllocation&) = delete;
  FailingAllocation& operator=(const FailingAllocation&) = delete;
  ~FailingAllocation();

  bool happened() const { return successes_ < 0; }

 private:
  std::int64_t successes_;
};

}  // namespace rapt::test
