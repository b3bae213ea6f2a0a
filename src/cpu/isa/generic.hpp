// Any processor: 16-byte vectors, which the compiler lowers to what the baseline has.
#pragma once

namespace rapt::cpu::generic {

using Real = float;
inline constexpr int lanes = 4;

// 8 sums leave room, in the 16 registers of SSE2, for the products that it cannot fuse.
inline constexpr int register_rows = 4;
inline constexpr int register_vectors = 2;

}  // namespace rapt::cpu::generic
