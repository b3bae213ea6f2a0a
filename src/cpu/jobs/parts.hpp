// Shares an array's elements out among workers.
#pragma once

#include "base/walk.hpp"
#include "cpu/jobs/cost.hpp"

namespace rapt::cpu {

inline Index elements_of(const MutableTensorView& tensor, int axes) {
  Index count = 1;
  for (int axis = 0; axis < axes; ++axis) count *= tensor.shape[axis];
  return count;
}

/// Calls visit(n, address) for one part of the addresses of an array's first `axes` axes.
template <class Visit>
void for_each_in_part(const MutableTensorView& tensor, int axes, Index part, Index parts,
                      const Visit& visit) {
  const Range own = part_of(elements_of(tensor, axes), 1, parts, part);
  Index n = 0;
  for_each_address(tensor, axes, [&](std::byte* address) {
    if (n >= own.begin && n < own.end) visit(n, address);
    ++n;
  });
}

}  // namespace rapt::cpu
