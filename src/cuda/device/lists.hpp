// Brings a list from the host by way of the parameter. Unlike a copy from the host's memory, that
// never waits, and a captured graph keeps the numbers.
#pragma once

#include "cuda/device/utility/basics.hpp"
#include "portable/calls.hpp"

namespace rapt::gpu {

RAPT_INLINE void store_list(const Parameter<List>& call) {
  for (int n = thread_index(); n < call.count; n += simple_threads) call.to[n] = call.numbers[n];
}

}  // namespace rapt::gpu
