// The expressions in which mask and score functions are written. See function.hpp.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include "rapt/tensor.hpp"

namespace rapt::expr {
struct Term;
}

#pragma GCC visibility push(default)
namespace rapt {

class Function;

// Call the functions below without a namespace: their arguments lead the compiler here.
namespace expr {

/// A value that depends on a function's arguments. It is cheap to copy, and an Expr that is used
/// twice is computed once. It has no one value for `if`, `?:` or std::min, which do not compile:
/// use where() and minimum().
///
/// Operations mean what they do in PyTorch: `/` gives a float, `%` has the divisor's sign, integers
/// wrap, and mixed types are promoted. A plain number adapts to the other operand, so an integer
/// times 0.5 is a float32. Operands of the wrong type throw ArgumentTypeError, at the latest when
/// the Function is made.
class Expr {
 public:
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Expr(Number number) {  // NOLINT(misc-explicit-constructor)
    if constexpr (std::is_same_v<Number, bool>) {
      term_ = constant(number);
    } else if constexpr (std::is_integral_v<Number>) {
      term_ = constant(static_cast<std::int64_t>(number));
    } else {
      term_ = constant(static_cast<double>(number));
    }
  }

  /// The arguments b, h, p and j are int64. The score counts as float32, and whatever follows from
  /// it is widened when the scores are float64.
  DType dtype() const noexcept;

  Expr& operator+=(const Expr& other);
  Expr& operator-=(const Expr& other);
  Expr& operator*=(const Expr& other);
  Expr& operator/=(const Expr& other);
  Expr& operator%=(const Expr& other);
  Expr& operator&=(const Expr& other);
  Expr& operator|=(const Expr& other);
  Expr& operator^=(const Expr& other);
  Expr& operator<<=(const Expr& other);
  Expr& operator>>=(const Expr& other);

 private:
  friend class rapt::Function;
  friend struct Term;

  explicit Expr(std::shared_ptr<Term> term) : term_(std::move(term)) {}

  static std::shared_ptr<Term> constant(bool value);
  static std::shared_ptr<Term> constant(std::int64_t value);
  static std::shared_ptr<Term> constant(double value);

  static Expr score();
  static Expr batch();
  static Expr head();
  static Expr query();
  static Expr key();

  std::shared_ptr<Term> term_;
};

/// An array that a function reads when it runs. It may have any type but uint64, and is not owned.
///
/// A negative index counts from the end. One out of range touches no memory, and throws IndexError
/// only if the function's answer needs the entry: where(), `&&` and `||` can guard a read.
class Table {
 public:
  explicit Table(const TensorView& array);

  /// All of a std::vector, a std::array or the like, as one axis.
  template <class Container>
    requires requires(Container& entries) { TensorView(std::data(entries), Dims{}); }
  explicit Table(Container& entries)
      : Table(TensorView(std::data(entries), Dims{std::ssize(entries)})) {}

  /// The entry at one index for each axis. With no axes, `table()` is a scalar that may change
  /// from one call to the next.
  template <std::convertible_to<Expr>... Indices>
  Expr operator()(const Indices&... indices) const {
    const std::initializer_list<Expr> all{Expr(indices)...};
    return at(all);
  }
  Expr operator[](const Expr& index) const { return (*this)(index); }
  Expr at(std::span<const Expr> indices) const;

 private:
  std::shared_ptr<const TensorView> array_;
};

Expr operator-(const Expr& x);
Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator*(const Expr& a, const Expr& b);
Expr operator/(const Expr& a, const Expr& b);
/// An integer divisor of 0 throws ArgumentError, if the answer needs the result.
Expr operator%(const Expr& a, const Expr& b);
/// Python's `//`. A divisor of 0 is treated as for `%`.
Expr floor_div(const Expr& a, const Expr& b);

Expr operator==(const Expr& a, const Expr& b);
Expr operator!=(const Expr& a, const Expr& b);
Expr operator<(const Expr& a, const Expr& b);
Expr operator<=(const Expr& a, const Expr& b);
Expr operator>(const Expr& a, const Expr& b);
Expr operator>=(const Expr& a, const Expr& b);

/// These three take any type, and ask whether it is not zero.
Expr operator!(const Expr& x);
Expr operator&&(const Expr& a, const Expr& b);
Expr operator||(const Expr& a, const Expr& b);

Expr operator~(const Expr& x);
Expr operator&(const Expr& a, const Expr& b);
Expr operator|(const Expr& a, const Expr& b);
Expr operator^(const Expr& a, const Expr& b);
Expr operator<<(const Expr& a, const Expr& count);
Expr operator>>(const Expr& a, const Expr& count);

Expr where(const Expr& condition, const Expr& if_true, const Expr& if_false);
Expr minimum(const Expr& a, const Expr& b);
Expr maximum(const Expr& a, const Expr& b);
Expr clamp(const Expr& x, const Expr& low, const Expr& high);

/// To an integer type, a float is cut towards zero.
Expr cast(const Expr& x, DType dtype);
/// The same value, through which no gradient flows.
Expr detach(const Expr& x);

Expr abs(const Expr& x);
Expr floor(const Expr& x);
Expr ceil(const Expr& x);
Expr trunc(const Expr& x);
/// Halves go to the even neighbour.
Expr round(const Expr& x);
Expr pow(const Expr& base, const Expr& exponent);

Expr sqrt(const Expr& x);
Expr exp(const Expr& x);
Expr exp2(const Expr& x);
Expr expm1(const Expr& x);
Expr log(const Expr& x);
Expr log2(const Expr& x);
Expr log1p(const Expr& x);
Expr tanh(const Expr& x);
Expr sigmoid(const Expr& x);
Expr erf(const Expr& x);
Expr sin(const Expr& x);
Expr cos(const Expr& x);
Expr atan(const Expr& x);

}  // namespace expr

using expr::Expr;
using expr::Table;

}  // namespace rapt
#pragma GCC visibility pop
