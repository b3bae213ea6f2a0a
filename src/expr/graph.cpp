#include "expr/graph.hpp"

#include "base/element.hpp"
#include "base/memory.hpp"
#include "base/text.hpp"
#include "expr/real_arithmetic.hpp"

namespace rapt::expr {
namespace {

constexpr auto signatures = std::to_array<Signature>({
    {Op::batch, "batch", 0, Takes::anything},
    {Op::head, "head", 0, Takes::anything},
    {Op::query, "query", 0, Takes::anything},
    {Op::key, "key", 0, Takes::anything},
    {Op::score, "score", 0, Takes::anything},
    {Op::constant, "constant", 0, Takes::anything},
    {Op::read, "read", 0, Takes::anything},
    {Op::convert, "convert", 1, Takes::anything},
    {Op::detach, "detach", 1, Takes::anything},
    {Op::where, "where", 3, Takes::anything},
    {Op::equal, "equal", 2, Takes::anything},
    {Op::not_equal, "not_equal", 2, Takes::anything},
    {Op::less, "less", 2, Takes::anything},
    {Op::less_equal, "less_equal", 2, Takes::anything},
    {Op::bit_not, "bit_not", 1, Takes::bits},
    {Op::bit_and, "bit_and", 2, Takes::bits},
    {Op::bit_or, "bit_or", 2, Takes::bits},
    {Op::bit_xor, "bit_xor", 2, Takes::bits},
    {Op::shift_left, "shift_left", 2, Takes::integers},
    {Op::shift_right, "shift_right", 2, Takes::integers},
    {Op::negate, "negate", 1, Takes::numbers},
    {Op::abs, "abs", 1, Takes::numbers},
    {Op::add, "add", 2, Takes::numbers},
    {Op::subtract, "subtract", 2, Takes::numbers},
    {Op::multiply, "multiply", 2, Takes::numbers},
    {Op::floor_divide, "floor_divide", 2, Takes::numbers},
    {Op::remainder, "remainder", 2, Takes::numbers},
    {Op::power, "power", 2, Takes::numbers},
    {Op::minimum, "minimum", 2, Takes::numbers},
    {Op::maximum, "maximum", 2, Takes::numbers},
    {Op::divide, "divide", 2, Takes::floats},
    {Op::floor, "floor", 1, Takes::floats},
    {Op::round, "round", 1, Takes::floats},
    {Op::sqrt, "sqrt", 1, Takes::floats},
    {Op::exp, "exp", 1, Takes::floats},
    {Op::exp2, "exp2", 1, Takes::floats},
    {Op::expm1, "expm1", 1, Takes::floats},
    {Op::log, "log", 1, Takes::floats},
    {Op::log2, "log2", 1, Takes::floats},
    {Op::log1p, "log1p", 1, Takes::floats},
    {Op::tanh, "tanh", 1, Takes::floats},
    {Op::sigmoid, "sigmoid", 1, Takes::floats},
    {Op::erf, "erf", 1, Takes::floats},
    {Op::sin, "sin", 1, Takes::floats},
    {Op::cos, "cos", 1, Takes::floats},
    {Op::atan, "atan", 1, Takes::floats},
    {Op::chain, "chain", 2, Takes::floats},
});

constexpr bool lists_each_op_in_order() {
  for (std::size_t n = 0; n < signatures.size(); ++n) {
    if (signatures[n].op != static_cast<Op>(n)) return false;
  }
  return signatures.back().op == Op::chain;
}
static_assert(lists_each_op_in_order());

void check_type(const Signature& signature, Type type) {
  const auto require = [&](bool fits, std::string_view kinds) {
    if (fits) return;
    fail<ArgumentTypeError>("In a mask or score function, ", signature.name, " takes ", kinds,
                            ", but was given ", dtype_of(type), ". Convert its operands first.");
  };
  switch (signature.takes) {
    case Takes::anything: break;
    case Takes::bits: require(!is_real(type), "bools or integers"); break;
    case Takes::integers: require(type == Type::integer, "integers"); break;
    case Takes::numbers: require(type != Type::boolean, "integers or floats"); break;
    case Takes::floats: require(is_real(type), "floats"); break;
  }
}

}  // namespace

const Signature& signature_of(Op op) noexcept { return signatures[static_cast<std::size_t>(op)]; }

std::optional<Op> op_named(std::string_view name) noexcept {
  for (const Signature& signature : signatures) {
    if (signature.name == name) return signature.op;
  }
  return std::nullopt;
}

Type type_of(DType dtype) {
  if (dtype == DType::boolean) return Type::boolean;
  if (is_float(dtype)) return dtype == DType::f64 ? Type::f64 : Type::f32;
  if (dtype == DType::f8_e4m3) {
    fail<ArgumentTypeError>("A mask or score function cannot use values that are ", dtype,
                            ": only a KV cache may hold them. Use float32.");
  }
  if (!is_integer(dtype) || dtype == DType::u64) {
    fail<ArgumentTypeError>("A mask or score function cannot use values that are ", dtype,
                            ": its integers are signed, with 64 bits. Use int64.");
  }
  return Type::integer;
}

DType dtype_of(Type type) noexcept {
  switch (type) {
    case Type::boolean: return DType::boolean;
    case Type::integer: return DType::i64;
    case Type::f32: return DType::f32;
    default: return DType::f64;
  }
}

int Graph::add_table(const TensorView& table) {
  const int number = static_cast<int>(tables_.size());
  if (number == max_tables) {
    fail("A mask or score function has more than ", max_tables,
         " tables, which is the limit. Stack them into one, and index its first axis.");
  }
  type_of(table.dtype);
  check_memory(text("table ", number, " of a mask or score function"), table, table.device);
  tables_.push_back(table);
  return number;
}

void Graph::replace_tables(std::span<const TensorView> tables) {
  tables_.clear();
  for (const TensorView& table : tables) add_table(table);
}

Id Graph::argument(Op op) {
  const auto integer_argument = [&](Uses uses) { return add({op, Type::integer, uses}); };
  switch (op) {
    case Op::batch: return integer_argument(uses_batch);
    case Op::head: return integer_argument(uses_head);
    case Op::query: return integer_argument(uses_query);
    case Op::key: return integer_argument(uses_key);
    default: fail(signature_of(op).name, " is not one of a function's integer arguments.");
  }
}

Id Graph::score(Type type) {
  if (!is_real(type)) fail<ArgumentTypeError>("A score is a float, not ", dtype_of(type), ".");
  return add({Op::score, type, uses_score});
}

Id Graph::constant(Type type, Value value) {
  const DType dtype = dtype_of(type);
  const Value held = is_real(type) ? Value{.real = arithmetic::round_to(value.real, dtype)}
                                   : Value{.integer = arithmetic::narrow(value.integer, dtype)};
  return add({.op = Op::constant, .type = type, .value = held});
}

Id Graph::convert(Id x, DType dtype) {
  type_at(x);
  return add(
      {.op = Op::convert, .type = type_of(dtype), .dtype = dtype, .operands = Operands({&x, 1})});
}

Id Graph::read(int table, std::span<const Id> indices) {
  if (table < 0 || table >= std::ssize(tables_)) {
    fail("A mask or score function reads table ", table, ", but has ", tables_.size(), " tables.");
  }
  const TensorView& view = tables_[table];
  if (std::ssize(indices) != view.rank()) {
    fail("A mask or score function reads a table of shape ", view.shape, " with ", indices.size(),
         indices.size() == 1 ? " index" : " indices", ". Give one index for each axis.");
  }
  for (const Id index : indices) {
    if (type_at(index) == Type::integer) continue;
    fail<ArgumentTypeError>("A mask or score function reads a table of shape ", view.shape,
                            " with an index that is ", dtype_of(type_at(index)),
                            ". Indices must be integers.");
  }
  return add(
      {.op = Op::read, .type = type_of(view.dtype), .table = table, .operands = Operands(indices)});
}

Id Graph::apply(Op op, std::initializer_list<Id> operands) { return operation(op, operands); }

Id Graph::copy(const Node& node, std::span<const Id> operands) {
  const int expected = signature_of(node.op).operands;
  if (node.op != Op::read && std::ssize(operands) != expected) {
    fail("In a mask or score function, ", signature_of(node.op).name, " takes ", expected,
         expected == 1 ? " operand" : " operands", ", but was given ", operands.size(), ".");
  }
  switch (node.op) {
    case Op::score: return score(node.type);
    case Op::constant: return constant(node.type, node.value);
    case Op::read: return read(node.table, operands);
    case Op::convert: return convert(operands[0], node.dtype);
    default: return is_argument(node.op) ? argument(node.op) : operation(node.op, operands);
  }
}

Id Graph::operation(Op op, std::span<const Id> operands) {
  const Signature& signature = signature_of(op);
  if (op <= Op::convert || std::ssize(operands) != signature.operands) {
    fail("In a mask or score function, ", signature.name, " cannot be applied to ", operands.size(),
         " operands.");
  }
  if (op == Op::where && type_at(operands[0]) != Type::boolean) {
    fail<ArgumentTypeError>("In a mask or score function, the condition of where is ",
                            dtype_of(type_at(operands[0])), ", but must be bool.");
  }
  const Type type = type_at(operands.back());
  const Type other = type_at(operands[op == Op::where ? 1 : 0]);
  if (other != type) {
    fail<ArgumentTypeError>("In a mask or score function, ", signature.name, " was given ",
                            dtype_of(other), " and ", dtype_of(type), ". Convert one of them.");
  }
  check_type(signature, type);
  return add(
      {.op = op, .type = is_comparison(op) ? Type::boolean : type, .operands = Operands(operands)});
}

Type Graph::type_at(Id operand) const {
  if (operand < 0 || operand >= size()) {
    fail("Operation ", size(), " of a mask or score function uses operation ", operand,
         ", but may use only earlier ones.");
  }
  return nodes_[operand].type;
}

Id Graph::add(Node node) {
  if (size() == most_nodes_) {
    fail("A mask or score function has more than ", max_nodes,
         " operations, which is the limit. Put what a long loop computes into a table.");
  }
  for (const Id operand : node.operands) node.uses |= nodes_[operand].uses;
  nodes_.push_back(node);
  return size() - 1;
}

}  // namespace rapt::expr
