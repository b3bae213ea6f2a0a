// Arrays in a launch sequence's workspace, and the copies into it and out of it.
#pragma once

#include "core/operand.hpp"
#include "cuda/plan/queue.hpp"

namespace rapt::cuda {

/// A row-major array in the workspace.
Operand take_array(Queue& queue, DType dtype, const Dims& shape, const Axes& axes);

/// A row-major copy of an array of 16-bit numbers. Only its columns are expanded if they are
/// broadcast: any other such axis gets a size of 1.
Operand gathered(Queue& queue, const Operand& from);

/// Sets `to` to row-major sums, which are doubles or exact, or to zeros if there are none.
void fill(Queue& queue, const MutableTensorView& to, const void* sums, bool has_exact_sums);

}  // namespace rapt::cuda
