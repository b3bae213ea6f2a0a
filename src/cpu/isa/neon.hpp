// AArch64, all of which has NEON.
#pragma once

#include <arm_neon.h>

#include <cstdint>

#include "cpu/isa/vector_type.hpp"

namespace rapt::cpu::neon {

using Real = float;
inline constexpr int lanes = 4;

// 24 sums, 6 vectors and 1 number take 31 of the 32 registers. A step is 24 multiply-adds for 7
// loads, since vectors are loaded two at a time.
inline constexpr int register_rows = 4;
inline constexpr int register_vectors = 6;

using Vec = Vector<Real, lanes>;
using Halves = Vector<std::uint16_t, lanes>;

inline Vec multiply_add(Vec a, Vec b, Vec c) {
  return Vec(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

inline bool any(Vector<std::int32_t, lanes> mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }

inline Vec from_float16(Halves h) { return Vec(vcvt_f32_f16(float16x4_t(h))); }
inline Halves to_float16(Vec x) { return Halves(vcvt_f16_f32(float32x4_t(x))); }

}  // namespace rapt::cpu::neon
