#include "cpu/jobs/table_gradients.hpp"

#include <algorithm>

#include "base/element.hpp"
#include "core/backend.hpp"
#include "cpu/jobs/parts.hpp"

namespace rapt::cpu {
namespace {

Index elements_in(const MutableOperand& gradient) {
  return gradient ? elements_of(gradient.tensor, gradient.tensor.rank()) : 0;
}

/// Whether every read of a table has `argument` itself as its index along one and the same axis.
bool is_divided_by(const expr::Graph& graph, int table, expr::Op argument) {
  for (int axis = 0; axis < graph.tables()[table].rank(); ++axis) {
    const auto keeps_apart = [&](const expr::Node& node) {
      return node.op != expr::Op::read || node.table != table ||
             graph[node.operands[axis]].op == argument;
    };
    if (std::ranges::all_of(graph.nodes(), keeps_apart)) return true;
  }
  return false;
}

}  // namespace

Sharing TableGradients::sharing(const Problem& problem, const BackwardArrays& arrays) {
  Sharing sharing;
  for (int table = 0; table < std::ssize(arrays.grad_tables); ++table) {
    if (elements_in(arrays.grad_tables[table]) == 0) continue;
    const expr::Graph& graph = problem.scoring.score_mod->graph;
    sharing.queries = sharing.keys = true;
    sharing.heads |= !is_divided_by(graph, table, expr::Op::head);
    if (!is_divided_by(graph, table, expr::Op::batch)) sharing.batch_axes = ~0U;
  }
  return sharing;
}

Index TableGradients::elements(const BackwardArrays& arrays) {
  Index count = 0;
  for (const MutableOperand& gradient : arrays.grad_tables) count += elements_in(gradient);
  return count;
}

TableGradients::TableGradients(const BackwardArrays& arrays, Index replicas)
    : arrays_(arrays),
      replicas_(replicas),
      replica_bytes_(aligned(elements(arrays) * sizeof(double))) {
  for (const MutableOperand& gradient : arrays.grad_tables) {
    parts_.push_back({elements_, elements_ + elements_in(gradient)});
    elements_ = parts_.back().end;
  }
}

double* TableGradients::sums(Index replica, std::byte* workspace) const {
  return wanted() ? reinterpret_cast<double*>(workspace + replica * replica_bytes_) : nullptr;
}

void TableGradients::clear(Index part, Index parts, std::byte* workspace) const {
  const Range own = part_of(elements_, 1, parts, part);
  for (Index replica = 0; replica < replicas_ && wanted(); ++replica) {
    std::fill_n(sums(replica, workspace) + own.begin, own.size(), 0.0);
  }
}

void TableGradients::gather(Index part, Index parts, std::byte* workspace) const {
  for (std::size_t table = 0; table < parts_.size(); ++table) {
    if (parts_[table].empty()) continue;
    const MutableTensorView& tensor = arrays_.grad_tables[table].tensor;
    for_each_in_part(tensor, tensor.rank(), part, parts, [&](Index n, std::byte* element) {
      double sum = 0;
      for (Index replica = 0; replica < replicas_; ++replica) {
        sum += sums(replica, workspace)[parts_[table].begin + n];
      }
      write_float(element, tensor.dtype, sum);
    });
  }
}

}  // namespace rapt::cpu
