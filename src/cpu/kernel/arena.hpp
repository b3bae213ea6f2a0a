#pragma once

#include <cstddef>

#include "cpu/kernel/vector.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr int cache_line_bytes = 64;

/// Hands out a worker's scratch memory, uninitialised. Over a null address it only counts, so the
/// code that lays a workspace out is also the code that sizes it.
class Arena {
 public:
  explicit Arena(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(std::ptrdiff_t count) {
    static_assert(std::is_trivial_v<T>);
    std::byte* first = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count * sizeof(T), cache_line_bytes);
    return reinterpret_cast<T*>(first);
  }

  std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

}  // namespace rapt::cpu::RAPT_ISA
