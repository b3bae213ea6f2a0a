// x86-64 with AVX-512 F, DQ, BW and VL: Intel servers since Skylake, AMD since Zen 4.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/isa/amx.hpp"
#include "cpu/isa/vector_type.hpp"

#define RAPT_MULTIPLIES_PAIRS

namespace rapt::cpu::avx512 {

using Real = float;
inline constexpr int lanes = 16;

// 24 sums of the 32 registers. A step is 24 multiply-adds for 11 loads.
inline constexpr int register_rows = 8;
inline constexpr int register_vectors = 3;

using Vec = Vector<Real, lanes>;
using Halves = Vector<std::uint16_t, lanes>;
using Bytes = Vector<std::int8_t, lanes>;

// The unmasked intrinsics start from an undefined vector, which GCC 12 warns of as uninitialised.
inline constexpr __mmask16 all_lanes = 0xffff;

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec greater_of(Vec a, Vec b) { return _mm512_maskz_max_ps(all_lanes, a, b); }

// Both instructions treat infinities as wanted, so nothing is clamped.
inline Vec fraction_of(Vec t) { return _mm512_reduce_ps(t, _MM_FROUND_TO_NEAREST_INT); }
inline Vec times_exp2_of_whole(Vec x, Vec t) {
  return _mm512_maskz_scalef_ps(all_lanes, x, t - fraction_of(t));
}

inline Vector<std::uint32_t, lanes> widen(Halves h) {
  return Vector<std::uint32_t, lanes>(_mm512_maskz_cvtepu16_epi32(all_lanes, __m256i(h)));
}
inline Halves extend_sign(Bytes b) { return Halves(_mm256_cvtepi8_epi16(__m128i(b))); }
inline Vector<std::uint16_t, 2 * lanes> extend_sign(Vector<std::int8_t, 2 * lanes> b) {
  return Vector<std::uint16_t, 2 * lanes>(_mm512_cvtepi8_epi16(__m256i(b)));
}
inline Vector<std::int32_t, lanes> widen_signed(Bytes b) {
  return Vector<std::int32_t, lanes>(_mm512_maskz_cvtepi8_epi32(all_lanes, __m128i(b)));
}
inline Bytes low_bytes(Vector<std::uint32_t, lanes> words) {
  return Bytes(_mm512_maskz_cvtepi32_epi8(all_lanes, __m512i(words)));
}
inline Vec from_bfloat16(Halves h) {
  constexpr Vector<std::uint32_t, lanes> lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Vec(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(lane << 16),
                                            _mm512_castsi256_si512(__m256i(h))));
}
inline Vec from_float16(Halves h) { return _mm512_maskz_cvtph_ps(all_lanes, __m256i(h)); }
inline Halves to_float16(Vec x) {
  return Halves(_mm512_maskz_cvtps_ph(all_lanes, x, _MM_FROUND_TO_NEAREST_INT));
}

inline void load_first(Vec& to, const void* from, int count) {
  to = _mm512_maskz_loadu_ps(all_lanes >> (lanes - count), from);
}
inline void load_first(Halves& to, const void* from, int count) {
  to = Halves(_mm256_maskz_loadu_epi16(all_lanes >> (lanes - count), from));
}
inline void load_first(Bytes& to, const void* from, int count) {
  to = Bytes(_mm_maskz_loadu_epi8(all_lanes >> (lanes - count), from));
}
inline void store_first(void* to, Vec from, int count) {
  _mm512_mask_storeu_ps(to, all_lanes >> (lanes - count), from);
}
inline void store_first(void* to, Halves from, int count) {
  _mm256_mask_storeu_epi16(to, all_lanes >> (lanes - count), __m256i(from));
}
inline void store_first(void* to, Bytes from, int count) {
  _mm_mask_storeu_epi8(to, all_lanes >> (lanes - count), __m128i(from));
}

inline bool any(Vector<std::int32_t, lanes> mask) {
  return _mm512_movepi32_mask(__m512i(mask)) != 0;
}

inline std::uint64_t nonzero_among(const unsigned char* bytes, int count) {
  const __m512i all = _mm512_maskz_loadu_epi8(~__mmask64{0} >> (64 - count), bytes);
  return _mm512_test_epi8_mask(all, all);
}
inline std::uint64_t nonzero_bytes(const unsigned char* bytes) { return nonzero_among(bytes, 64); }

// Pairs of bfloat16, the first in the low half of its word. The two instructions of AVX512-BF16 are
// in assembly language for the reason that amx.hpp gives.

using Words = Vector<std::uint32_t, lanes>;

/// c + a.second · b.second + a.first · b.first.
inline Vec multiply_add(Words a, Words b, Vec c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

/// The numbers of `first` and then those of `second`, rounded, so that neighbours form the pairs.
inline Words pair_neighbours(Vec first, Vec second) {
  Words both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

/// Rounds `first` and `second`, and makes a pair of each lane.
inline Words pair_lanes(Vec first, Vec second) {
  constexpr Vector<std::uint16_t, 2 * lanes> order{0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                   21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                   11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return Words(_mm512_permutexvar_epi16(__m512i(order), __m512i(pair_neighbours(first, second))));
}

/// Reads `count` numbers, from 1 up, and no byte beyond them. The others are zero.
inline Words load_pairs(const void* from, int count) {
  return Words(_mm512_maskz_loadu_epi16(~__mmask32{0} >> (2 * lanes - count), from));
}

}  // namespace rapt::cpu::avx512
