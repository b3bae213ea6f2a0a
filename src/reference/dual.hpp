// Dual numbers. The definition's two passes, run on these, are their own tangent passes.
#pragma once

#include <cmath>
#include <type_traits>

namespace rapt::reference {

struct Dual {
  double value = 0;
  double tangent = 0;

  // NOLINTNEXTLINE(misc-explicit-constructor): A constant is a dual number that does not move.
  Dual(double x = 0, double dx = 0) : value(x), tangent(dx) {}

  /// f(x), given f and f' here. What does not move stays still, even where the slope is infinite.
  Dual through(double f, double slope) const { return {f, tangent == 0 ? 0 : tangent * slope}; }

  friend Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
  friend Dual operator-(Dual a) { return {-a.value, -a.tangent}; }
  friend Dual operator-(Dual a, Dual b) { return a + -b; }
  friend Dual operator*(Dual a, Dual b) {
    return a.through(a.value * b.value, b.value) + b.through(0, a.value);
  }
  friend Dual operator/(Dual a, Dual b) {
    const double y = a.value / b.value;
    return a.through(y, 1 / b.value) + b.through(0, -y / b.value);
  }
  Dual& operator+=(Dual b) { return *this = *this + b; }

  friend Dual exp(Dual a) { return a.through(std::exp(a.value), std::exp(a.value)); }
  friend Dual log(Dual a) { return a.through(std::log(a.value), 1 / a.value); }
  friend Dual sin(Dual a) { return a.through(std::sin(a.value), std::cos(a.value)); }
  friend Dual cos(Dual a) { return a.through(std::cos(a.value), -std::sin(a.value)); }
  friend Dual tanh(Dual a) {
    const double y = std::tanh(a.value);
    return a.through(y, 1 - y * y);
  }
  friend Dual pow(Dual a, Dual b) {
    const double y = std::pow(a.value, b.value);
    return a.through(y, b.value == 0 ? 0 : b.value * std::pow(a.value, b.value - 1)) +
           b.through(0, a.value == 0 && b.value >= 0 ? 0 : y * std::log(a.value));
  }
};

/// A double drops the tangent.
template <class Number>
Number as(Dual x) {
  if constexpr (std::is_same_v<Number, Dual>) {
    return x;
  } else {
    return x.value;
  }
}

inline double value_of(double x) { return x; }
inline double value_of(Dual x) { return x.value; }

/// What a pass writes of a number.
inline double result_of(double x) { return x; }
inline double result_of(Dual x) { return x.tangent; }

inline bool is_zero(double x) { return x == 0; }
inline bool is_zero(Dual x) { return x.value == 0 && x.tangent == 0; }

}  // namespace rapt::reference
