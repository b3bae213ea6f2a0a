#include "cpu/caches.hpp"

#include <unistd.h>

#include <algorithm>

namespace rapt::cpu {

Index level_two_bytes() {
  // Past twice the least, a block gains nothing, and the cache may be shared by several cores.
  constexpr Index least = least_level_two_bytes;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index bytes = std::clamp<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE), least, 2 * least);
  return bytes;
#else
  return least;
#endif
}

}  // namespace rapt::cpu
