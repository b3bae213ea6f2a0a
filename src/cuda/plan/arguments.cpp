#include "cuda/plan/arguments.hpp"

#include <cstring>

#include "base/text.hpp"

namespace rapt::cuda {

void Arguments::add(Index word) {
  if (size_ == max_argument_words) {
    fail<UnsupportedError>(
        "this call has too many tables or parts for a GPU, whose kernels take at most ",
        max_argument_words,
        " words to describe them: a table takes 2 and 2 more for each axis, and a part of a merge "
        "14. Stack the tables, or merge in steps.");
  }
  words_[size_++] = word;
}

void Arguments::add(const gpu::Array& array) {
  add(array.data);
  for (const Index word :
       {array.entry_stride, array.head_stride, array.row_stride, array.column_stride,
        static_cast<Index>(array.type), Index{array.batch_strides}}) {
    add(word);
  }
}

void Arguments::set(const gpu::Tangents& tangents) {
  std::memcpy(words_.data(), &tangents, sizeof tangents);
}

gpu::Array Arguments::array(const Operand& operand) {
  gpu::Array array{};
  if (!operand || operand.tensor.empty()) return array;
  const Axes& axes = operand.axes;
  array.data = static_cast<char*>(const_cast<void*>(operand.tensor.data));
  array.entry_stride = axes.batch_rank == 1 ? operand.stride(0) : 0;
  array.head_stride = operand.stride(axes.head);
  array.row_stride = operand.stride(axes.row);
  array.column_stride = operand.stride(axes.column);
  array.type = operand.tensor.dtype;
  array.batch_strides = size_;
  for (int axis = 0; batch_.size() > 1 && axis < batch_.size(); ++axis) {
    add(axis < axes.batch_rank ? operand.stride(axis) : 0);
  }
  return array;
}

gpu::Scale Arguments::scale(const std::vector<double>& values, const Operand& device_metadata) {
  return {values.empty() ? 1 : values.front(), array(device_metadata)};
}

gpu::Number number_of(double value) { return {value, static_cast<float>(value)}; }

bool has_aligned_rows(const Operand& operand, int bytes) {
  const TensorView& tensor = operand.tensor;
  if (tensor.empty()) return true;
  const int column = operand.axes.column;
  const int size = size_of(tensor.dtype);
  Index all = reinterpret_cast<Index>(tensor.data) | operand.size(column) * size;
  for (int axis = 0; axis < column; ++axis) all |= operand.stride(axis);
  return operand.stride(column) == size && all % bytes == 0;
}

}  // namespace rapt::cuda
