#include "expr/evaluate.hpp"

#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "base/element.hpp"
#include "base/text.hpp"
#include "expr/real_arithmetic.hpp"

namespace rapt::expr {
namespace {

template <class Number>
bool compare(Op op, Number a, Number b) {
  switch (op) {
    case Op::equal: return a == b;
    case Op::not_equal: return a != b;
    case Op::less: return a < b;
    default: return a <= b;
  }
}

Index on_integers(Op op, Type type, Index a, Index b) {
  switch (op) {
    case Op::bit_not: return type == Type::boolean ? a ^ 1 : ~a;
    case Op::bit_and: return a & b;
    case Op::bit_or: return a | b;
    case Op::bit_xor: return a ^ b;
    case Op::shift_left: return arithmetic::shift_left(a, b);
    case Op::shift_right: return arithmetic::shift_right(a, b);
    case Op::negate: return arithmetic::negate(a);
    case Op::abs: return arithmetic::abs(a);
    case Op::add: return arithmetic::add(a, b);
    case Op::subtract: return arithmetic::subtract(a, b);
    case Op::multiply: return arithmetic::multiply(a, b);
    case Op::floor_divide: return arithmetic::floor_divide(a, b);
    case Op::remainder: return arithmetic::remainder(a, b);
    case Op::power: return arithmetic::power(a, b);
    case Op::minimum: return arithmetic::minimum(a, b);
    default: return arithmetic::maximum(a, b);
  }
}

double on_reals(Op op, double a, double b) {
  switch (op) {
    case Op::negate: return -a;
    case Op::abs: return std::abs(a);
    case Op::add: return a + b;
    case Op::subtract: return a - b;
    case Op::multiply: return a * b;
    case Op::floor_divide: return arithmetic::real_floor_divide(a, b);
    case Op::remainder: return arithmetic::floored_remainder(std::fmod(a, b), b);
    case Op::power: return std::pow(a, b);
    case Op::minimum: return arithmetic::minimum(a, b);
    case Op::maximum: return arithmetic::maximum(a, b);
    case Op::divide: return a / b;
    case Op::floor: return std::floor(a);
    case Op::round: return arithmetic::round(a);
    case Op::sqrt: return std::sqrt(a);
    case Op::exp: return std::exp(a);
    case Op::exp2: return std::exp2(a);
    case Op::expm1: return std::expm1(a);
    case Op::log: return std::log(a);
    case Op::log2: return std::log2(a);
    case Op::log1p: return std::log1p(a);
    case Op::tanh: return std::tanh(a);
    case Op::sigmoid: return 1 / (1 + std::exp(-a));
    case Op::erf: return std::erf(a);
    case Op::sin: return std::sin(a);
    case Op::cos: return std::cos(a);
    case Op::atan: return std::atan(a);
    default: return arithmetic::chain(a, b);
  }
}

Value converted(const Node& node, Type from, Value x) {
  if (is_real(node.type)) {
    return {.real = is_real(from) ? arithmetic::round_to(x.real, node.dtype)
                                  : arithmetic::to_float(x.integer, node.dtype)};
  }
  if (!is_real(from)) return {.integer = arithmetic::narrow(x.integer, node.dtype)};
  if (node.type == Type::boolean) return {.integer = static_cast<Index>(x.real != 0)};
  return {.integer = arithmetic::narrow(arithmetic::truncate(x.real), node.dtype)};
}

bool is_faulty(const Outcome& outcome) { return outcome.fault != Outcome::sound; }

Outcome outcome_of_read(const Graph& graph, Id id, std::span<const Outcome> earlier) {
  const Node& node = graph[id];
  for (const Id index : node.operands) {
    if (is_faulty(earlier[index])) return {.fault = earlier[index].fault};
  }
  const TensorView& table = graph.tables()[node.table];
  Index offset = 0;
  for (int axis = 0; axis < table.rank(); ++axis) {
    const Index index = earlier[node.operands[axis]].value.integer;
    const Index place = arithmetic::place_of(index, table.shape[axis]);
    if (place < 0) return {.fault = id};
    offset += place * table.strides[axis];
  }
  return {entry_of(table, offset)};
}

/// The operand that alone gives the node's outcome, whatever the others are, if there is one.
const Outcome* deciding_operand(const Node& node, std::span<const Outcome> earlier) {
  if (node.op == Op::where) {
    const Outcome& condition = earlier[node.operands[0]];
    if (is_faulty(condition)) return nullptr;
    return &earlier[node.operands[condition.value.integer != 0 ? 1 : 2]];
  }
  if (node.type == Type::boolean && (node.op == Op::bit_and || node.op == Op::bit_or)) {
    const Index settling = node.op == Op::bit_or ? 1 : 0;
    for (const Id operand : node.operands) {
      const Outcome& outcome = earlier[operand];
      if (!is_faulty(outcome) && outcome.value.integer == settling) return &outcome;
    }
  }
  return nullptr;
}

Outcome outcome_of_operation(const Graph& graph, Id id, std::span<const Outcome> earlier) {
  const Node& node = graph[id];
  if (const Outcome* deciding = deciding_operand(node, earlier)) return *deciding;
  std::array<Value, 3> values{};
  std::size_t count = 0;
  for (const Id operand : node.operands) {
    if (is_faulty(earlier[operand])) return {.fault = earlier[operand].fault};
    values[count++] = earlier[operand].value;
  }
  if (divides_integers(node) && values[1].integer == 0) return {.fault = id};
  return {apply(node, graph[node.operands.back()].type, {values.data(), count})};
}

}  // namespace

Value apply(const Node& node, Type operand_type, std::span<const Value> operands) noexcept {
  switch (node.op) {
    case Op::constant: return node.value;
    case Op::convert: return converted(node, operand_type, operands[0]);
    case Op::detach: return operands[0];
    case Op::where: return operands[operands[0].integer != 0 ? 1 : 2];
    default: break;
  }
  const Value a = operands[0];
  const Value b = operands[operands.size() > 1 ? 1 : 0];
  if (is_comparison(node.op)) {
    const bool holds = is_real(operand_type) ? compare(node.op, a.real, b.real)
                                             : compare(node.op, a.integer, b.integer);
    return {.integer = static_cast<Index>(holds)};
  }
  if (!is_real(node.type))
    return {.integer = on_integers(node.op, node.type, a.integer, b.integer)};
  const double real = on_reals(node.op, a.real, b.real);
  return {.real = node.type == Type::f32 ? static_cast<float>(real) : real};
}

Value entry_of(const TensorView& table, Index offset) noexcept {
  const std::byte* entry =
      static_cast<const std::byte*>(table.data) + offset * size_of(table.dtype);
  if (is_float(table.dtype)) return {.real = read_float(entry, table.dtype)};
  return {.integer = arithmetic::narrow(read_integer(entry, table.dtype), table.dtype)};
}

Outcome evaluate(const Graph& graph, const Point& point, std::span<Outcome> outcomes) noexcept {
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    Outcome& outcome = outcomes[id];
    switch (node.op) {
      case Op::batch: outcome = {{.integer = point.batch}}; break;
      case Op::head: outcome = {{.integer = point.head}}; break;
      case Op::query: outcome = {{.integer = point.query}}; break;
      case Op::key: outcome = {{.integer = point.key}}; break;
      case Op::score:
        outcome = {{.real = arithmetic::round_to(point.score, dtype_of(node.type))}};
        break;
      case Op::constant: outcome = {node.value}; break;
      case Op::read: outcome = outcome_of_read(graph, id, outcomes); break;
      default: outcome = outcome_of_operation(graph, id, outcomes);
    }
  }
  return outcomes[graph.size() - 1];
}

void raise_fault(std::string_view name, const Graph& graph, const Point& point) {
  std::vector<Outcome> outcomes(graph.size());
  const Id fault = evaluate(graph, point, outcomes).fault;
  const std::string place =
      text("(batch, head, query, key) = ", Dims{point.batch, point.head, point.query, point.key});
  if (fault == Outcome::sound) {
    // An index that depends on the score may differ in a kernel, which rounds in its own way. Or a
    // table has been written to since.
    fail<IndexError>(name, " read a table out of range, or divided an integer by zero, at ", place,
                     ".");
  }
  const Node& node = graph[fault];
  if (node.op != Op::read) {
    fail(name, " divides the integer ", outcomes[node.operands[0]].value.integer, " by zero at ",
         place, ". Guard the division with where.");
  }
  const Dims& shape = graph.tables()[node.table].shape;
  Dims index;
  for (const Id operand : node.operands) index.push_back(outcomes[operand].value.integer);
  fail<IndexError>(name, " reads index ", index.size() == 1 ? text(index[0]) : text(index),
                   " of a table of shape ", shape, ", which is out of range, at ", place,
                   ". Enlarge the table, clamp the index, or guard the read with where.");
}

}  // namespace rapt::expr
