#include "reference/derivative.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/element.hpp"

namespace rapt::reference {
namespace {

using expr::Op;

/// The share that goes to `a` when the greater of `a` and `b` is taken.
double share_of_greater(double a, double b) { return a == b ? 0.5 : a < b ? 0 : 1; }

/// The derivatives of y = op(a, b) by a and by b. Where there is none, it is PyTorch's choice.
template <class Number>
std::array<Number, 2> slopes(Op op, Number a, Number b, Number y) {
  using std::cos, std::exp, std::log, std::pow, std::sin;
  using std::numbers::inv_sqrtpi, std::numbers::ln2;
  const double at_a = value_of(a);
  const double at_b = value_of(b);
  switch (op) {
    case Op::convert: return {1};
    case Op::negate: return {-1};
    case Op::abs: return {at_a > 0 ? 1.0 : at_a < 0 ? -1.0 : 0.0};
    case Op::add: return {1, 1};
    case Op::subtract: return {1, -1};
    case Op::multiply:
    case Op::chain: return {b, a};
    case Op::divide: return {1 / b, -y / b};
    case Op::remainder: return {1, -std::round((at_a - value_of(y)) / at_b)};
    case Op::power:
      // An exponent of 0 gives a slope of 0 at any base, but that slope still moves with it.
      return {at_b == 0 ? as<Number>(Dual(b).through(0, 1 / at_a)) : b * pow(a, b - 1),
              at_a == 0 && at_b >= 0 ? 0 : y * log(a)};
    case Op::minimum: return {share_of_greater(at_b, at_a), share_of_greater(at_a, at_b)};
    case Op::maximum: return {share_of_greater(at_a, at_b), share_of_greater(at_b, at_a)};
    case Op::sqrt: return {0.5 / y};
    case Op::exp: return {y};
    case Op::exp2: return {y * ln2};
    case Op::expm1: return {exp(a)};
    case Op::log: return {1 / a};
    case Op::log2: return {1 / (a * ln2)};
    case Op::log1p: return {1 / (1 + a)};
    case Op::tanh: return {1 - y * y};
    case Op::sigmoid: return {y * (1 - y)};
    case Op::erf: return {2 * inv_sqrtpi * exp(-a * a)};
    case Op::sin: return {cos(a)};
    case Op::cos: return {-sin(a)};
    case Op::atan: return {1 / (1 + a * a)};
    default: return {};  // Steps, such as floor, and detach.
  }
}

template <class Number>
Number number_at(const Tape& tape, expr::Id id) {
  return as<Number>({tape.outcomes[id].value.real, tape.tangents[id]});
}

/// A node's derivatives by its first two operands.
template <class Number>
std::array<Number, 2> slopes_at(const Tape& tape, expr::Id id) {
  const expr::Operands& operands = tape.graph[id].operands;
  if (operands.empty()) return {};
  return slopes(tape.graph[id].op, number_at<Number>(tape, operands.front()),
                number_at<Number>(tape, operands.back()), number_at<Number>(tape, id));
}

expr::Id branch_taken(const Tape& tape, const expr::Node& where) {
  return where.operands[tape.outcomes[where.operands[0]].value.integer != 0 ? 1 : 2];
}

/// How many bytes from its first entry a sound read finds its own in a table's like.
Index offset_in(const TensorView& table, const Tape& tape, const expr::Node& read) {
  Index offset = 0;
  for (int axis = 0; axis < table.rank(); ++axis) {
    const Index index = tape.outcomes[read.operands[axis]].value.integer;
    offset += (index < 0 ? index + table.shape[axis] : index) * table.strides[axis];
  }
  return offset * size_of(table.dtype);
}

}  // namespace

double Tape::push_forward(double of_score, std::span<const Operand> of_tables) const {
  std::ranges::fill(tangents, 0);
  for (expr::Id id = 0; id < graph.size(); ++id) {
    const expr::Node& node = graph[id];
    if (!expr::is_real(node.type) || outcomes[id].fault != expr::Outcome::sound) continue;
    if (node.op == Op::score) {
      tangents[id] = of_score;
    } else if (node.op == Op::read) {
      if (!of_tables[node.table]) continue;
      const TensorView& table = of_tables[node.table].tensor;
      const auto* const first = static_cast<const std::byte*>(table.data);
      tangents[id] = read_float(first + offset_in(table, *this, node), table.dtype);
    } else if (node.op == Op::where) {
      tangents[id] = tangents[branch_taken(*this, node)];
    } else {
      const auto by = slopes_at<double>(*this, id);
      for (std::size_t n = 0; n < node.operands.size(); ++n) {
        const double moved = tangents[node.operands[n]];
        if (moved != 0 && by[n] != 0) tangents[id] += moved * by[n];
      }
    }
  }
  return tangents.back();
}

template <class Number>
Number Tape::backpropagate(Number gradient, std::span<const MutableOperand> tables) const {
  std::ranges::fill(gradients, 0);
  gradients.back() = gradient;
  Dual of_score = 0;
  for (expr::Id id = graph.size() - 1; id >= 0; --id) {
    const expr::Node& node = graph[id];
    const Dual g = gradients[id];
    // A branch that was not taken has no gradient, so its NaN or its fault goes no further.
    if (is_zero(g) || !expr::is_real(node.type)) continue;

    if (node.op == Op::score) {
      of_score += g;
    } else if (node.op == Op::read) {
      if (tables.empty() || !tables[node.table]) continue;
      const MutableTensorView& table = tables[node.table].tensor;
      std::byte* const entry = static_cast<std::byte*>(table.data) + offset_in(table, *this, node);
      write_float(entry, table.dtype, read_float(entry, table.dtype) + result_of(as<Number>(g)));
    } else if (node.op == Op::where) {
      gradients[branch_taken(*this, node)] += g;
    } else {
      const auto by = slopes_at<Number>(*this, id);
      for (std::size_t n = 0; n < node.operands.size(); ++n) {
        if (!is_zero(by[n])) gradients[node.operands[n]] += g * by[n];
      }
    }
  }
  return as<Number>(of_score);
}

template double Tape::backpropagate(double, std::span<const MutableOperand>) const;
template Dual Tape::backpropagate(Dual, std::span<const MutableOperand>) const;

}  // namespace rapt::reference
