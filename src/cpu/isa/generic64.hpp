// Any processor, in float64. On AArch64 the baseline is all of NEON, so this serves cpu-neon too.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu/isa/vector_type.hpp"

namespace rapt::cpu::generic64 {

using Real = double;
inline constexpr int lanes = 2;
inline constexpr int register_rows = 4;

using Vec = Vector<Real, lanes>;

#ifdef __aarch64__
// 16 sums keep four pipelines of multiply-adds busy.
inline constexpr int register_vectors = 4;

inline Vec multiply_add(Vec a, Vec b, Vec c) {
  return Vec(vfmaq_f64(float64x2_t(c), float64x2_t(a), float64x2_t(b)));
}
#else
// The register tile is that of generic.hpp.
inline constexpr int register_vectors = 2;
#endif

}  // namespace rapt::cpu::generic64
