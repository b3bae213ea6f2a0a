#include "cpu/caches.hpp"

#include <unistd.h>

#include <algorithm>

namespace rapt::cpu {

Index level_two_bytes() {
  // The smallest in common use stands for one that is unknown. Past the largest, a block gains
  // nothing, and the cache may be shared by several cores.
  constexpr Index least = Index{512} * 1024;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index bytes = std::clamp<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE), least, 2 * least);
  return bytes;
#else
  return least;
#endif
}

}  // namespace rapt::cpu
