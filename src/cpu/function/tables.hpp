// The steps that find an entry of a table and read it.
#pragma once

#include <span>
#include <vector>

#include "cpu/function/assembler.hpp"
#include "expr/bounds.hpp"

namespace rapt::cpu {

/// `sums` is where its gradient is summed, if that is wanted.
TablePlace place_of(const TensorView& table, Range sums);

/// One entry for each pair. Negative indices count from the end, and one out of range leads to any
/// entry.
class Entry {
 public:
  Entry(Assembler& out, const TensorView& table, int number);

  /// Takes the index of each axis in turn, and its bounds.
  void add_index(Value index, const expr::Bounds& bounds);

  Value read() const;
  void add_to_gradient(Value term) const;

 private:
  Value offset(const Dims& strides, Index first, Index last) const;

  Assembler& out_;
  const TensorView& table_;
  int number_;
  std::vector<Value> indices_;
};

/// `x`, an integer, with all but its lowest bits replaced as `dtype` has it.
Value wrap_to(Assembler& out, Value x, DType dtype);

}  // namespace rapt::cpu
