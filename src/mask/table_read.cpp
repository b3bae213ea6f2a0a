#include "mask/table_read.hpp"

#include "base/element.hpp"
#include "mask/lanes.hpp"

namespace rapt::mask {
namespace {

using expr::arithmetic::place_of;

template <std::size_t Bytes>
void gather_entries(const std::byte* first, const Index* offsets, std::byte* to) {
  for (int lane = 0; lane < lanes::count; ++lane) {
    std::memcpy(to + lane * Bytes, first + offsets[lane] * Index{Bytes}, Bytes);
  }
}

template <class Entry, class T>
void widen(const std::byte* entries, T* out) {
  lanes::fill(out, [=](int lane) {
    Entry entry;
    std::memcpy(&entry, entries + lane * sizeof entry, sizeof entry);
    return entry;
  });
}

}  // namespace

template <class Int>
TableRead::TableRead(const TensorView& table, std::span<const Operand<Int>> indices) noexcept
    : dtype_(table.dtype) {
  entries_ = gathered_.data();
  Index offset = 0;
  int varying_axes = 0;
  int varying = 0;
  for (int axis = 0; axis < table.rank(); ++axis) {
    if (table.shape[axis] > 0 && !indices[axis].is_single) {
      ++varying_axes;
      varying = axis;
      continue;
    }
    const Index place = place_of(indices[axis].values[0], table.shape[axis]);
    if (place < 0) {
      faults_ = ~Word{0};
      gathered_.fill({});
      return;
    }
    offset += place * table.strides[axis];
  }
  const Index entry_bytes = size_of(dtype_);
  const std::byte* first = static_cast<const std::byte*>(table.data) + offset * entry_bytes;

  if (varying_axes == 1 && table.strides[varying] == 1) {
    const Int* index = indices[varying].values;
    if (index[0] >= 0 && index[0] <= table.shape[varying] - lanes::count &&
        index[lanes::count - 1] > index[0] && lanes::are_consecutive(index)) {
      entries_ = first + index[0] * entry_bytes;
      // The next block along will want what follows, and 64 rows are too many streams to detect.
      __builtin_prefetch(entries_ + lanes::count * entry_bytes);
      return;
    }
  }

  std::array<Index, lanes::count> offsets{};
  for (int axis = 0; axis < table.rank(); ++axis) {
    if (indices[axis].is_single) continue;
    const Index size = table.shape[axis];
    const Index stride = table.strides[axis];
    for (int lane = 0; lane < lanes::count; ++lane) {
      const Index place = place_of(indices[axis].values[lane], size);
      if (place < 0) [[unlikely]] {
        faults_ |= Word{1} << lane;
      } else {
        offsets[lane] += place * stride;
      }
    }
  }
  gather(first, offsets.data());
}

void TableRead::gather(const std::byte* first, const Index* offsets) noexcept {
  switch (size_of(dtype_)) {
    case 1: return gather_entries<1>(first, offsets, gathered_.data());
    case 2: return gather_entries<2>(first, offsets, gathered_.data());
    case 4: return gather_entries<4>(first, offsets, gathered_.data());
    default: return gather_entries<8>(first, offsets, gathered_.data());
  }
}

Word TableRead::bits() const noexcept { return lanes::nonzero_bytes(entries_); }

template <class T>
void TableRead::numbers(T* out) const noexcept {
  if constexpr (std::is_floating_point_v<T>) {
    if (dtype_ == DType::f32) return widen<float>(entries_, out);
    if (dtype_ == DType::f64) return widen<double>(entries_, out);
    lanes::fill(out, [&](Index lane) { return read_float(entries_ + 2 * lane, dtype_); });
  } else {
    switch (dtype_) {
      case DType::i8: return widen<std::int8_t>(entries_, out);
      case DType::i16: return widen<std::int16_t>(entries_, out);
      case DType::i32: return widen<std::int32_t>(entries_, out);
      case DType::u8: return widen<std::uint8_t>(entries_, out);
      case DType::u16: return widen<std::uint16_t>(entries_, out);
      case DType::u32: return widen<std::uint32_t>(entries_, out);
      default: return widen<std::int64_t>(entries_, out);
    }
  }
}

template TableRead::TableRead(const TensorView&, std::span<const Operand<std::int32_t>>) noexcept;
template TableRead::TableRead(const TensorView&, std::span<const Operand<std::int64_t>>) noexcept;
template void TableRead::numbers(std::int32_t*) const noexcept;
template void TableRead::numbers(std::int64_t*) const noexcept;
template void TableRead::numbers(double*) const noexcept;

}  // namespace rapt::mask
