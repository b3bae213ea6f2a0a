#include "cpu/function/tables.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>

namespace rapt::cpu {
namespace {

Lane lane_for(Index most) {
  return most > std::numeric_limits<std::int32_t>::max() ? Lane::i64 : Lane::i32;
}

}  // namespace

TablePlace place_of(const TensorView& table, Range sums) {
  TablePlace place{&table.data, size_of(table.dtype), 0, 0, sums};
  for (int axis = 0; axis < table.rank() && !table.empty(); ++axis) {
    const Index reach = (table.shape[axis] - 1) * table.strides[axis];
    place.lowest += std::min<Index>(reach, 0);
    place.last_offset += std::abs(reach);
  }
  return place;
}

Value wrap_to(Assembler& out, Value x, DType dtype) {
  const int bits = 8 * size_of(dtype);
  if (dtype == DType::u8 || dtype == DType::u16 || dtype == DType::u32) {
    return out.emit(Code::bit_and, bits == 32 ? out.convert(x, Lane::i64) : x,
                    (std::int64_t{1} << bits) - 1);
  }
  if (bits == 64) return x;
  const Value low = out.convert(x, Lane::i32);
  if (bits == 32) return low;
  return out.emit(Code::shift_right, out.emit(Code::shift_left, low, 32 - bits), 32 - bits);
}

Entry::Entry(Assembler& out, const TensorView& table, int number)
    : out_(out), table_(table), number_(number) {}

void Entry::add_index(Value index, const expr::Bounds& bounds) {
  const Index size = table_.shape[static_cast<int>(indices_.size())];
  if (lane_for(size) == Lane::i64) index = out_.convert(index, Lane::i64);
  if (bounds.low.integer < 0) {
    const Value is_negative = out_.compare(Code::less, index, out_.integer(0, index.lane));
    index = out_.emit(Code::add, index, out_.emit(Code::bit_and, is_negative, size));
  }
  indices_.push_back(index);
}

Value Entry::offset(const Dims& strides, Index first, Index last) const {
  const Lane lane = lane_for(last);
  std::vector<Value> terms;
  for (int axis = 0; axis < table_.rank(); ++axis) {
    const Value index = out_.convert(indices_[axis], lane);
    terms.push_back(strides[axis] == 1 ? index : out_.emit(Code::multiply, index, strides[axis]));
  }
  if (first != 0 || terms.empty()) terms.push_back(out_.integer(first, lane));
  // The terms that change least are added first, so that their sum is formed least often.
  std::ranges::stable_sort(terms, {}, [this](Value term) { return out_.level_of(term); });
  Value sum = terms.front();
  for (const Value term : std::span(terms).subspan(1)) sum = out_.emit(Code::add, sum, term);
  return sum;
}

Value Entry::read() const {
  const DType dtype = table_.dtype;
  const Lane lane = size_of(dtype) == 8 ? Lane::i64 : Lane::i32;
  const TablePlace place = place_of(table_, {});
  const Value bits =
      table_.empty()
          ? out_.integer(0, lane)
          : out_.emit(Code::gather, lane,
                      {offset(table_.strides, -place.lowest, place.last_offset)}, number_);
  switch (dtype) {
    case DType::boolean: return out_.compare(Code::less, out_.integer(0, lane), bits);
    case DType::f16: return out_.emit(Code::from_float16, Lane::f32, {bits});
    case DType::bf16: return out_.emit(Code::shift_left, bits, 16).read_as(Lane::f32);
    case DType::f32: return bits.read_as(Lane::f32);
    case DType::f64: return bits.read_as(Lane::f64);
    default: return wrap_to(out_, bits, dtype);
  }
}

void Entry::add_to_gradient(Value term) const {
  if (table_.empty()) return;
  const Dims strides = contiguous_strides(table_.shape);
  const Index elements = table_.rank() == 0 ? 1 : strides[0] * table_.shape[0];
  out_.effect(Code::scatter, {offset(strides, 0, elements), term}, number_);
}

}  // namespace rapt::cpu
