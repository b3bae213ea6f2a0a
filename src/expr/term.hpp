// What an Expr refers to.
#pragma once

#include <memory>
#include <vector>

#include "expr/graph.hpp"
#include "rapt/expr.hpp"

namespace rapt::expr {

/// A node that is in no graph yet. It never changes while an Expr can reach it.
struct Term {
  Op op = Op::constant;
  DType dtype = DType::boolean;
  Value value{};                              ///< For `constant`.
  std::shared_ptr<const TensorView> table{};  ///< For `read`.
  std::vector<Expr> operands{};

  /// Frees a chain of any length without recursion.
  ~Term();

  static const Term& of(const Expr& x) { return *x.term_; }
  static Expr make(Op op, DType dtype, std::vector<Expr> operands = {},
                   std::shared_ptr<const TensorView> table = {});
};

/// Each term that `answer` needs becomes one node, and equal views become one table.
Graph flatten(const Expr& answer);

}  // namespace rapt::expr
