#include "mask/snapshot.hpp"

#include <cstring>

#include "base/text.hpp"
#include "base/walk.hpp"

namespace rapt::mask {
namespace {

/// Overlapping strides can describe far more than any machine holds.
constexpr Index max_bytes = Index{1} << 36;

std::uint64_t broadcast_axes(const TensorView& table) {
  std::uint64_t axes = 0;
  for (int axis = 0; axis < table.rank() && !table.empty(); ++axis) {
    if (table.strides[axis] == 0 && table.shape[axis] > 1) axes |= std::uint64_t{1} << axis;
  }
  return axes;
}

}  // namespace

Snapshot::Snapshot(const TensorView& table)
    : Snapshot(table.dtype, table.shape, broadcast_axes(table)) {}

Snapshot::Snapshot(DType dtype, const Dims& shape, std::uint64_t broadcast)
    : dtype_(dtype), shape_(shape), stored_(shape), broadcast_(broadcast) {
  Index bytes = size_of(dtype);  // Empty axes count as 1, since strides are formed of the others.
  bool is_empty = false;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (((broadcast >> axis) & 1) != 0) stored_[axis] = 1;
    const Index size = std::max<Index>(stored_[axis], 1);
    if (shape[axis] < 0 || size > max_bytes / bytes) {
      fail("a block mask cannot hold a copy of a ", dtype, " table of shape ", shape,
           ": the limit is ", max_bytes, " bytes.");
    }
    bytes *= size;
    is_empty |= shape[axis] == 0;
  }
  bytes_ = is_empty ? 0 : padded(bytes);
}

void Snapshot::copy(const TensorView& table, std::byte* to) const {
  TensorView stored = table;
  stored.shape = stored_;
  // The last axes go in one piece, as far as they are contiguous.
  int axes = table.rank();
  Index elements = 1;
  while (axes > 0 && (stored_[axes - 1] == 1 || table.strides[axes - 1] == elements)) {
    elements *= stored_[--axes];
  }
  const Index bytes = elements * size_of(dtype_);
  for_each_address(stored, axes, [&](const std::byte* from) {
    std::memcpy(to, from, bytes);
    to += bytes;
  });
}

TensorView Snapshot::view(const std::byte* copy) const {
  Dims strides = contiguous_strides(stored_);
  for (int axis = 0; axis < shape_.size(); ++axis) {
    if (stored_[axis] != shape_[axis]) strides[axis] = 0;
  }
  return {copy, dtype_, shape_, strides};
}

}  // namespace rapt::mask
