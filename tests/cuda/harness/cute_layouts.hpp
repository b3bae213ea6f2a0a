// Where CUTLASS says that a warp keeps the elements of its matrices. This header hides CuTe, which
// is slow to compile.
#pragma once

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

}  // namespace rapt::test
