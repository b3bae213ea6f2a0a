#include "mask/table_read.hpp"

#include <utility>

#include "base/element.hpp"
#include "mask/lanes.hpp"

namespace rapt::mask {
namespace {

using arithmetic::place_of;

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

TableRead::TableRead(const TensorView& table) noexcept
    : table_(table), entry_bytes_(size_of(table.dtype)), is_empty_(table.empty()) {}

template <class Int>
void TableRead::read(const Operand<Int>* indices) noexcept {
  Index offset = 0;
  bool is_stray = is_empty_;
  for (int axis = 0; axis < table_.rank() && !is_stray; ++axis) {
    const auto [index, is_single] = indices[axis];
    const void* varying = is_single ? nullptr : index;
    if (std::exchange(located_[axis], varying) != varying) has_located_ = false;
    const Index place = is_single ? place_of(*index, table_.shape[axis]) : 0;
    is_stray = place < 0;
    offset += place * table_.strides[axis];
  }
  entries_ = gathered_.data();
  if (is_stray) {
    gathered_.fill({});
    return;
  }
  if (!std::exchange(has_located_, true)) locate(indices);
  const std::byte* first = static_cast<const std::byte*>(table_.data) + offset * entry_bytes_;
  if (!are_adjacent_) {
    gather(first);
    return;
  }
  entries_ = first + offsets_[0] * entry_bytes_;
  // The next block along will want what follows, and 64 rows are too many streams to detect.
  __builtin_prefetch(entries_ + (2 * lanes::count - 1) * entry_bytes_);
}

template <class Int>
void TableRead::locate(const Operand<Int>* indices) noexcept {
  const auto varies = [](const Operand<Int>& index) { return !index.is_single; };
  const Operand<Int>* const end = indices + table_.rank();
  are_adjacent_ = false;
  if (std::count_if(indices, end, varies) == 1) {
    const auto axis = static_cast<int>(std::find_if(indices, end, varies) - indices);
    const Int* index = indices[axis].values;
    offsets_[0] = index[0];
    are_adjacent_ = table_.strides[axis] == 1 && index[0] >= 0 &&
                    index[0] <= table_.shape[axis] - lanes::count &&
                    index[lanes::count - 1] > index[0] && lanes::are_consecutive(index);
    if (are_adjacent_) return;
  }
  offsets_.fill(0);
  for (int axis = 0; axis < table_.rank(); ++axis) {
    if (!varies(indices[axis])) continue;
    const Int* index = indices[axis].values;
    const Index size = table_.shape[axis];
    const Index stride = table_.strides[axis];
    for (int lane = 0; lane < lanes::count; ++lane) {
      offsets_[lane] += std::max<Index>(place_of(index[lane], size), 0) * stride;
    }
  }
}

void TableRead::gather(const std::byte* first) noexcept {
  switch (entry_bytes_) {
    case 1: gather_entries<1>(first, offsets_.data(), gathered_.data()); break;
    case 2: gather_entries<2>(first, offsets_.data(), gathered_.data()); break;
    case 4: gather_entries<4>(first, offsets_.data(), gathered_.data()); break;
    default: gather_entries<8>(first, offsets_.data(), gathered_.data()); break;
  }
}

Word TableRead::bits() const noexcept { return lanes::nonzero_bytes(entries_); }

template <class T>
void TableRead::numbers(T* out) const noexcept {
  if constexpr (std::is_floating_point_v<T>) {
    if (table_.dtype == DType::f32) return widen<float>(entries_, out);
    if (table_.dtype == DType::f64) return widen<double>(entries_, out);
    lanes::fill(out, [&](Index lane) { return read_float(entries_ + 2 * lane, table_.dtype); });
  } else {
    switch (table_.dtype) {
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

template void TableRead::read(const Operand<std::int32_t>*) noexcept;
template void TableRead::read(const Operand<std::int64_t>*) noexcept;
template void TableRead::numbers(std::int32_t*) const noexcept;
template void TableRead::numbers(std::int64_t*) const noexcept;
template void TableRead::numbers(double*) const noexcept;

}  // namespace rapt::mask
