// Checks on the memory behind an array, apart from what the array means.
#pragma once

#include <string_view>

#include "rapt/tensor.hpp"

namespace rapt {

/// Throws unless the array lies on `device`, and each element has an aligned, plausible address.
void check_memory(std::string_view name, const TensorView& tensor, Device device);

/// Whether two of the array's elements might have one address. It errs towards yes.
bool may_overlap_itself(const TensorView& tensor);

/// Whether the arrays share a byte. Interleaved views of one buffer do not. Strides too tangled to
/// decide in a few thousand steps count as overlapping.
bool may_overlap(const TensorView& a, const TensorView& b);

}  // namespace rapt
