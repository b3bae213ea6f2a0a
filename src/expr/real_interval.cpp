// Rounding never reverses an order, so the evaluator's own results at an interval's ends bound its
// results inside, for any operation that is monotonic and correctly rounded.
#include <array>
#include <cmath>

#include "expr/evaluate.hpp"
#include "expr/interval.hpp"
#include "expr/real_arithmetic.hpp"

namespace rapt::expr {
namespace {

double largest_of(const Reals& x) { return std::max(-x.low, x.high); }
bool is_finite(const Reals& x) { return largest_of(x) < infinity; }

Reals abs(const Reals& x) { return {std::max({x.low, -x.high, 0.0}), largest_of(x), x.has_nan}; }

/// For a function that, with either operand held, only rises or only falls with the other.
Reals at_corners(const Node& node, const Reals& a, const Reals& b) {
  Reals result{infinity, -infinity, a.has_nan || b.has_nan};
  for (const double x : {a.low, a.high}) {
    for (const double y : {b.low, b.high}) {
      const std::array<Value, 2> operands{{{.real = x}, {.real = y}}};
      const double value = apply(node, node.type, operands).real;
      if (std::isnan(value)) return any_real;
      result = hull(result, {value, value});
    }
  }
  return result;
}

/// For a rising function that is NaN below `start`.
Reals at_ends(const Node& node, const Reals& x, double start = -infinity) {
  const auto at = [&](double end) {
    const Value operand{.real = std::max(end, start)};
    return apply(node, node.type, {&operand, 1}).real;
  };
  return {at(x.low), at(x.high), x.has_nan || x.low < start};
}

/// The C library's functions may err by a few units in the last place, and so are not quite
/// monotonic. This allows 16 units of a float64, or one of the float32 that it is rounded to.
template <class Real>
Reals loosened_as(const Reals& x) {
  using Limits = std::numeric_limits<Real>;
  const auto below = [](double end) -> double {
    const double finite = std::min<double>(end, Limits::max());
    const double slack = std::abs(finite) * (sizeof(Real) == 4 ? 0x1p-22 : 0x1p-48) + Limits::min();
    return static_cast<Real>(finite - slack);
  };
  return {below(x.low), -below(-x.high), x.has_nan};
}

Reals loosened(const Node& node, const Reals& x) {
  return node.type == Type::f32 ? loosened_as<float>(x) : loosened_as<double>(x);
}

Reals multiply(const Node& node, const Reals& a, const Reals& b) {
  if ((a.has(0) && !is_finite(b)) || (b.has(0) && !is_finite(a))) return any_real;
  return at_corners(node, a, b);
}

/// Whether arithmetic::real_floor_divide gives the floor of the true quotient, which is monotonic.
bool divides_exactly(const Reals& a, const Reals& b) {
  return is_finite(b) && !b.has(0) && largest_of(a) / abs(b).low < 0x1p48;
}

Reals remainder(const Node& node, const Reals& a, const Reals& b) {
  if (b.low == b.high && divides_exactly(a, b) &&
      arithmetic::real_floor_divide(a.low, b.low) == arithmetic::real_floor_divide(a.high, b.low)) {
    return at_corners(node, a, b);
  }
  const bool has_nan = a.has_nan || b.has_nan || !is_finite(a) || b.has(0);
  return {std::min(b.low, 0.0), std::max(b.high, 0.0), has_nan};
}

Reals power(const Node& node, const Reals& base, const Reals& exponent) {
  if (base.has_nan || exponent.has_nan) return any_real;  // Yet pow(NaN, 0) and pow(1, NaN) are 1.
  const double parity = exponent.low == exponent.high ? std::fmod(exponent.low, 2) : -1;
  const Reals x = parity == 0 ? abs(base) : base;
  const bool is_monotonic = x.low > 0 || (x.low == 0 && exponent.low > 0) || parity == 1;
  return is_monotonic ? loosened(node, at_corners(node, x, exponent)) : any_real;
}

}  // namespace

Reals on_intervals(const Node& node, const Reals& a, const Reals& b) noexcept {
  switch (node.op) {
    case Op::negate: return {-a.high, -a.low, a.has_nan};
    case Op::abs: return abs(a);
    case Op::add:
    case Op::subtract:
    case Op::minimum:
    case Op::maximum: return at_corners(node, a, b);
    case Op::multiply:
    case Op::chain: return multiply(node, a, b);
    case Op::divide: return b.has(0) ? any_real : at_corners(node, a, b);
    case Op::floor_divide: return divides_exactly(a, b) ? at_corners(node, a, b) : any_real;
    case Op::remainder: return remainder(node, a, b);
    case Op::power: return power(node, a, b);
    case Op::floor:
    case Op::round: return at_ends(node, a);
    case Op::sqrt: return at_ends(node, a, 0);
    case Op::log:
    case Op::log2: return loosened(node, at_ends(node, a, 0));
    case Op::log1p: return loosened(node, at_ends(node, a, -1));
    case Op::exp:
    case Op::exp2:
    case Op::expm1:
    case Op::tanh:
    case Op::sigmoid:
    case Op::erf:
    case Op::atan: return loosened(node, at_ends(node, a));
    case Op::sin:
    case Op::cos: return {-1, 1, a.has_nan || !is_finite(a)};
    default: return any_real;
  }
}

}  // namespace rapt::expr
