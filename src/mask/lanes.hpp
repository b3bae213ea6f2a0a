// Operations on 64 values at a time, as loops that a compiler vectorises for any processor. The
// values are int32, int64 or double, and bools are the bits of a word.
//
// Some lanes hold pairs that do not matter, with any values, so nothing here may overflow or trap.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "expr/op.hpp"
#include "mask/block.hpp"
#include "portable/arithmetic.hpp"

namespace rapt::mask::lanes {

inline constexpr int count = block_size;
inline constexpr int half = count / 2;

template <class T, class Make>
[[gnu::always_inline]] inline void fill(T* __restrict out, const Make& make) {
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 here is a number, and keeps its sign.
  for (int lane = 0; lane < count; ++lane) out[lane] = static_cast<T>(make(lane));
}

/// A table of single bits keeps shifts by the lane's number, which SSE2 lacks, out of the loops.
inline constexpr auto single_bits = [] {
  std::array<std::uint32_t, half> bits{};
  for (std::size_t n = 0; n < bits.size(); ++n) bits[n] = std::uint32_t{1} << n;
  return bits;
}();

/// `test` takes a lane's number, and looks at values of type T.
template <class T, class Test>
[[gnu::always_inline]] inline Word bits_where(const Test& test) {
  std::uint32_t low = 0;
  std::uint32_t high = 0;
  // Were it unrolled whole, the loop would not be vectorised.
#pragma GCC unroll 8
  for (int lane = 0; lane < half; ++lane) {
    if constexpr (sizeof(T) == sizeof low) {
      low |= single_bits[lane] & (0U - static_cast<std::uint32_t>(test(lane)));
      high |= single_bits[lane] & (0U - static_cast<std::uint32_t>(test(half + lane)));
    } else {  // These stay scalar with SSE2, where carrying each bit in is the shorter way.
      low += low + static_cast<std::uint32_t>(test(half - 1 - lane));
      high += high + static_cast<std::uint32_t>(test(count - 1 - lane));
    }
  }
  return Word{high} << half | low;
}

/// Which of 64 bytes are not zero.
inline Word nonzero_bytes(const std::byte* bytes) {
  constexpr Word low_seven = 0x7f7f7f7f7f7f7f7f;
  Word bits = 0;
  for (int first = 0; first < count; first += 8) {
    Word eight = 0;
    std::memcpy(&eight, bytes + first, sizeof eight);
    const Word tops = (((eight & low_seven) + low_seven) | eight) & ~low_seven;
    bits |= (tops * 0x0002040810204081 >> 56) << first;  // Gathers the top bits in the last byte.
  }
  return bits;
}

template <class T>
Word zeros(const T* a) {
  return bits_where<T>([=](int lane) { return a[lane] == 0; });
}

/// Whether each lane is one more than the last.
template <class Int>
bool are_consecutive(const Int* a) {
  using Bits = std::make_unsigned_t<Int>;
  Bits differences = 0;
  for (int lane = 0; lane < count; ++lane) {
    differences |= static_cast<Bits>(a[lane]) - static_cast<Bits>(a[0]) - static_cast<Bits>(lane);
  }
  return differences == 0;
}

template <class T>
Word compare(expr::Op op, const T* a, const T* b) {
  if (op == expr::Op::less) return bits_where<T>([=](int lane) { return a[lane] < b[lane]; });
  if (op == expr::Op::less_equal)
    return bits_where<T>([=](int lane) { return a[lane] <= b[lane]; });
  return bits_where<T>([=](int lane) { return a[lane] == b[lane]; }) ^
         all_bits_if(op == expr::Op::not_equal);
}

template <class T>
void select(Word choice, const T* a, const T* b, T* __restrict out) {
  for (int first = 0; first < count; first += half) {
    const auto bits = static_cast<std::uint32_t>(choice >> first);
    for (int lane = 0; lane < half; ++lane) {
      const T if_true = a[first + lane];
      const T if_false = b[first + lane];
      out[first + lane] = (bits & single_bits[lane]) != 0 ? if_true : if_false;
    }
  }
}

/// A double's quotient of 32-bit integers is near enough to truncate, and it vectorises.
inline void divide(expr::Op op, const std::int32_t* a, const std::int32_t* b,
                   std::int32_t* __restrict out) {
  const auto ones_if = [](bool condition) { return -static_cast<std::int32_t>(condition); };
  const std::int32_t wants_quotient = ones_if(op == expr::Op::floor_divide);
  fill(out, [=](int lane) {
    // Neither the lowest number nor a divisor of 0 is in a lane that matters.
    const std::int32_t x = a[lane] - ones_if(a[lane] == std::numeric_limits<std::int32_t>::min());
    const std::int32_t y = b[lane] - ones_if(b[lane] == 0);
    const auto quotient = static_cast<std::int32_t>(static_cast<double>(x) / y);
    const std::int32_t rest = x - quotient * y;
    const std::int32_t borrow = ones_if(rest != 0) & ones_if((rest ^ y) < 0);
    return ((quotient + borrow) & wants_quotient) | ((rest + (y & borrow)) & ~wants_quotient);
  });
}

inline void divide(expr::Op op, const std::int64_t* a, const std::int64_t* b,
                   std::int64_t* __restrict out) {
  fill(out, [=](int lane) {
    return op == expr::Op::floor_divide ? arithmetic::floor_divide(a[lane], b[lane])
                                        : arithmetic::remainder(a[lane], b[lane]);
  });
}

/// An operation on one or two integers, or false if it has no loop here. With one, `b` is `a`.
template <class Int>
bool apply(expr::Op op, const Int* a, const Int* b, Int* __restrict out) {
  using expr::Op;
  const auto each = [=](const auto& compute) {
    fill(out, [&](int lane) { return compute(a[lane], b[lane]); });
  };
  switch (op) {
    case Op::add: each([](Int x, Int y) { return arithmetic::add(x, y); }); break;
    case Op::subtract: each([](Int x, Int y) { return arithmetic::subtract(x, y); }); break;
    case Op::multiply: each([](Int x, Int y) { return arithmetic::multiply(x, y); }); break;
    case Op::negate: each([](Int x, Int) { return arithmetic::negate(x); }); break;
    case Op::abs: each([](Int x, Int) { return arithmetic::abs(x); }); break;
    case Op::minimum: each([](Int x, Int y) { return arithmetic::minimum(x, y); }); break;
    case Op::maximum: each([](Int x, Int y) { return arithmetic::maximum(x, y); }); break;
    case Op::bit_not: each([](Int x, Int) { return ~x; }); break;
    case Op::bit_and: each([](Int x, Int y) { return x & y; }); break;
    case Op::bit_or: each([](Int x, Int y) { return x | y; }); break;
    case Op::bit_xor: each([](Int x, Int y) { return x ^ y; }); break;
    case Op::shift_left: each([](Int x, Int y) { return arithmetic::shift_left(x, y); }); break;
    case Op::shift_right: each([](Int x, Int y) { return arithmetic::shift_right(x, y); }); break;
    case Op::floor_divide:
    case Op::remainder: divide(op, a, b, out); break;
    default: return false;
  }
  return true;
}

/// An operation on floats, or false if it has no loop here. For those that have, a double rounded
/// to float32 is the float32 result.
inline bool apply(expr::Op op, const double* a, const double* b, double* __restrict out) {
  using expr::Op;
  const auto each = [=](const auto& compute) {
    fill(out, [&](int lane) { return compute(a[lane], b[lane]); });
  };
  switch (op) {
    case Op::add: each([](double x, double y) { return x + y; }); break;
    case Op::subtract: each([](double x, double y) { return x - y; }); break;
    case Op::multiply: each([](double x, double y) { return x * y; }); break;
    case Op::divide: each([](double x, double y) { return x / y; }); break;
    case Op::negate: each([](double x, double) { return -x; }); break;
    case Op::abs: each([](double x, double) { return std::fabs(x); }); break;
    case Op::sqrt: each([](double x, double) { return std::sqrt(x); }); break;
    default: return false;
  }
  return true;
}

inline void round_to_float32(double* values) {
  for (int lane = 0; lane < count; ++lane) values[lane] = static_cast<float>(values[lane]);
}

}  // namespace rapt::mask::lanes
