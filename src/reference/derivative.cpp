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
std::array<double, 2> slopes(Op op, double a, double b, double y) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::ln2;
  switch (op) {
    case Op::convert: return {1};
    case Op::negate: return {-1};
    case Op::abs: return {a > 0 ? 1.0 : a < 0 ? -1.0 : 0.0};
    case Op::add: return {1, 1};
    case Op::subtract: return {1, -1};
    case Op::multiply:
    case Op::chain: return {b, a};
    case Op::divide: return {1 / b, -y / b};
    case Op::remainder: return {1, -std::round((a - y) / b)};
    case Op::power:
      return {b == 0 ? 0 : b * std::pow(a, b - 1), a == 0 && b >= 0 ? 0 : y * std::log(a)};
    case Op::minimum: return {share_of_greater(b, a), share_of_greater(a, b)};
    case Op::maximum: return {share_of_greater(a, b), share_of_greater(b, a)};
    case Op::sqrt: return {0.5 / y};
    case Op::exp: return {y};
    case Op::exp2: return {y * ln2};
    case Op::expm1: return {std::exp(a)};
    case Op::log: return {1 / a};
    case Op::log2: return {1 / (a * ln2)};
    case Op::log1p: return {1 / (1 + a)};
    case Op::tanh: return {1 - y * y};
    case Op::sigmoid: return {y * (1 - y)};
    case Op::erf: return {2 * inv_sqrtpi * std::exp(-a * a)};
    case Op::sin: return {std::cos(a)};
    case Op::cos: return {-std::sin(a)};
    case Op::atan: return {1 / (1 + a * a)};
    default: return {};  // Steps, such as floor, and detach.
  }
}

/// Zero for an operand that the node lacks.
expr::Value operand_of(const expr::Node& node, std::size_t n,
                       std::span<const expr::Outcome> outcomes) {
  return n < node.operands.size() ? outcomes[node.operands[n]].value : expr::Value{};
}

void add_to_entry(const MutableTensorView& table, const expr::Node& read,
                  std::span<const expr::Outcome> outcomes, double gradient) {
  auto* entry = static_cast<std::byte*>(table.data);
  for (int axis = 0; axis < table.rank(); ++axis) {
    Index index = outcomes[read.operands[axis]].value.integer;
    if (index < 0) index += table.shape[axis];
    entry += index * table.strides[axis] * size_of(table.dtype);
  }
  write_float(entry, table.dtype, read_float(entry, table.dtype) + gradient);
}

}  // namespace

double backpropagate(const expr::Graph& graph, std::span<const expr::Outcome> outcomes,
                     double gradient, std::span<const MutableOperand> tables,
                     std::span<double> gradients) {
  std::ranges::fill(gradients, 0);
  gradients.back() = gradient;
  double of_score = 0;
  for (expr::Id id = graph.size() - 1; id >= 0; --id) {
    const expr::Node& node = graph[id];
    const double g = gradients[id];
    // A branch that was not taken has no gradient, so its NaN or its fault goes no further.
    if (g == 0 || !is_float(expr::dtype_of(node.type))) continue;
    const auto operand = [&](std::size_t n) { return operand_of(node, n, outcomes); };

    if (node.op == Op::score) {
      of_score += g;
    } else if (node.op == Op::read) {
      if (tables.empty() || !tables[node.table]) continue;
      add_to_entry(tables[node.table].tensor, node, outcomes, g);
    } else if (node.op == Op::where) {
      gradients[node.operands[operand(0).integer != 0 ? 1 : 2]] += g;
    } else {
      const auto by = slopes(node.op, operand(0).real, operand(1).real, outcomes[id].value.real);
      for (std::size_t n = 0; n < node.operands.size(); ++n) {
        if (by[n] != 0) gradients[node.operands[n]] += g * by[n];
      }
    }
  }
  return of_score;
}

}  // namespace rapt::reference
