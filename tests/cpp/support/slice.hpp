// The share of the long sweeps that a run takes.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "support/random.hpp"

namespace rapt::test {

/// Whether to run this case of a long sweep. All are run, unless RAPT_TEST_SLICE=n asks for one in
/// n: the same ones every time, and in no pattern that a sweep's own could match.
inline bool is_in_slice(Index number) {
  static const int slices = [] {
    const char* asked = std::getenv("RAPT_TEST_SLICE");
    const int count = asked == nullptr ? 1 : std::stoi(asked);
    if (count < 1) throw std::invalid_argument("RAPT_TEST_SLICE must be at least 1");
    return count;
  }();
  // Not the number itself, which seeds the case: the slice would then fix the case's first draw.
  return Random(~static_cast<std::uint64_t>(number)).chance(1.0 / slices);
}

}  // namespace rapt::test
