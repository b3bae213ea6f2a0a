#include "expr/graph.hpp"

#include <utility>

#include "base/element.hpp"
#include "base/memory.hpp"
#include "base/text.hpp"
#include "expr/real_arithmetic.hpp"
#include "expr/signature.hpp"

namespace rapt::expr {
namespace {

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
  return add({.op = Op::convert, .type = type_of(dtype), .dtype = dtype, .operands = {x}});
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
  return add({.op = Op::read,
              .type = type_of(view.dtype),
              .table = table,
              .operands = {indices.begin(), indices.end()}});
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
  return add({.op = op,
              .type = is_comparison(op) ? Type::boolean : type,
              .operands = {operands.begin(), operands.end()}});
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
  nodes_.push_back(std::move(node));
  return size() - 1;
}

}  // namespace rapt::expr
