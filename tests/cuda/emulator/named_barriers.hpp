// The barriers from 1 to 15, at which whole warps meet.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "emulator/clocks.hpp"
#include "emulator/complaint.hpp"

namespace rapt::emulator {

class NamedBarriers {
 public:
  NamedBarriers(Clocks& clocks, Complaint& complain) : clocks_(clocks), complain_(complain) {}

  void begin_block() { barriers_ = {}; }

  /// Returns a bit for each waiting warp that may now go on, or nothing after a complaint.
  std::optional<std::uint32_t> arrive(int warp, int name, int threads, bool waits);

  std::string state_of(int name) const;

 private:
  struct Barrier {
    int threads = 0;
    std::uint32_t arrived = 0;
    std::uint32_t waiting = 0;
    Gathering released;
  };

  bool admits(int warp, int name, int threads);

  Clocks& clocks_;
  Complaint& complain_;
  std::array<Barrier, 16> barriers_;
};

}  // namespace rapt::emulator
