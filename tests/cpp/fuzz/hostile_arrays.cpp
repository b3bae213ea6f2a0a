#include "fuzz/hostile_arrays.hpp"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/element.hpp"
#include "base/walk.hpp"
#include "core/argument.hpp"

namespace rapt::test {
namespace {

constexpr double most_elements = 6000;
constexpr double most_buffer_bytes = 1 << 16;
/// Address space that is mapped but hardly touched, for offsets that pass 32 bits.
constexpr double most_sparse_bytes = 0x1p36;
/// Twice the library's limit on elements and on bytes.
constexpr double impossible = 0x1p57;

enum class Kind : std::uint8_t {
  dtype,
  size,
  grow,
  add_axis,
  drop_axis,
  swap_axes,
  stride,
  reverse,
  broadcast,
  drop_stride,
  device,
  entry,
  null,
  misalign,
  alias,
};
constexpr int dtypes = static_cast<int>(DType::f8_e4m3) + 1;
constexpr int kinds = static_cast<int>(Kind::alias) + 1;

void twist_shape(Dims& shape, Kind kind, int place, Index value) {
  if (kind == Kind::add_axis) {
    for (int n = place % 4 == 3 ? place : 0; n >= 0 && shape.size() < Dims::capacity; --n) {
      shape = joined({1}, shape);
    }
  }
  if (shape.size() == 0) return;
  Index& size = shape[place % shape.size()];
  if (kind == Kind::size) size = value;
  if (kind == Kind::grow) size = static_cast<Index>(static_cast<std::uint64_t>(size) + value % 3);
  if (kind == Kind::swap_axes) std::swap(size, shape[0]);
  if (kind == Kind::drop_axis) shape = leading(shape, shape.size() - 1);
}

/// They wrap where contiguous_strides would throw.
Dims row_major_strides(const Dims& shape) {
  Dims strides = shape;
  std::uint64_t stride = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<Index>(stride);
    stride *= std::max<Index>(shape[axis], 1);
  }
  return strides;
}

void twist_strides(Dims& strides, Kind kind, int place, Index value) {
  if (strides.size() == 0) return;
  Index& stride = strides[place % strides.size()];
  if (kind == Kind::stride) stride = value;
  if (kind == Kind::reverse) stride = static_cast<Index>(-static_cast<std::uint64_t>(stride));
  if (kind == Kind::broadcast) stride = 0;
  if (kind == Kind::drop_stride) strides = leading(strides, strides.size() - 1);
}

/// In floats, which cannot overflow.
struct Footprint {
  double elements = 1;
  double before = 0;  ///< Bytes, from the first element's address.
  double after = 0;

  explicit Footprint(const TensorView& view) : after(size_of(view.dtype)) {
    if (view.strides.size() != view.rank()) elements = 2 * impossible;
    for (int axis = 0; axis < view.strides.size(); ++axis) {
      const auto size = static_cast<double>(std::max<Index>(view.shape[axis], 1));
      const double reach = (size - 1) * static_cast<double>(view.strides[axis]);
      elements *= view.shape[axis] < 0 ? 2 * impossible : size;
      (reach < 0 ? before : after) += std::abs(reach) * size_of(view.dtype);
    }
  }

  double bytes() const { return before + after; }
};

void store(std::byte* element, DType dtype, Index value) {
  if (is_float(dtype)) {
    write_float(element, dtype, static_cast<double>(value) / 4);
  } else {
    std::memcpy(element, &value, size_of(dtype));  // The low bytes come first.
  }
}

template <class Visit>
void for_each_offset(const TensorView& view, const Bytes& buffer, const Visit& visit) {
  for_each_address(view, view.rank(),
                   [&](const std::byte* element) { visit(element - buffer.data()); });
}

}  // namespace

HostileArrays::HostileArrays(Choices& choices) {
  for (int n = 0; n < 4; ++n) {
    // The first array is number 1, and most numbers name none.
    twists_.push_back({choices.below(32), choices.below(kinds), choices.byte(), choices.integer()});
  }
  if (choices.one_in(16)) device_ = {DeviceKind::cuda, 0};
}

MutableTensorView HostileArrays::numbers(DType dtype, const Dims& shape,
                                         const std::function<Index(Index)>& entry) {
  return make(dtype, shape, Use::check, entry);
}

