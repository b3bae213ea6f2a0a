// What an Expr refers to.
#pragma once

#include <memory>
#include <vector>

#include "expr/graph.hpp"
#include "rapt/expr.hpp"

namespace rapt::expr {

/// What an OutOfMemoryError says that the memory was for.
inline constexpr const char* for_a_function = "for a mask or score function";

/// A node that is in no graph yet. It never changes while an Expr can reach it.
struct Term {
  Op op = Op::constant;
  DType dtype = DType::boolean;
  Value value{};                              ///< For `constant`.
  std::shared_ptr<const TensorView> table{};  ///< For `read`.
  std::vector<Expr> operands{};
  Term* next_to_free = nullptr;

  static const Term& of(const Expr& x) { return *x.term_; }
  static std::shared_ptr<Term> constant(DType dtype, Value value);
  static Expr make(Op op, DType dtype, std::initializer_list<Expr> operands = {});
  static Expr read(std::shared_ptr<const TensorView> table, std::span<const Expr> indices);
};

/// Each term that `answer` needs becomes one node, and equal views become one table.
Graph flatten(const Expr& answer);

}  // namespace rapt::expr
