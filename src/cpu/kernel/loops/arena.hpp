#pragma once

#include <cstddef>

#include "cpu/kernel/simd/vector.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr int cache_line_bytes = 64;

template <class T>
struct Span {
  T* data;
  std::ptrdiff_t size;

  T* begin() const { return data; }
  T* end() const { return data + size; }
  T& operator[](std::ptrdiff_t i) const { return data[i]; }
};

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

  template <class T>
  Span<T> take_span(std::ptrdiff_t count) {
    return {take<T>(count), count};
  }

  std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

/// Arrays of one length, side by side.
template <class T>
class Table {
 public:
  Table(Arena& arena, std::ptrdiff_t arrays, int length)
      : data_(arena.take<T>(arrays * length)), length_(length) {}

  int length() const { return length_; }
  T* operator[](std::ptrdiff_t n) const { return data_ + n * length_; }

  T* cleared(std::ptrdiff_t n, std::ptrdiff_t arrays = 1) const {
    __builtin_memset(static_cast<void*>((*this)[n]), 0, arrays * length_ * sizeof(T));
    return (*this)[n];
  }

 private:
  T* data_;
  int length_;
};

}  // namespace rapt::cpu::RAPT_ISA
