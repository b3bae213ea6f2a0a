// Mask and score functions, as values that Rapt can analyse, vectorise and differentiate.
#pragma once

#include <concepts>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "rapt/expr.hpp"
#include "rapt/tensor.hpp"

namespace rapt::expr {
class Graph;
}

#pragma GCC visibility push(default)
namespace rapt {

/// A mask function, (b, h, p, j) -> bool, or a score function, (score, b, h, p, j) -> number. It
/// never changes, is cheap to copy, and refers to its tables without owning them.
///
/// It has at most 65,536 operations and 1,024 tables.
class Function {
 public:
  /// Calls `body` once, on expressions that stand for the arguments.
  template <std::invocable<Expr, Expr, Expr, Expr> Body>
  Function(const Body& body)  // NOLINT(misc-explicit-constructor)
      : graph_(graph_of(body(Expr::batch(), Expr::head(), Expr::query(), Expr::key()))) {}
  template <std::invocable<Expr, Expr, Expr, Expr, Expr> Body>
  Function(const Body& body)  // NOLINT(misc-explicit-constructor)
      : graph_(graph_of(
            body(Expr::score(), Expr::batch(), Expr::head(), Expr::query(), Expr::key()))) {}

  /// From what text() and tables() gave.
  Function(std::string_view text, std::span<const TensorView> tables);

  std::string text() const;

  /// Each table once, in the order in which they were first read.
  std::span<const TensorView> tables() const noexcept;

  /// Not part of the public interface.
  const expr::Graph& graph() const noexcept { return *graph_; }

 private:
  static std::shared_ptr<const expr::Graph> graph_of(const Expr& answer);

  std::shared_ptr<const expr::Graph> graph_;
};

}  // namespace rapt
#pragma GCC visibility pop
