#include "expr/term.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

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

}  // namespace

Term::~Term() {
  std::vector<Expr> orphans = std::move(operands);
  while (!orphans.empty()) {
    const Expr last = std::move(orphans.back());
    orphans.pop_back();
    if (last.term_.use_count() != 1) continue;
    // The copies keep its operands alive, so its own destructor frees none of them.
    orphans.insert(orphans.end(), last.term_->operands.begin(), last.term_->operands.end());
  }
}

Expr Term::make(Op op, DType dtype, std::vector<Expr> operands,
                std::shared_ptr<const TensorView> table) {
  auto term = std::make_shared<Term>();
  term->op = op;
  term->dtype = dtype;
  term->table = std::move(table);
  term->operands = std::move(operands);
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
