// The types and operations of expressions. Kernels include this header, so it holds no code.
#pragma once

#include <cstdint>

namespace rapt::expr {

enum class Type : std::uint8_t { boolean, integer, f32, f64 };

enum class Op : std::uint8_t {
  // A function's arguments: b, h, p and j, which are integers, and the score.
  batch,
  head,
  query,
  key,
  score,

  constant,
  /// Takes an integer for each axis of its table. A negative one counts from the end, and one out
  /// of range is a fault.
  read,
  /// To bool, whether it is not zero. To an integer, cut towards zero and then wrapped to the
  /// width; NaN and floats beyond int64 give int64's lowest. To a float, rounded to nearest.
  convert,
  /// Gives its operand, through which no gradient flows.
  detach,
  /// (condition, if true, if false). A fault in the value not chosen is dropped.
  where,

  // Two of any one type give a bool.
  equal,
  not_equal,
  less,
  less_equal,

  // Bools or integers. On bools, a sound operand that settles `and` or `or` drops the other's
  // fault.
  bit_not,
  bit_and,
  bit_or,
  bit_xor,

  // Integers. A count that is negative or past 63 shifts everything out.
  shift_left,
  shift_right,

  // Integers or floats.
  negate,
  abs,
  add,
  subtract,
  multiply,
  floor_divide,  ///< An integer divisor of 0 is a fault.
  remainder,     ///< A divisor of 0 is such a fault too. The result has the divisor's sign.
  power,         ///< A negative integer exponent gives 0, unless the base is 1 or -1.
  minimum,       ///< The result is NaN if either operand is.
  maximum,

  // Floats.
  divide,
  floor,
  round,  ///< Halves go to the even neighbour.
  sqrt,
  exp,
  exp2,
  expm1,
  log,
  log2,
  log1p,
  tanh,
  sigmoid,
  erf,
  sin,
  cos,
  atan,
  /// The product of two floats, but 0 if the first is 0: a step of the chain rule, which keeps the
  /// NaN of a hidden pair or an untaken branch out of a gradient.
  chain,
};

}  // namespace rapt::expr
