// A summary is a pyramid of cells over the axes along which a box extends. The finest cells hold
// about 64 entries, and each level above doubles their sides.
#include "expr/table_extremes.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "base/element.hpp"
#include "expr/bounds.hpp"
#include "expr/interval.hpp"

namespace rapt::expr {
namespace {

/// A box with fewer entries is read, not looked up.
constexpr Index cell_entries = 64;
/// Enough for 64 by 64 entries, wherever they lie, to be looked up in the finest cells.
constexpr Index most_cells_to_visit = 81;
/// Past this many, one pyramid over all axes serves every other kind of box.
constexpr std::size_t most_pyramids = 8;

constexpr Interval nothing{highest_integer, lowest_integer};

using Box = std::array<Range, Dims::capacity>;
using Axes = unsigned;  ///< A bit for each.

/// Floats are kept as integers in the same order, with NaN above all others.
Index key_of(double x) {
  if (std::isnan(x)) return highest_integer;
  const auto bits = std::bit_cast<Index>(x);
  return bits < 0 ? bits ^ highest_integer : bits;
}

double real_of(Index key) {
  return key == highest_integer ? infinity
                                : std::bit_cast<double>(key < 0 ? key ^ highest_integer : key);
}

template <class Entry>
auto key_at(const std::byte* row, Index offset) {
  Entry entry;
  std::memcpy(&entry, row + offset * Index{sizeof entry}, sizeof entry);
  if constexpr (std::is_integral_v<Entry>) {
    return entry;
  } else if constexpr (std::is_floating_point_v<Entry>) {
    return key_of(entry);
  } else {
    return key_of(static_cast<float>(entry));
  }
}

/// Takes each `per_cell` of a row's `count` entries into the next of `cells`.
template <class Entry>
void gather(const std::byte* row, Index stride, Index count, Index per_cell, Interval* cells) {
  for (Index first = 0; first < count; first += per_cell, ++cells) {
    auto low = key_at<Entry>(row, first * stride);
    auto high = low;
    const auto take = [&](Index step) {
      for (Index n = first, end = std::min(first + per_cell, count); n < end; ++n) {
        const auto key = key_at<Entry>(row, n * step);
        low = key < low ? key : low;
        high = key > high ? key : high;
      }
    };
    stride == 1 ? take(1) : take(stride);  // The first is vectorised.
    *cells = hull(*cells, Interval{low, high});
  }
}

using Gather = decltype(&gather<float>);

Gather gather_for(DType dtype) {
  switch (dtype) {
    case DType::i8: return gather<std::int8_t>;
    case DType::i16: return gather<std::int16_t>;
    case DType::i32: return gather<std::int32_t>;
    case DType::i64: return gather<std::int64_t>;
    case DType::u16: return gather<std::uint16_t>;
    case DType::u32: return gather<std::uint32_t>;
    case DType::f16: return gather<Float16>;
    case DType::bf16: return gather<BFloat16>;
    case DType::f32: return gather<float>;
    case DType::f64: return gather<double>;
    default: return gather<std::uint8_t>;
  }
}

/// Calls `visit`, until it returns false, with the offset and the length of each row of a box.
template <class Visit>
bool for_each_row(std::span<const Range> box, const Index* strides, const Visit& visit,
                  Index offset = 0) {
  if (box.size() == 1) return visit(offset + box[0].begin * strides[0], box[0].size());
  for (Index n = box[0].begin; n < box[0].end; ++n) {
    if (!for_each_row(box.subspan(1), strides + 1, visit, offset + n * strides[0])) return false;
  }
  return true;
}

/// The extremes of cells that have 2^shift entries along each of some axes, and 1 along the rest.
struct Level {
  Level(const Dims& table_shape, Axes wide_axes, int cell_shift)
      : axes(wide_axes), shift(cell_shift), shape(table_shape) {
    for (int axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = cells_of({0, shape[axis]}, axis).end;
    }
    strides = contiguous_strides(shape);
    cells.assign(shape[0] * strides[0], nothing);
  }

  int shift_of(int axis) const { return (axes >> axis & 1) != 0 ? shift : 0; }

  Range cells_of(Range entries, int axis) const {
    return {entries.begin >> shift_of(axis), ((entries.end - 1) >> shift_of(axis)) + 1};
  }

