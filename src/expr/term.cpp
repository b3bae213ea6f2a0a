#include "expr/term.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/allocation.hpp"

namespace rapt::expr {
namespace {

int number_of(const TensorView& table, Graph& graph) {
  const std::span<const TensorView> known = graph.tables();
  const auto found = std::find_if(known.begin(), known.end(), [&](const TensorView& other) {
    return other.data == table.data && other.dtype == table.dtype && other.shape == table.shape &&
           other.strides == table.strides && other.device == table.device;
  });
  return found == known.end() ? graph.add_table(table) : static_cast<int>(found - known.begin());
}

/// Frees a chain of any length without recursion, and without allocating.
void free_term(Term* term) noexcept {
  thread_local Term* waiting = nullptr;
  thread_local bool is_freeing = false;
  term->next_to_free = std::exchange(waiting, term);
  if (std::exchange(is_freeing, true)) return;
  while (waiting != nullptr) delete std::exchange(waiting, waiting->next_to_free);
  is_freeing = false;
}

std::shared_ptr<Term> new_term(Op op, DType dtype, std::span<const Expr> operands) {
  return reporting_allocation(for_a_function, [&] {
    std::shared_ptr<Term> term(new Term{.op = op, .dtype = dtype}, free_term);
    term->operands.assign(operands.begin(), operands.end());
    return term;
  });
}

}  // namespace

std::shared_ptr<Term> Term::constant(DType dtype, Value value) {
  std::shared_ptr<Term> term = new_term(Op::constant, dtype, {});
  term->value = value;
  return term;
}

Expr Term::make(Op op, DType dtype, std::initializer_list<Expr> operands) {
  return Expr(new_term(op, dtype, operands));
}

Expr Term::read(std::shared_ptr<const TensorView> table, std::span<const Expr> indices) {
  std::shared_ptr<Term> term = new_term(Op::read, table->dtype, indices);
  term->table = std::move(table);
  return Expr(std::move(term));
}

Graph flatten(const Expr& answer) {
  struct Visit {
    const Term* term;
    std::size_t operands_seen = 0;
  };
  Graph graph;
  std::unordered_map<const Term*, Id> ids;
  std::vector<Id> operands;
  for (std::vector<Visit> path{{&Term::of(answer)}}; !path.empty();) {
    const Term& term = *path.back().term;
    if (path.back().operands_seen < term.operands.size()) {
      const Term* next = &Term::of(term.operands[path.back().operands_seen++]);
      if (!ids.contains(next)) path.push_back({next});
      continue;
    }
    operands.clear();
    for (const Expr& operand : term.operands) operands.push_back(ids[&Term::of(operand)]);
    const Node node{.op = term.op,
                    .type = type_of(term.dtype),
                    .dtype = term.dtype,
                    .table = term.table ? number_of(*term.table, graph) : 0,
                    .value = term.value};
    ids[&term] = graph.copy(node, operands);
    path.pop_back();
  }
  return graph;
}

}  // namespace rapt::expr
