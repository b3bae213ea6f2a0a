// The vectors that kernels are written over.
//
// Everything in this folder is compiled once for each instruction set, into the namespace named by
// RAPT_ISA, and calls no inline function from outside it: the linker would keep one copy of such a
// function, perhaps one with instructions that this processor lacks. A test checks the objects.
//
// The instruction set's header gives Real, lanes and the register tile. It may also overload any
// of the templates under "Primitives", which are the portable forms; an overload wins.
#pragma once

#include <cstdint>
#include <type_traits>

#include RAPT_ISA_HEADER
#include "cpu/isa/vector_type.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr bool is_single = std::is_same_v<Real, float>;
inline constexpr Real infinity = static_cast<Real>(__builtin_huge_val());

using Vec = Vector<Real, lanes>;
using Floats = Vector<float, lanes>;
using Words = Vector<std::uint32_t, lanes>;
using Halves = Vector<std::uint16_t, lanes>;
using Bytes = Vector<std::int8_t, lanes>;

/// Unsigned integers as wide as Real, so that comparing them selects among Vecs.
using Bit = std::conditional_t<is_single, std::uint32_t, std::uint64_t>;
using Bits = Vector<Bit, lanes>;
using Mask = decltype(Vec{} == Vec{});

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T ceil_div(T n, int step) {
  return (n + step - 1) / step;
}

template <class T>
constexpr T round_up(T n, int step) {
  return ceil_div(n, step) * step;
}

template <int count>
[[gnu::always_inline]] inline void unrolled(const auto& body) {
#pragma GCC unroll 16
  for (int n = 0; n < count; ++n) body(n);
}

/// `x` in every lane. Subtracting zero, unlike adding it, changes no number and so costs nothing.
inline Vec splat(Real x) { return x - Vec{}; }

inline Vec abs(Vec x) { return Vec(Bits(x) & ~Bits(splat(-0.0))); }

inline Mask is_finite(Vec x) { return x * 0 == 0; }

/// Holds in the first `count` lanes.
[[gnu::always_inline]] inline Mask lanes_before(int count) {
  Vec numbers{};
  unrolled<lanes>([&](int lane) { numbers[lane] = static_cast<Real>(lane); });
  return numbers < static_cast<Real>(count);
}

// Primitives

/// Whether a comparison of vectors held in any lane.
template <class Mask>
bool any(Mask mask) {
  for (int lane = 1; lane < lanes; ++lane) mask[0] |= mask[lane];
  return mask[0] != 0;
}

template <class V>
V multiply_add(V a, V b, V c) {
  return a * b + c;
}

/// b if either is NaN, as on x86.
template <class V>
V greater_of(V a, V b) {
  return a > b ? a : b;
}

inline constexpr int fraction_bits = is_single ? 23 : 52;
inline constexpr int exponent_bias = is_single ? 127 : 1023;

/// Adding this leaves round(t) plus the exponent bias in the low bits of the sum.
inline constexpr Real rounder = static_cast<Real>(Bit{3} << (fraction_bits - 1)) + exponent_bias;

/// `t`, but no lower than the exponent whose power of two has the bits of zero. NaN stays.
inline Vec clamp_exponent(Vec t) { return greater_of(splat(-exponent_bias), t); }

/// t - round(t), from -1/2 to 1/2; 0 for -inf.
template <class V>
V fraction_of(V t) {
  const V clamped = clamp_exponent(t);
  return clamped - ((clamped + rounder) - rounder);
}

/// x · 2^round(t), for t up to the largest exponent; 0 where the power underflows.
template <class V>
V times_exp2_of_whole(V x, V t) {
  return x * V(Bits(clamp_exponent(t) + rounder) << fraction_bits);
}

template <class H>
Words widen(H halves) {
  return __builtin_convertvector(halves, Words);
}

template <class H>
Floats from_bfloat16(H halves) {
  return Floats(widen(halves) << 16);
}

template <class B>
Vector<std::uint16_t, sizeof(B)> extend_sign(B bytes) {
  return __builtin_convertvector(bytes, Vector<std::uint16_t, sizeof(B)>);
}

template <class B>
Vector<std::int32_t, lanes> widen_signed(B bytes) {
  return __builtin_convertvector(bytes, Vector<std::int32_t, lanes>);
}

template <class W>
Bytes low_bytes(W words) {
  return __builtin_convertvector(words, Bytes);
}

// The two float16 conversions never form a subnormal float, as kernels flush those to zero.

template <class H>
Floats from_float16(H halves) {
  const Words bits = widen(halves);
  const Words exponent = bits & 0x7c00;
  Words wide = ((bits & 0x7fff) << 13) + ((127 - 15) << 23);
  wide = exponent == 0x7c00 ? wide | 0x7f800000 : wide;
  // A subnormal is read as if it had the lowest normal exponent, less that exponent's leading 1.
  wide = exponent == 0 ? Words(Floats(wide + (1 << 23)) - 0x1p-14F) : wide;
  return Floats(wide | (bits & 0x8000) << 16);
}

template <class F>
Halves to_float16(F x) {
  const Words bits = Words(x) & 0x7fffffff;
  const Words normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats near 1/2 are 2^-24 apart, as float16's subnormals are, so the addition rounds to those.
  const Words subnormal = Words(Floats(bits) + 0.5F) & 0x7ff;
  Words narrow = Floats(bits) < 0x1p-14F ? subnormal : normal;
  narrow = Floats(bits) >= 0x1p16F ? Words{} + 0x7c00 : narrow;
  narrow = bits > 0x7f800000 ? Words{} + 0x7e00 : narrow;
  return __builtin_convertvector(narrow | (Words(x) >> 16 & 0x8000), Halves);
}

/// Reads `count` lanes, from 1 up, and no byte beyond them. The other lanes are zero.
template <class V>
void load_first(V& to, const void* from, int count) {
  to = V{};
  __builtin_memcpy(&to, from, count * sizeof to[0]);
}

template <class V>
void store_first(void* to, V from, int count) {
  __builtin_memcpy(to, &from, count * sizeof from[0]);
}

/// Bit i tells whether byte i of these 64 is not zero.
template <class Byte>
std::uint64_t nonzero_bytes(const Byte* bytes) {
  constexpr std::uint64_t low_bits = 0x7f7f7f7f7f7f7f7f;
  std::uint64_t bits = 0;
  for (int first = 0; first < 64; first += 8) {
    std::uint64_t word = 0;
    for (int i = 0; i < 8; ++i) word |= std::uint64_t{bytes[first + i]} << 8 * i;
    const std::uint64_t top_bits = (((word & low_bits) + low_bits) | word) & ~low_bits;
    bits |= top_bits * 0x0002040810204081 >> 56 << first;  // Gathers the eight into the top byte.
  }
  return bits;
}

/// Tests only the first `count` bytes, from 1 up, and reads no byte beyond them.
template <class Byte>
std::uint64_t nonzero_among(const Byte* bytes, int count) {
  if (count == 64) return nonzero_bytes(bytes);
  Byte padded[64] = {};
  __builtin_memcpy(padded, bytes, count);
  return nonzero_bytes(static_cast<const Byte*>(padded));
}

}  // namespace rapt::cpu::RAPT_ISA
