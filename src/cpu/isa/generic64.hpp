// Any processor, in float64. The register tile is that of generic.hpp.
#pragma once

namespace rapt::cpu::generic64 {

using Real = double;
inline constexpr int lanes = 2;

inline constexpr int register_rows = 4;
inline constexpr int register_vectors = 2;

}  // namespace rapt::cpu::generic64
