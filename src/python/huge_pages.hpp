#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

#include "rapt/tensor.hpp"

namespace rapt::python {

/// Asks for huge pages under a new array that has no gaps, as NumPy does for its own. Faulting in a
/// large result's small pages can take a tenth as long as computing it.
inline void prefer_huge_pages([[maybe_unused]] const MutableTensorView& array) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t page_bytes = std::uintptr_t{2} << 20;
  std::uintptr_t bytes = size_of(array.dtype);
  for (const std::int64_t size : array.shape) bytes *= size;
  if (bytes < 2 * page_bytes || array.device.kind != DeviceKind::cpu) return;
  const std::uintptr_t skipped = -reinterpret_cast<std::uintptr_t>(array.data) % page_bytes;
  madvise(static_cast<std::byte*>(array.data) + skipped,
          (bytes - skipped) / page_bytes * page_bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace rapt::python