MutableTensorView HostileArrays::make(DType dtype, const Dims& shape, Use use,
                                      const std::function<Index(Index)>& entry) {
  std::vector<Twist> twists = twists_;
  std::erase_if(twists, [&](const Twist& twist) { return twist.array != std::ssize(arrays_) + 1; });
  Array array{{nullptr, dtype, shape, {}, device_}, use};
  MutableTensorView& view = array.view;
  for (const auto& [number, kind, place, value] : twists) {
    twist_shape(view.shape, Kind(kind), place, value);
    if (Kind(kind) == Kind::dtype) view.dtype = DType(place % dtypes);
    if (Kind(kind) == Kind::device) view.device = {DeviceKind(place % 2), place / 2 % 2};
  }
  view.strides = row_major_strides(view.shape);
  for (const auto& [number, kind, place, value] : twists) {
    twist_strides(view.strides, Kind(kind), place, value);
  }
  give_memory(array, [&](Index n) {
    for (const Twist& twist : twists) {
      if (Kind(twist.kind) == Kind::entry && twist.place == n) return twist.value;
    }
    return entry ? entry(n) : view.dtype == DType::boolean ? Index{n % 5 != 0} : n * 7 % 11 - 5;
  });
  if (array.buffer >= 0) {
    const Footprint footprint(view);
    for (const Twist& twist : twists) {
      twist_address(array, twist, static_cast<Index>(footprint.before),
                    static_cast<Index>(footprint.after));
    }
  }
  if (view.device.kind != DeviceKind::cpu) limit_to(State::only_checkable);
  return arrays_.emplace_back(array).view;
}

void HostileArrays::give_memory(Array& array, const std::function<Index(Index)>& entry) {
  MutableTensorView& view = array.view;
  const Footprint footprint(view);
  const bool must_be_refused = std::max(footprint.elements, footprint.bytes()) > impossible;
  const bool is_vast = footprint.elements > most_elements || footprint.bytes() > most_sparse_bytes;
  if (must_be_refused || is_vast || view.empty()) {
    // Nothing is mapped at these, and the arrays do not meet.
    view.data = std::bit_cast<void*>((arrays_.size() + 1) << 58);
    if (must_be_refused || !is_vast) return;
    limit_to(array.use == Use::check ? State::unusable : State::only_checkable);
    return;
  }
  const auto bytes = static_cast<std::size_t>(footprint.bytes());
  std::byte* memory = nullptr;
  if (footprint.bytes() > most_buffer_bytes) {
    memory = sparse_.emplace_back(bytes).bytes().data();
  } else {
    array.buffer = std::ssize(buffers_);
    memory = buffers_.emplace_back(bytes, std::byte{0xff}).data();
  }
  view.data = memory + static_cast<Index>(footprint.before);
  if (array.use == Use::write) return;
  Index n = 0;
  for_each_address(view, view.rank(), [&](const std::byte* element) {
    store(memory + (element - memory), view.dtype, entry(n++));
  });
}

void HostileArrays::twist_address(Array& array, const Twist& twist, Index before, Index after) {
  const int size = size_of(array.view.dtype);
  const auto kind = Kind(twist.kind);
  if (kind == Kind::null || (kind == Kind::misalign && size > 1)) {
    const auto address = std::bit_cast<std::uintptr_t>(array.view.data);
    array.view.data = std::bit_cast<void*>(kind == Kind::null ? twist.place : address | 1);
    array.buffer = -1;
  } else if (kind == Kind::alias) {
    const Index other = twist.place % std::ssize(buffers_);
    const Index room = (std::ssize(buffers_[other]) - before - after) / size;
    if (std::ssize(buffers_[other]) < before + after) return;
    array.view.data = buffers_[other].data() + before + (twist.value & 0xffff) % (room + 1) * size;
    array.buffer = other;
  }
}

void HostileArrays::take_snapshot() { snapshot_ = buffers_; }

bool HostileArrays::is_unchanged() const { return snapshot_ == buffers_; }

bool HostileArrays::only_outputs_changed() const {
  std::vector<Bytes> expected = snapshot_;
  for (const Array& array : arrays_) {
    if (array.use != Use::write || array.buffer < 0) continue;
    const Bytes& now = buffers_[array.buffer];
    for_each_offset(array.view, now, [&](Index at) {
      std::memcpy(&expected[array.buffer][at], &now[at], size_of(array.view.dtype));
    });
  }
  return expected == buffers_;
}

bool HostileArrays::some_input_changed() const {
  bool changed = false;
  for (const Array& array : arrays_) {
    if (array.use != Use::read || array.buffer < 0) continue;
    const Bytes& now = buffers_[array.buffer];
    const Bytes& then = snapshot_[array.buffer];
    if (now == then) continue;
    for_each_offset(array.view, now, [&](Index at) {
      changed |= std::memcmp(&now[at], &then[at], size_of(array.view.dtype)) != 0;
    });
  }
  return changed;
}

}  // namespace rapt::test
