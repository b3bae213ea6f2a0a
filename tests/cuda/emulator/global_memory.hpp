// Kernels are built with ASan and the emulator is not, so it asks before TMA touches global memory.
#pragma once

#include <cstddef>

// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" [[gnu::weak, gnu::visibility("default")]] void* __asan_region_is_poisoned(
    void* first, std::size_t bytes);

namespace rapt::emulator {

/// In a process without ASan, all bytes pass.
inline bool is_allocated(const void* first, std::size_t bytes) {
  return __asan_region_is_poisoned == nullptr ||
         __asan_region_is_poisoned(const_cast<void*>(first), bytes) == nullptr;
}

}  // namespace rapt::emulator
