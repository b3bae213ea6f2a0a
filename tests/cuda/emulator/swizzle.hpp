// The 128-byte swizzle, which TMA and wgmma apply to addresses in shared memory.
#pragma once

namespace rapt::emulator {

inline constexpr int swizzle_row_bytes = 128;
inline constexpr int swizzle_period = 8 * swizzle_row_bytes;

/// The number of a row, among eight, flips the number of each 16-byte chunk in it.
constexpr int swizzled(int address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace rapt::emulator
