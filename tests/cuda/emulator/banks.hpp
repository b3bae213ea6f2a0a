// Counts conflicts in the model of 32 banks of 4 bytes.
//
// A warp's access is served in phases of 128 bytes: all lanes at 4 bytes each, 16 lanes at 8, and 8
// lanes at 16, which is also one matrix of `load_matrices`. A phase takes as many passes as the
// most words that it wants from one bank. Lanes that want the same word share it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "emulator/launch.hpp"
#include "emulator/sites.hpp"

namespace rapt::emulator {

class Banks {
 public:
  explicit Banks(const Sites& sites) : sites_(sites) {}

  /// Lanes run one after another, so each one's nth access at a site is taken to be one
  /// instruction.
  void note(Site site, int lane, int place);

  /// Counts what was noted, now that the warp's lanes have met again.
  void settle();

  std::vector<LineUse> use() const;

 private:
  using Places = std::array<int, warp_size>;  // Negative for a lane that takes no part.

  struct Record {
    std::vector<Places> instructions;
    std::array<std::uint32_t, warp_size> accesses{};
    std::int64_t phases = 0;
    std::int64_t conflicts = 0;
  };

  const Sites& sites_;
  std::vector<Record> records_;
  std::vector<Site> unsettled_;
};

}  // namespace rapt::emulator
