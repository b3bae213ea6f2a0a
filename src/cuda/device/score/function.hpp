// What mask and score functions are printed in terms of. expr/op.hpp gives each operation's
// meaning.
//
// A table is a run of words: its address, or its one value if the host passed that; the address of
// its gradient's sums; and then the size and the stride in bytes of each axis.
#pragma once

#include "cuda/device/utility/elements.hpp"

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

inline constexpr Index lowest_integer = -0x7fffffffffffffff - 1;
inline constexpr Index highest_integer = 0x7fffffffffffffff;

namespace op {

constexpr std::uint32_t bits(int x) { return x; }
constexpr std::uint64_t bits(Index x) { return x; }

template <class T>
constexpr T add(T a, T b) {
  return static_cast<T>(bits(a) + bits(b));
}

template <class T>
constexpr T subtract(T a, T b) {
  return static_cast<T>(bits(a) - bits(b));
}

template <class T>
constexpr T multiply(T a, T b) {
  return static_cast<T>(bits(a) * bits(b));
}

template <class T>
constexpr T negate(T a) {
  return subtract(T{0}, a);
}

template <class T>
constexpr T abs(T a) {
  return a < 0 ? negate(a) : a;
}

/// A divisor of 0 gives 0. The fault is noted apart.
template <class T>
constexpr T floor_divide(T a, T b) {
  if (b == 0 || b == -1) return multiply(a, b);
  return a / b - static_cast<T>(a % b != 0 && (a < 0) != (b < 0));
}

template <class T>
constexpr T remainder(T a, T b) {
  if (b == 0 || b == -1) return 0;
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

constexpr Index shift_left(Index a, Index count) {
  return bits(count) < 64 ? static_cast<Index>(bits(a) << count) : 0;
}

constexpr Index shift_right(Index a, Index count) { return a >> (bits(count) < 64 ? count : 63); }

constexpr Index power(Index base, Index exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  Index product = 1;
  for (std::uint64_t rest = exponent; rest != 0; rest >>= 1, base = multiply(base, base)) {
    if ((rest & 1) != 0) product = multiply(product, base);
  }
  return product;
}

/// NaN if either is.
template <class T>
constexpr T minimum(T a, T b) {
  return a < b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

template <class T>
constexpr T maximum(T a, T b) {
  return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

template <class T>
RAPT_INLINE T real_remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// The floor of the exact quotient, which that of a / b may not be: 1 // 0.1 is 9.
RAPT_INLINE double real_floor_divide(double a, double b) {
  if (b == 0) return a / b;
  const double rest = fmod(a, b);
  const double nearly = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  if (nearly == 0) return copysign(0.0, a / b);
  return nearly - floor(nearly) > 0.5 ? floor(nearly) + 1 : floor(nearly);
}

template <class T>
RAPT_INLINE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

template <class T>
constexpr T chain(T gradient, T slope) {
  return gradient == 0 ? 0 : gradient * slope;
}

template <class T>
constexpr Index truncate(T x) {
  return x >= T{-0x1p63} && x < T{0x1p63} ? static_cast<Index>(x) : lowest_integer;
}

RAPT_INLINE float to_float16(float x) { return float16_value(float16_bits(x)); }
RAPT_INLINE float to_bfloat16(float x) { return bfloat16_value(bfloat16_bits(x)); }

}  // namespace op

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
    const std::uint64_t place = index + (index < 0 ? size : 0);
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
