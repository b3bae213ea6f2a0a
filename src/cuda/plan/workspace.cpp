#include "cuda/plan/workspace.hpp"

#include "cuda/plan/counts.hpp"

namespace rapt::cuda {
namespace {

gpu::Elementwise over_elements_of(const TensorView& tensor) {
  static_assert(gpu::Elementwise::max_rank == Dims::capacity);
  gpu::Elementwise call{};
  call.data = static_cast<char*>(const_cast<void*>(tensor.data));
  call.type = tensor.dtype;
  call.rank = tensor.rank();
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    call.shape[axis] = tensor.shape[axis];
    call.strides[axis] = tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : 0;
  }
  call.count = count_of(tensor.shape);
  return call;
}

template <class Call>
void launch_over_elements(Queue& queue, Routine routine, const Call& call) {
  queue.launch({.routine = routine}, blocks_for(call.count, gpu::simple_threads), call,
               Arguments({}));
}

}  // namespace

Operand take_array(Queue& queue, DType dtype, const Dims& shape, const Axes& axes) {
  const std::byte* const memory = queue.take<std::byte>(count_of(shape) * size_of(dtype));
  return {"workspace", {memory, dtype, shape, contiguous_strides(shape)}, axes};
}

Operand gathered(Queue& queue, const Operand& from) {
  TensorView distinct = from.tensor;
  for (int axis = 0; axis < from.axes.column; ++axis) {
    if (from.stride(axis) == 0) distinct.shape[axis] = 1;
  }
  const Operand copy = take_array(queue, distinct.dtype, distinct.shape, from.axes);
  auto* const to = static_cast<std::uint16_t*>(const_cast<void*>(copy.tensor.data));
  launch_over_elements(queue, Routine::gather, gpu::Gather{over_elements_of(distinct), to});
  return copy;
}

void fill(Queue& queue, const MutableTensorView& to, const void* sums, bool has_exact_sums) {
  if (sums == nullptr && to.strides == contiguous_strides(to.shape)) {
    queue.fill_with_zeros(to.data, count_of(to.shape) * size_of(to.dtype));
  } else {
    launch_over_elements(queue, Routine::fill,
                         gpu::Fill{over_elements_of(to), sums, has_exact_sums});
  }
}

}  // namespace rapt::cuda
