// The micro-kernels of one instruction set, behind plain functions, so that no inline code of the
// benchmark library is built with instructions that the processor may lack.
#pragma once

#include <cstddef>

namespace rapt::bench {

struct Case {
  const char* name;
  const char* feature;  ///< One that it needs beyond its instruction set's, or null.
  const char* unit;

  /// Runs `count` times on one strip and one tile, which stay in the cache. `memory` is zeroed, and
  /// aligned to a page. Returns how many units of work that was.
  double (*run)(int channels, long count, std::byte* memory);
};

inline constexpr std::size_t memory_bytes = std::size_t{1} << 20;

struct Cases {
  const Case* first;
  int count;
};

// clang-format off
namespace generic { extern const Cases cases; }
namespace avx2    { extern const Cases cases; }
namespace avx512  { extern const Cases cases; }
namespace neon    { extern const Cases cases; }
// clang-format on

}  // namespace rapt::bench
