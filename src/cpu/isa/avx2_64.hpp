// The processors of avx2.hpp, in float64, with the same register tile.
#pragma once

#include <immintrin.h>

#include "cpu/isa/vector_type.hpp"

namespace rapt::cpu::avx2_64 {

using Real = double;
inline constexpr int lanes = 4;

inline constexpr int register_rows = 4;
inline constexpr int register_vectors = 3;

using Vec = Vector<Real, lanes>;

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_pd(a, b, c); }
inline Vec greater_of(Vec a, Vec b) { return _mm256_max_pd(a, b); }

inline bool any(decltype(Vec{} == Vec{}) mask) { return _mm256_movemask_pd(Vec(mask)) != 0; }

}  // namespace rapt::cpu::avx2_64
