#pragma once

#include "base/index.hpp"

namespace rapt::cpu {

/// The smallest in common use.
inline constexpr Index least_level_two_bytes = Index{512} * 1024;

/// The size of one core's L2 cache, as far as schedules should count on it. It changes no bit of a
/// result.
Index level_two_bytes();

}  // namespace rapt::cpu
