// The processors of avx512.hpp, in float64, with the same register tile.
#pragma once

#include <immintrin.h>

#include "cpu/isa/vector_type.hpp"

namespace rapt::cpu::avx512_64 {

using Real = double;
inline constexpr int lanes = 8;

inline constexpr int register_rows = 8;
inline constexpr int register_vectors = 3;

using Vec = Vector<Real, lanes>;

// The unmasked intrinsics start from an undefined vector, which GCC 12 warns of as uninitialised.
inline constexpr __mmask8 all_lanes = 0xff;

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_pd(a, b, c); }
inline Vec greater_of(Vec a, Vec b) { return _mm512_maskz_max_pd(all_lanes, a, b); }

inline Vec fraction_of(Vec t) { return _mm512_reduce_pd(t, _MM_FROUND_TO_NEAREST_INT); }
inline Vec times_exp2_of_whole(Vec x, Vec t) {
  return _mm512_maskz_scalef_pd(all_lanes, x, t - fraction_of(t));
}

inline void load_first(Vec& to, const void* from, int count) {
  to = _mm512_maskz_loadu_pd(all_lanes >> (lanes - count), from);
}
inline void store_first(void* to, Vec from, int count) {
  _mm512_mask_storeu_pd(to, all_lanes >> (lanes - count), from);
}

inline bool any(decltype(Vec{} == Vec{}) mask) { return _mm512_movepi64_mask(__m512i(mask)) != 0; }

}  // namespace rapt::cpu::avx512_64
