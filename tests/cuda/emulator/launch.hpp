// Runs a kernel that was built for the host. Each thread is a fiber. Blocks run in turn, or a few
// at once if they were built for sm_90a, since those may wait for each other.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "emulator/services.hpp"

namespace rapt::emulator {

inline constexpr int warp_size = 32;
inline constexpr int warps_in_group = 4;
inline constexpr int warpgroup_size = warps_in_group * warp_size;

struct Launch {
  Entry entry;
  const void* parameter;
  std::uint32_t blocks;
  int threads;  ///< Whole warps.
  int shared_bytes;
  int architecture;  ///< 80 for sm_80.
  bool is_sm_90a;
  std::uint32_t seed;  ///< Picks the order of the blocks, the warps and the lanes.
};

struct LineUse {
  Line line;
  std::int64_t phases;
  std::int64_t conflicts;
};

struct Outcome {
  std::optional<std::string> fault;  ///< The first, at which the kernel was stopped.
  std::vector<LineUse> bank_use;
};

/// One launch runs at a time in a process.
Outcome run(const Launch& launch);

}  // namespace rapt::emulator
