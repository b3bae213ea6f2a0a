// The public operators. They add the conversions that PyTorch's promotion of types implies.
#include "rapt/expr.hpp"

#include "base/allocation.hpp"
#include "base/element.hpp"
#include "expr/term.hpp"

namespace rapt::expr {
namespace {

bool is_plain_number(const Expr& x) { return Term::of(x).op == Op::constant; }

bool is_unsigned(DType dtype) { return dtype >= DType::u8 && dtype <= DType::u64; }

/// Bools come before integers, and those before floats.
int kind_of(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

/// The narrowest type that holds both, except that any float is taken to hold any integer.
DType promoted(DType a, DType b) {
  if (a == b) return a;
  if (kind_of(a) != kind_of(b)) return kind_of(a) > kind_of(b) ? a : b;
  const DType wider = size_of(a) > size_of(b) ? a : b;
  if (is_float(a)) return size_of(a) == size_of(b) ? DType::f32 : wider;
  if (is_unsigned(a) == is_unsigned(b)) return wider;
  if (size_of(a) != size_of(b) && !is_unsigned(wider)) return wider;
  return size_of(wider) == 1 ? DType::i16 : size_of(wider) == 2 ? DType::i32 : DType::i64;
}

DType dtype_alone(const Expr& x) {
  return is_plain_number(x) && is_float(x.dtype()) ? DType::f32 : x.dtype();
}

/// A plain number counts only if it is of a later kind than the other operand.
DType common_dtype(const Expr& a, const Expr& b) {
  if (kind_of(a.dtype()) == kind_of(b.dtype()) && is_plain_number(a) != is_plain_number(b)) {
    return is_plain_number(a) ? b.dtype() : a.dtype();
  }
  return promoted(dtype_alone(a), dtype_alone(b));
}

DType as_float(DType dtype) { return is_float(dtype) ? dtype : DType::f32; }

/// The widest type with the same arithmetic.
DType computed_as(DType dtype) { return dtype_of(type_of(dtype)); }

/// An operand of an operation in `dtype`. A plain number is not cut to a narrow type first.
Expr operand(const Expr& x, DType dtype) {
  if (x.dtype() == dtype || (is_integer(x.dtype()) && is_integer(dtype))) return x;
  return cast(x, is_plain_number(x) ? computed_as(dtype) : dtype);
}

// Callers name their operands first: if one in a braced list throws, GCC 11 leaks the earlier ones.
Expr held_to(DType dtype, Op op, std::initializer_list<Expr> operands) {
  return cast(Term::make(op, computed_as(dtype), operands), dtype);
}

Expr unary(Op op, const Expr& x, DType dtype) { return held_to(dtype, op, {operand(x, dtype)}); }
Expr unary(Op op, const Expr& x) { return unary(op, x, dtype_alone(x)); }
Expr of_float(Op op, const Expr& x) { return unary(op, x, as_float(dtype_alone(x))); }
Expr rounded(Op op, const Expr& x) { return is_float(x.dtype()) ? unary(op, x) : x; }

Expr binary(Op op, const Expr& a, const Expr& b, DType dtype) {
  const Expr left = operand(a, dtype);
  const Expr right = operand(b, dtype);
  return held_to(dtype, op, {left, right});
}

Expr binary(Op op, const Expr& a, const Expr& b) { return binary(op, a, b, common_dtype(a, b)); }

/// For the operations that PyTorch allows on two bools, whose result is a bool again.
Expr binary_or_logical(Op op, const Expr& a, const Expr& b) {
  const DType dtype = common_dtype(a, b);
  return cast(binary(op, a, b, dtype == DType::boolean ? DType::i64 : dtype), dtype);
}

Expr compare(Op op, const Expr& a, const Expr& b) {
  const DType dtype = common_dtype(a, b);
  // A float16 entry of 0.1 equals the plain number 0.1, but no uint8 equals 256.
  const auto side = [&](const Expr& x) {
    return is_float(dtype) ? cast(x, dtype) : operand(x, dtype);
  };
  const Expr left = side(a);
  const Expr right = side(b);
  return Term::make(op, DType::boolean, {left, right});
}

Expr truth_of(const Expr& x) { return cast(x, DType::boolean); }

}  // namespace

std::shared_ptr<Term> Expr::constant(bool value) {
  return Term::constant(DType::boolean, {.integer = value ? 1 : 0});
}
std::shared_ptr<Term> Expr::constant(std::int64_t value) {
  return Term::constant(DType::i64, {.integer = value});
}
std::shared_ptr<Term> Expr::constant(double value) {
  return Term::constant(DType::f64, {.real = value});
}

Expr Expr::score() { return Term::make(Op::score, DType::f32); }
Expr Expr::batch() { return Term::make(Op::batch, DType::i64); }
Expr Expr::head() { return Term::make(Op::head, DType::i64); }
Expr Expr::query() { return Term::make(Op::query, DType::i64); }
Expr Expr::key() { return Term::make(Op::key, DType::i64); }

DType Expr::dtype() const noexcept { return term_->dtype; }

Expr& Expr::operator+=(const Expr& other) { return *this = *this + other; }
Expr& Expr::operator-=(const Expr& other) { return *this = *this - other; }
Expr& Expr::operator*=(const Expr& other) { return *this = *this * other; }
Expr& Expr::operator/=(const Expr& other) { return *this = *this / other; }
Expr& Expr::operator%=(const Expr& other) { return *this = *this % other; }
Expr& Expr::operator&=(const Expr& other) { return *this = *this & other; }
Expr& Expr::operator|=(const Expr& other) { return *this = *this | other; }
Expr& Expr::operator^=(const Expr& other) { return *this = *this ^ other; }
Expr& Expr::operator<<=(const Expr& other) { return *this = *this << other; }
Expr& Expr::operator>>=(const Expr& other) { return *this = *this >> other; }

Table::Table(const TensorView& array) {
  reporting_allocation(for_a_function, [&] {
    type_of(array.dtype);
    array_ = std::make_shared<const TensorView>(array);
  });
}

Expr Table::at(std::span<const Expr> indices) const { return Term::read(array_, indices); }

Expr operator-(const Expr& x) { return unary(Op::negate, x); }
Expr operator+(const Expr& a, const Expr& b) { return binary_or_logical(Op::add, a, b); }
Expr operator-(const Expr& a, const Expr& b) { return binary(Op::subtract, a, b); }
Expr operator*(const Expr& a, const Expr& b) { return binary_or_logical(Op::multiply, a, b); }
Expr operator/(const Expr& a, const Expr& b) {
  return binary(Op::divide, a, b, as_float(common_dtype(a, b)));
}
Expr operator%(const Expr& a, const Expr& b) { return binary(Op::remainder, a, b); }
Expr floor_div(const Expr& a, const Expr& b) { return binary(Op::floor_divide, a, b); }

Expr operator==(const Expr& a, const Expr& b) { return compare(Op::equal, a, b); }
Expr operator!=(const Expr& a, const Expr& b) { return compare(Op::not_equal, a, b); }
Expr operator<(const Expr& a, const Expr& b) { return compare(Op::less, a, b); }
Expr operator<=(const Expr& a, const Expr& b) { return compare(Op::less_equal, a, b); }
Expr operator>(const Expr& a, const Expr& b) { return b < a; }
Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }

Expr operator!(const Expr& x) { return ~truth_of(x); }
Expr operator&&(const Expr& a, const Expr& b) { return truth_of(a) & truth_of(b); }
Expr operator||(const Expr& a, const Expr& b) { return truth_of(a) | truth_of(b); }

Expr operator~(const Expr& x) { return unary(Op::bit_not, x); }
Expr operator&(const Expr& a, const Expr& b) { return binary(Op::bit_and, a, b); }
Expr operator|(const Expr& a, const Expr& b) { return binary(Op::bit_or, a, b); }
Expr operator^(const Expr& a, const Expr& b) { return binary(Op::bit_xor, a, b); }
Expr operator<<(const Expr& a, const Expr& count) { return binary(Op::shift_left, a, count); }
Expr operator>>(const Expr& a, const Expr& count) { return binary(Op::shift_right, a, count); }

Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  const DType dtype = common_dtype(if_true, if_false);
  const Expr chosen = operand(if_true, dtype);
  const Expr otherwise = operand(if_false, dtype);
  return held_to(dtype, Op::where, {condition, chosen, otherwise});
}
Expr minimum(const Expr& a, const Expr& b) { return binary_or_logical(Op::minimum, a, b); }
Expr maximum(const Expr& a, const Expr& b) { return binary_or_logical(Op::maximum, a, b); }
Expr clamp(const Expr& x, const Expr& low, const Expr& high) {
  return minimum(maximum(x, low), high);
}