  Axes axes;
  int shift;
  Dims shape;
  Dims strides;
  std::vector<Interval> cells;
};

/// Calls `visit` with the offset of each row of an array, and that of its row in a coarser level,
/// whose cells take 2^shift of the array's elements along each of the level's axes.
template <class Visit>
void for_each_row_under(const Level& level, int shift, const Dims& shape, const Dims& strides,
                        const Visit& visit, int axis = 0, Index from = 0, Index to = 0) {
  if (axis + 1 == shape.size()) return visit(from, to);
  const int step = level.shift_of(axis) > 0 ? shift : 0;
  for (Index n = 0; n < shape[axis]; ++n) {
    for_each_row_under(level, shift, shape, strides, visit, axis + 1, from + n * strides[axis],
                       to + (n >> step) * level.strides[axis]);
  }
}

using Pyramid = std::vector<Level>;

}  // namespace

class TableExtremes::Summary {
 public:
  explicit Summary(const TensorView& table)
      : data_(static_cast<const std::byte*>(table.data)),
        dtype_(table.dtype),
        entry_bytes_(size_of(table.dtype)),
        is_float_(is_float(table.dtype)),
        gather_(gather_for(table.dtype)) {
    // An axis along which nothing changes is left out, so broadcasting costs nothing.
    for (int axis = 0; axis < table.rank(); ++axis) {
      if (table.shape[axis] == 1 || table.strides[axis] == 0) continue;
      kept_axes_.push_back(axis);
      shape_.push_back(table.shape[axis]);
      strides_.push_back(table.strides[axis]);
      reads_left_ *= table.shape[axis];
    }
  }

  Bounds within(std::span<const Range> whole_box) {
    const Interval keys = keys_within(whole_box);
    if (is_float_) {
      return {
          {.real = real_of(keys.low)}, {.real = real_of(keys.high)}, keys.high == highest_integer};
    }
    const Interval values = dtype_ == DType::boolean ? bound::narrowed(keys, dtype_) : keys;
    return {{.integer = values.low}, {.integer = values.high}};
  }

 private:
  int rank() const { return shape_.size(); }
  std::span<const Range> all_of(const Box& box) const { return std::span(box).first(rank()); }

  Interval keys_within(std::span<const Range> whole_box) {
    Box box;  // Filled only as far as the rank, for speed.
    Axes axes = 0;
    Index entries = 1;
    Index offset = 0;
    for (int axis = 0; axis < rank(); ++axis) {
      box[axis] = whole_box[kept_axes_[axis]];
      if (box[axis].size() > 1) axes |= 1U << axis;
      entries *= box[axis].size();
      offset += box[axis].begin * strides_[axis];
    }
    if (entries == 1) return read_line(offset, 1, 1);
    const bool is_line = std::has_single_bit(axes);
    const int axis = std::countr_zero(axes);
    if (entries < cell_entries || reads_left_ > 0) {
      return is_line ? read_line(offset, strides_[axis], entries) : read_box(box);
    }
    const Pyramid& pyramid = pyramid_for(axes);
    return is_line ? look_up_line(pyramid, box, axis, offset) : look_up_box(pyramid, box);
  }

  Interval read_line(Index offset, Index stride, Index count) {
    Interval found = nothing;
    gather_(data_ + offset * entry_bytes_, stride, count, count, &found);
    reads_left_ = std::max<Index>(reads_left_ - count, 0);
    return found;
  }

  Interval read_box(const Box& box) {
    Interval found = nothing;
    for_each_row(all_of(box), strides_.begin(), [&](Index offset, Index count) {
      found = hull(found, read_line(offset, strides_[rank() - 1], count));
      return dtype_ != DType::boolean || found.low != 0 || found.high == 0;
    });
    return found;
  }

  /// Reads the ragged ends, and then takes at most two cells from each level.
  Interval look_up_line(const Pyramid& pyramid, const Box& box, int axis, Index offset) {
    const Range line = box[axis];
    Range cells{(line.begin + cell_entries - 1) / cell_entries, line.end / cell_entries};
    Interval found = nothing;
    for (const Range end : {Range{line.begin, cells.begin * cell_entries},
                            Range{cells.end * cell_entries, line.end}}) {
      if (end.empty()) continue;
      const Index stride = strides_[axis];
      found =
          hull(found, read_line(offset + (end.begin - line.begin) * stride, stride, end.size()));
    }
    for (const Level* level = pyramid.data(); !cells.empty(); ++level) {
      // A power-of-two range at its own multiple skips straight to its one cell.
      const int skipped = std::countr_zero(static_cast<std::uint64_t>(cells.begin | cells.end));
      level += skipped;
      cells = {cells.begin >> skipped, cells.end >> skipped};
      const Interval* first = level->cells.data();
      for (int other = 0; other < rank(); ++other) {
        if (other != axis) first += box[other].begin * level->strides[other];
      }
      if (cells.begin % 2 != 0) found = hull(found, first[cells.begin++ * level->strides[axis]]);
      if (cells.end % 2 != 0) found = hull(found, first[--cells.end * level->strides[axis]]);
      cells = {cells.begin / 2, cells.end / 2};
    }
    return found;
  }

