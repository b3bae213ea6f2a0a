// Runs a kernel that was built for the host. Its blocks run in turn, and each thread is a fiber.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "emulator/services.hpp"

namespace rapt::emulator {

inline constexpr int warp_size = 32;

struct Launch {
  Entry entry;
  const void* parameter;
  std::uint32_t blocks;
  int threads;  ///< Whole warps.
  int shared_bytes;
  int architecture;    ///< 80 for sm_80.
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
