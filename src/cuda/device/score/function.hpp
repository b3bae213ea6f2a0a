// What mask and score functions are printed in terms of. expr/op.hpp gives each operation's
// meaning.
//
// A table is a run of words: its address, or its one value if the host passed that; the address of
// its gradient's sums; and then the size and the stride in bytes of each axis.
#pragma once

#include "cuda/device/utility/elements.hpp"
#include "portable/arithmetic.hpp"

namespace rapt::gpu {

struct Point {
  int b;
  int h;
  Position p;
  int j;
};

template <class T>
struct Answer {
  T value;
  bool is_faulty;
};

template <class T>
RAPT_INLINE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

RAPT_INLINE float to_float16(float x) { return float16_value(float16_bits(x)); }
RAPT_INLINE float to_bfloat16(float x) { return bfloat16_value(bfloat16_bits(x)); }

/// What a table's entry, or a constant, is once the host has put it in a word.
RAPT_INLINE float float_in(Index word) { return float_of_bits(static_cast<std::uint32_t>(word)); }

/// Where a read of a table leads. One that is out of range leads to the first entry, so that the
/// load needs no branch, and the compiler can share it between pairs.
class Entry {
 public:
  template <class... Indices>
  RAPT_INLINE explicit Entry(const Index* table, Indices... indices) : table_(table) {
    [[maybe_unused]] const Index* axis = table;
    (step(axis += 2, indices), ...);
  }

  RAPT_INLINE bool is_faulty() const { return !is_in_range_; }

  RAPT_INLINE const char* address() const {
    return pointer_in<const char>(table_[0]) + (is_in_range_ ? static_cast<Index>(offset_) : 0);
  }

  /// Where its gradient is summed.
  template <class Sum>
  RAPT_INLINE Sum* gradient() const {
    return pointer_in<Sum>(table_[1]) + number_;
  }

 private:
  RAPT_INLINE void step(const Index* axis, Index index) {
    const std::uint64_t size = axis[0];
    const std::uint64_t place = arithmetic::wrap_index(index, axis[0]);
    is_in_range_ = is_in_range_ && place < size;
    offset_ += place * axis[1];
    number_ = number_ * size + place;
  }

  const Index* table_;
  std::uint64_t offset_ = 0;
  std::uint64_t number_ = 0;  ///< In row-major order.
  bool is_in_range_ = true;
};

}  // namespace rapt::gpu
