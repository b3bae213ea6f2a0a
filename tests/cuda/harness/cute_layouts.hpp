// Where CUTLASS says that warps and shared memory keep the elements of matrices. This header hides
// CuTe, which is slow to compile.
#pragma once

#include <cstdint>
#include <vector>

namespace rapt::test {

/// For each lane, the number of each element that it holds, in the order of its registers.
using Holdings = std::vector<std::vector<int>>;

/// The elements are numbered m + 16 k in a, n + 8 k in b, and m + 16 n in c.
struct MultiplyLayouts {
  Holdings a;
  Holdings b;
  Holdings c;
};

MultiplyLayouts cute_multiply_layouts(bool is_bfloat16);

/// Of 16-bit elements: the eight at the place that each lane gives, and the eight that it receives.
struct LoadLayouts {
  Holdings given;
  Holdings received;
};

LoadLayouts cute_load_layouts(bool transposed);

/// The eight that each lane gives, and the eight that arrive at its place.
LoadLayouts cute_store_layouts();

/// For 128 columns. The elements are numbered m + 64 k in a, and m + 64 n in c. No thread holds b.
MultiplyLayouts cute_warpgroup_layouts();

/// Which axis runs along a row of 128 bytes. If it is M or N, then the second 64 of those come
/// after all of K, or after each 8 of it.
enum class Major { k, mn_in_slabs, mn_interleaved };

inline constexpr int described_step = 32;

/// A swizzled matrix of 16-bit numbers at address 0, with 128 along M or N, and 64 along K.
struct SharedLayout {
  std::vector<std::vector<int>> places;  ///< In bytes, with K last.
  std::uint64_t descriptor;              ///< Of 16 along K, from `described_step`.
};

SharedLayout cute_shared_layout(Major major);

}  // namespace rapt::test
