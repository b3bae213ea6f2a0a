#include "cuda/jit/function_plan.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "base/element.hpp"
#include "base/float_mode.hpp"
#include "expr/bounds.hpp"
#include "expr/evaluate.hpp"
#include "expr/interval.hpp"
#include "expr/normal_form.hpp"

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
  const auto [low, high] = bound::values_of(dtype);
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
    : end_word_(first_word) {
  lay_out(function, has_wide_positions);
}

FunctionPlan::FunctionPlan(const expr::Graph& derivative, const FunctionPlan& earlier,
                           bool has_wide_positions)
    : end_word_(earlier.end_word_),
      table_words_(earlier.table_words_),
      earlier_tables_(table_words_.size()),
      is_derivative_(true) {
  lay_out(derivative, has_wide_positions);
}

void FunctionPlan::lay_out(const expr::Graph& function, bool has_wide_positions) {
  const FloatMode mode(Subnormals::keep);
  facts_.resize(function.size() + 1);
  for (const TensorView& table : function.tables().subspan(earlier_tables_)) {
    table_words_.push_back(end_word_);
    end_word_ += 2 + 2 * table.rank();
  }
  const std::vector<bool> is_decisive = expr::find_decisive(function);
  for (Id id = 0; id < function.size(); ++id) facts_[id].is_decisive = is_decisive[id];
  const std::vector<expr::Value> values = fold_constants(function);
  place_constants(function, values);
  find_narrow(function, values, has_wide_positions);
  find_form(function);
}

/// Returns a value for each node, of which only the constants' mean anything.
std::vector<expr::Value> FunctionPlan::fold_constants(const expr::Graph& function) {
  std::vector<expr::Value> values(function.size());
  const auto is_constant = [&](Id id) { return constant(id) != nullptr; };
  for (Id id = 0; id < function.size(); ++id) {
    const expr::Node& node = function[id];
    if (expr::is_argument(node.op) || node.op == Op::read) continue;
    if (expr::divides_integers(node)) {
      const Id divisor = node.operands[1];
      facts_[id].may_divide_by_zero = !is_constant(divisor) || values[divisor].integer == 0;
    }
    if (may_divide_by_zero(id) || !std::ranges::all_of(node.operands, is_constant)) continue;
    std::array<expr::Value, 3> operands;
    std::ranges::transform(node.operands, operands.begin(), [&](Id each) { return values[each]; });
    const expr::Type type = node.operands.empty() ? node.type : function[node.operands.back()].type;
    values[id] = expr::apply(node, type, {operands.data(), node.operands.size()});
    facts_[id].constant.emplace();
  }
  return values;
}

/// A window's size or a prefix's length is a constant of the text, and must not cost a compile.
void FunctionPlan::place_constants(const expr::Graph& function,
                                   std::span<const expr::Value> values) {
  struct Use {
    bool is_operand = false;
    bool is_literal = false;
  };
  std::vector<Use> uses(function.size());
  for (Id id = 0; id < function.size(); ++id) {
    const expr::Node& node = function[id];
    if (constant(id) != nullptr) continue;
    for (const Id operand : node.operands) uses[operand].is_operand = true;
    if (wants_literal(node)) uses[node.operands[1]].is_literal = true;
  }
  for (Id id = 0; id < function.size(); ++id) {
    std::optional<Constant>& known = facts_[id].constant;
    const bool is_answer = id == function.size() - 1;
    if (!known || !(uses[id].is_operand || is_answer)) continue;
    const expr::Type type = function[id].type;
    // The slope of `score * c` is c, which must not cost a compile either.
    if ((is_answer && !is_derivative_) || uses[id].is_literal || type == expr::Type::boolean ||
        constant_words_.size() == max_passed_constants) {
      known->literal = word_of(type, values[id]);
    } else {
      known->word = end_word_++;
      constant_words_.push_back(word_of(type, values[id]));
    }
  }
}

/// The analysis assumes only what holds for every call of the variant: no length, and no table's
/// entries.
void FunctionPlan::find_narrow(const expr::Graph& function, std::span<const expr::Value> values,
                               bool has_wide_positions) {
  constexpr Index most = gpu::max_count;
  const Index furthest = has_wide_positions ? 2 * max_position : 2 * most;
  const expr::Region region{{0, most}, {0, most}, {-furthest, furthest}, {0, most + 64}};
  std::vector<expr::Bounds> bounds(function.size());
  for (Id id = 0; id < function.size(); ++id) {
    const expr::Node& node = function[id];
    expr::Bounds& own = bounds[id];
    if (const Constant* known = constant(id)) {
      own = anything_of(dtype_of(node.type));
      const Index value = values[id].integer;
      if (node.type == expr::Type::integer && (!known->word || (value >= -most && value <= most))) {
        own = {{.integer = known->word ? -most : value}, {.integer = known->word ? most : value}};
      }
    } else {
      own = node.op == Op::read ? anything_of(function.tables()[node.table].dtype)
                                : expr::bounds_of(function, id, region, nullptr, bounds);
    }
    facts_[id].is_narrow = node.type == expr::Type::integer && own.low.integer >= INT32_MIN &&
                           own.high.integer <= INT32_MAX;
  }
}

/// Each list is preceded by its length, so no two forms read alike and none begins another.
void FunctionPlan::find_form(const expr::Graph& function) {
  std::vector<std::int32_t> numbers;
  numbers.reserve(std::size_t{8} * function.size());
  const auto add = [&](auto... each) { (numbers.push_back(static_cast<std::int32_t>(each)), ...); };
  const auto packed = [](auto... bytes) {
    std::uint32_t word = 0;
    ((word = word << 8 | static_cast<std::uint8_t>(bytes)), ...);
    return word;
  };
  add(function.tables().size(), function.size());
  for (int n = 0; const TensorView& table : function.tables()) {
    add(packed(table.dtype, is_passed_by_value(table)), word_of_table(n++));
  }
  for (Id id = 0; id < function.size(); ++id) {
    const expr::Node& node = function[id];
    const auto& [known, narrow, decisive, divides_by_zero] = facts_[id];
    add(packed(node.op, node.type, node.dtype, node.operands.size()),
        packed(known.has_value(), narrow, decisive, divides_by_zero));
    for (const Id operand : node.operands) add(operand);
    if (node.op == Op::read) add(node.table);
    if (known) add(known->word.value_or(-1), known->literal, known->literal >> 32);
  }
  form_.assign(reinterpret_cast<const char*>(numbers.data()), std::span(numbers).size_bytes());
}

void FunctionPlan::add_arguments(Arguments& arguments, std::span<const TensorView> tables,
                                 std::span<void* const> sums) const {
  const FloatMode mode(Subnormals::keep);
  for (std::size_t n = earlier_tables_; n < tables.size(); ++n) {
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
