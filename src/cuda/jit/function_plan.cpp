#include "cuda/jit/function_plan.hpp"

#include <algorithm>
#include <bit>

#include "base/element.hpp"
#include "base/float_mode.hpp"
#include "expr/bounds.hpp"
#include "expr/decisive.hpp"
#include "expr/evaluate.hpp"
#include "expr/interval.hpp"
#include "expr/signature.hpp"

namespace rapt::cuda {
namespace {

using expr::Id;
using expr::Op;

/// The rest are written into the source, so that a long function cannot fill the parameter.
constexpr std::size_t max_passed_constants = 64;

/// Whether the compiler makes far better code for a second operand that it knows. It would for a
/// divisor too, but that is often a length, such as a chunk's.
bool wants_literal(const expr::Node& node) {
  return node.op == Op::power || node.op == Op::shift_left || node.op == Op::shift_right;
}

expr::Bounds anything_of(DType dtype) {
  if (is_float(dtype)) return {{.real = -expr::infinity}, {.real = expr::infinity}, true};
  const auto [low, high] = expr::values_of(dtype);
  return {{.integer = low}, {.integer = high}};
}

}  // namespace

Index word_of(expr::Type type, expr::Value value) {
  switch (type) {
    case expr::Type::f32: return std::bit_cast<std::uint32_t>(static_cast<float>(value.real));
    case expr::Type::f64: return std::bit_cast<Index>(value.real);
    default: return value.integer;
  }
}

FunctionPlan::FunctionPlan(const expr::Graph& function, int first_word, bool has_wide_positions)
    : end_word_(first_word), is_decisive_(expr::find_decisive(function)) {
  const FloatMode mode(Subnormals::keep);
  for (const TensorView& table : function.tables()) {
    table_words_.push_back(end_word_);
    end_word_ += 2 + 2 * table.rank();
  }
  fold_constants(function);
  place_constants(function);
  find_narrow(function, has_wide_positions);
}

void FunctionPlan::fold_constants(const expr::Graph& function) {
  std::vector<expr::Value> operands;
  for (const expr::Node& node : function.nodes()) {
    operands.clear();
    for (const Id operand : node.operands) {
      if (const Constant* known = constant(operand)) operands.push_back(known->value);
    }
    const bool folds = !expr::is_argument(node.op) && node.op != Op::read &&
                       operands.size() == node.operands.size() &&
                       (!expr::divides_integers(node) || operands[1].integer != 0);
    const expr::Type type = node.operands.empty() ? node.type : function[node.operands.back()].type;
    constants_.emplace_back();
    if (folds) constants_.back() = Constant{expr::apply(node, type, operands), {}};
  }
}

/// A window's size or a prefix's length is a constant of the text, and must not cost a compile.
void FunctionPlan::place_constants(const expr::Graph& function) {
  std::vector<bool> is_used(function.size());
  std::vector<bool> is_literal(function.size());
  for (Id id = 0; id < function.size(); ++id) {
    const expr::Node& node = function[id];
    if (constant(id) != nullptr) continue;
    for (const Id operand : node.operands) is_used[operand] = true;
    if (wants_literal(node)) is_literal[node.operands[1]] = true;
  }
  for (Id id = 0; id < function.size() && constant_words_.size() < max_passed_constants; ++id) {
    std::optional<Constant>& known = constants_[id];
    const expr::Type type = function[id].type;
    if (!known || !is_used[id] || is_literal[id] || type == expr::Type::boolean) continue;
    known->word = end_word_++;
    constant_words_.push_back(word_of(type, known->value));
  }
}

/// It assumes only what holds for every call of the variant: no length, and no table's entries.
void FunctionPlan::find_narrow(const expr::Graph& function, bool has_wide_positions) {
  constexpr Index most = gpu::max_count;
  const Index furthest = has_wide_positions ? 2 * max_position : 2 * most;
  const expr::Region region{{0, most}, {0, most}, {-furthest, furthest}, {0, most + 64}};
  std::vector<expr::Bounds> bounds(function.size());
  for (Id id = 0; id < function.size(); ++id) {
    const expr::Node& node = function[id];
    expr::Bounds& own = bounds[id];
    if (const Constant* known = constant(id)) {
      own = anything_of(dtype_of(node.type));
      const Index value = known->value.integer;
      if (node.type == expr::Type::integer && (!known->word || (value >= -most && value <= most))) {
        own = {{.integer = known->word ? -most : value}, {.integer = known->word ? most : value}};
      }
    } else {
      own = node.op == Op::read ? anything_of(function.tables()[node.table].dtype)
                                : expr::bounds_of(function, id, region, nullptr, bounds);
    }
    is_narrow_.push_back(node.type == expr::Type::integer && own.low.integer >= INT32_MIN &&
                         own.high.integer <= INT32_MAX);
  }
}

void FunctionPlan::add_words(Arguments& arguments, std::span<const TensorView> tables,
                             std::span<void* const> sums) const {
  const FloatMode mode(Subnormals::keep);
  for (std::size_t n = 0; n < tables.size(); ++n) {
    const TensorView& table = tables[n];
    if (!is_passed_by_value(table)) {
      arguments.add(table.data);
    } else {
      arguments.add(table.empty() ? 0
                                  : word_of(expr::type_of(table.dtype), expr::entry_of(table, 0)));
    }
    arguments.add(sums.empty() ? nullptr : sums[n]);
    for (int axis = 0; axis < table.rank(); ++axis) {
      arguments.add(table.shape[axis]);
      arguments.add(table.shape[axis] > 1 ? table.strides[axis] * size_of(table.dtype) : 0);
    }
  }
  for (const Index word : constant_words_) arguments.add(word);
}

}  // namespace rapt::cuda
