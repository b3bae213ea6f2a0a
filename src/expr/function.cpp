#include "rapt/function.hpp"

#include "base/allocation.hpp"
#include "expr/term.hpp"
#include "expr/text_form.hpp"

namespace rapt {

Function::Function(std::string_view text, std::span<const TensorView> tables)
    : graph_(reporting_allocation(expr::for_a_function, [&] {
        return std::make_shared<const expr::Graph>(expr::parse(text, tables));
      })) {}

std::string Function::text() const {
  return reporting_allocation(expr::for_a_function, [&] { return expr::print(*graph_); });
}

std::span<const TensorView> Function::tables() const noexcept { return graph_->tables(); }

std::shared_ptr<const expr::Graph> Function::graph_of(const Expr& answer) {
  return reporting_allocation(expr::for_a_function, [&] {
    return std::make_shared<const expr::Graph>(expr::flatten(answer));
  });
}

}  // namespace rapt
