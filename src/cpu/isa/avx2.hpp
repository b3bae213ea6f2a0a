// x86-64 with AVX2, FMA and F16C: Intel since Haswell, AMD since Excavator.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/isa/vector_type.hpp"

namespace rapt::cpu::avx2 {

using Real = float;
inline constexpr int lanes = 8;

// 12 sums, 3 vectors and 1 broadcast fill the 16 registers.
inline constexpr int register_rows = 4;
inline constexpr int register_vectors = 3;

using Vec = Vector<Real, lanes>;
using Halves = Vector<std::uint16_t, lanes>;
using Bytes = Vector<std::int8_t, lanes>;

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec greater_of(Vec a, Vec b) { return _mm256_max_ps(a, b); }

inline Vector<std::uint32_t, lanes> widen(Halves h) {
  return Vector<std::uint32_t, lanes>(_mm256_cvtepu16_epi32(__m128i(h)));
}
inline __m128i low_half(Bytes b) { return _mm_cvtsi64_si128(__builtin_bit_cast(std::int64_t, b)); }
inline Halves extend_sign(Bytes b) { return Halves(_mm_cvtepi8_epi16(low_half(b))); }
inline Vector<std::uint16_t, 2 * lanes> extend_sign(Vector<std::int8_t, 2 * lanes> b) {
  return Vector<std::uint16_t, 2 * lanes>(_mm256_cvtepi8_epi16(__m128i(b)));
}
inline Vector<std::int32_t, lanes> widen_signed(Bytes b) {
  return Vector<std::int32_t, lanes>(_mm256_cvtepi8_epi32(low_half(b)));
}
inline Bytes low_bytes(Vector<std::uint32_t, lanes> words) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
  const __m256i all = _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x(0x400000000));
  return __builtin_bit_cast(Bytes, _mm_cvtsi128_si64(_mm256_castsi256_si128(all)));
}
inline Vec from_bfloat16(Halves h) {
  // From memory the broadcast is only a load, which leaves one shuffle and no shift.
  constexpr Vector<std::uint32_t, lanes> lane{0, 1, 2, 3, 4, 5, 6, 7};
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(h)),
                                 __m256i(lane * 0x02020000 + 0x01008080)));
}
inline Vec from_float16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
inline Halves to_float16(Vec x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline bool any(Vector<std::int32_t, lanes> mask) { return _mm256_movemask_ps(Vec(mask)) != 0; }

inline std::uint64_t nonzero_bytes(const unsigned char* bytes) {
  const auto zeros = [](const unsigned char* from) -> std::uint64_t {
    const __m256i half = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    return static_cast<std::uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(half, __m256i{})));
  };
  return ~(zeros(bytes) | zeros(bytes + 32) << 32);
}

}  // namespace rapt::cpu::avx2