  /// Uses the coarsest level whose cells fit the box, or a coarser one if those are too many.
  Interval look_up_box(const Pyramid& pyramid, const Box& box) const {
    std::uint64_t edges = 0;
    for (int axis = 0; axis < rank(); ++axis) {
      if (pyramid[0].shift_of(axis) == 0) continue;
      edges |= box[axis].begin | (box[axis].end == shape_[axis] ? 0 : box[axis].end);
    }
    const int fitting = std::countr_zero(edges) - pyramid[0].shift;
    const Level* level = &pyramid[std::clamp<Index>(fitting, 0, std::ssize(pyramid) - 1)];
    Box cells{};
    for (;; ++level) {
      Index count = 1;
      for (int axis = 0; axis < rank(); ++axis) {
        cells[axis] = level->cells_of(box[axis], axis);
        count *= cells[axis].size();
      }
      if (count <= most_cells_to_visit) break;
    }
    Interval found = nothing;
    for_each_row(all_of(cells), level->strides.begin(), [&](Index offset, Index count) {
      for (Index n = 0; n < count; ++n) found = hull(found, level->cells[offset + n]);
      return true;
    });
    return found;
  }

  const Pyramid& pyramid_for(Axes axes) {
    for (const Pyramid& pyramid : pyramids_) {
      if (pyramid[0].axes == axes) return pyramid;
    }
    const Axes all = (1U << rank()) - 1;
    if (pyramids_.size() >= most_pyramids && axes != all && !std::has_single_bit(axes)) {
      return pyramid_for(all);
    }
    Pyramid pyramid;
    pyramid.push_back(finest_level(axes));
    while (!is_top(pyramid.back())) pyramid.push_back(level_above(pyramid.back()));
    return pyramids_.emplace_back(std::move(pyramid));
  }

  bool is_top(const Level& level) const {
    for (int axis = 0; axis < rank(); ++axis) {
      if (level.shift_of(axis) > 0 && level.shape[axis] > 1) return false;
    }
    return true;
  }

  Level finest_level(Axes axes) const {
    const int cell_shift = std::countr_zero(std::uint64_t{cell_entries});
    Level level(shape_, axes, std::max(cell_shift / std::popcount(axes), 2));
    const int last = rank() - 1;
    for_each_row_under(level, level.shift, shape_, strides_, [&](Index from, Index to) {
      gather_(data_ + from * entry_bytes_, strides_[last], shape_[last],
              Index{1} << level.shift_of(last), &level.cells[to]);
    });
    return level;
  }

  Level level_above(const Level& below) const {
    Level level(shape_, below.axes, below.shift + 1);
    const int last = rank() - 1;
    const int step = level.shift_of(last) > 0 ? 1 : 0;
    for_each_row_under(level, 1, below.shape, below.strides, [&](Index from, Index to) {
      for (Index n = 0; n < below.shape[last]; ++n) {
        Interval& cell = level.cells[to + (n >> step)];
        cell = hull(cell, below.cells[from + n]);
      }
    });
    return level;
  }

  const std::byte* data_;
  DType dtype_;
  Index entry_bytes_;
  bool is_float_;
  Gather gather_;
  Dims kept_axes_;
  Dims shape_;
  Dims strides_;
  Index reads_left_ = 2;  ///< Until it is summarised: twice its entries, to begin with.
  std::vector<Pyramid> pyramids_;
};

TableExtremes::TableExtremes(std::span<const TensorView> tables)
    : summaries_(tables.begin(), tables.end()) {}
TableExtremes::TableExtremes(TableExtremes&& other) noexcept = default;
TableExtremes& TableExtremes::operator=(TableExtremes&& other) noexcept = default;
TableExtremes::~TableExtremes() = default;

Bounds TableExtremes::within(int table, std::span<const Range> box) {
  return summaries_[table].within(box);
}

}  // namespace rapt::expr
