// What every kernel's parameter begins and ends with, and how a kernel reports a fault.
#pragma once

#include <cstdint>

#include "portable/faults.hpp"

namespace rapt::gpu {

inline constexpr int warp_size = 32;

/// No count of sequences, heads, rows or keys is larger, so sums of a few of them fit in an int.
inline constexpr int max_count = 1 << 29;

/// The public function that queued a kernel.
enum class EntryPoint : std::int32_t {
  attention,
  attention_packed,
  attention_cached,
  attention_backward,
  attention_packed_backward,
  attention_tangent,
  attention_packed_tangent,
  attention_backward_tangent,
  attention_packed_backward_tangent,
  weights,
  key_weights,
  write_cache
};

/// The record of a fault lies in host memory, so that the host can look at it without waiting.
struct Fault {
  std::uint64_t is_claimed;
  std::uint64_t is_ready;
  Index call;
  EntryPoint entry_point;
  Finding finding;
};

/// The start of every kernel's parameter.
struct Launch {
  Index first_block;  ///< A grid holds fewer than 2^31 blocks, so more take several launches.
  Index batch_sizes;  ///< With several batch axes, the word at which their sizes begin.

  EntryPoint entry_point;
  Index call;
  Fault* fault;
};

/// Every kernel's parameter ends with the arguments whose number varies, such as a function's
/// tables. They lie in 8-byte words.
template <class Fixed, int count>
struct WithArguments : Fixed {
  Index arguments[count];
};

}  // namespace rapt::gpu