Expr cast(const Expr& x, DType dtype) {
  reporting_allocation(for_a_function, [&] { type_of(dtype); });
  // A plain number that has been cast no longer adapts to other operands.
  return x.dtype() == dtype && !is_plain_number(x) ? x : Term::make(Op::convert, dtype, {x});
}
Expr detach(const Expr& x) {
  return is_plain_number(x) ? x : Term::make(Op::detach, x.dtype(), {x});
}

Expr abs(const Expr& x) { return unary(Op::abs, x); }
Expr floor(const Expr& x) { return rounded(Op::floor, x); }
Expr ceil(const Expr& x) { return is_float(x.dtype()) ? -floor(-x) : x; }
Expr trunc(const Expr& x) { return is_float(x.dtype()) ? where(x < 0, ceil(x), floor(x)) : x; }
Expr round(const Expr& x) { return rounded(Op::round, x); }
Expr pow(const Expr& base, const Expr& exponent) { return binary(Op::power, base, exponent); }

Expr sqrt(const Expr& x) { return of_float(Op::sqrt, x); }
Expr exp(const Expr& x) { return of_float(Op::exp, x); }
Expr exp2(const Expr& x) { return of_float(Op::exp2, x); }
Expr expm1(const Expr& x) { return of_float(Op::expm1, x); }
Expr log(const Expr& x) { return of_float(Op::log, x); }
Expr log2(const Expr& x) { return of_float(Op::log2, x); }
Expr log1p(const Expr& x) { return of_float(Op::log1p, x); }
Expr tanh(const Expr& x) { return of_float(Op::tanh, x); }
Expr sigmoid(const Expr& x) { return of_float(Op::sigmoid, x); }
Expr erf(const Expr& x) { return of_float(Op::erf, x); }
Expr sin(const Expr& x) { return of_float(Op::sin, x); }
Expr cos(const Expr& x) { return of_float(Op::cos, x); }
Expr atan(const Expr& x) { return of_float(Op::atan, x); }

}  // namespace rapt::expr
