#include "cpu/jobs/shared_gradients.hpp"

#include <algorithm>
#include <cstring>

#include "base/element.hpp"
#include "base/walk.hpp"
#include "core/backend.hpp"
#include "cpu/jobs/cost.hpp"

namespace rapt::cpu {
namespace {

Index elements_of(const MutableTensorView& tensor, int axes) {
  Index count = 1;
  for (int axis = 0; axis < axes; ++axis) count *= tensor.shape[axis];
  return count;
}

/// Calls visit(n, address) for one part of the addresses of an array's first `axes` axes.
template <class Visit>
void for_each_in_part(const MutableTensorView& tensor, int axes, Index part, Index parts,
                      const Visit& visit) {
  const Range own = part_of(elements_of(tensor, axes), 1, parts, part);
  Index n = 0;
  for_each_address(tensor, axes, [&](std::byte* address) {
    if (n >= own.begin && n < own.end) visit(n, address);
    ++n;
  });
}

bool is_shared(const Problem& problem, const BackwardArrays& arrays, std::size_t bias) {
  const Sharing sharing = sharing_of(problem, problem.scoring.biases[bias]);
  return arrays.grad_biases[bias] && (sharing.batch_axes != 0 || sharing.heads);
}

template <class Real>
double sum_of(const std::byte* first, std::size_t stride, Index count) {
  double sum = 0;
  for (Index n = 0; n < count; ++n) sum += *reinterpret_cast<const Real*>(first + n * stride);
  return sum;
}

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

Index BiasGradients::shared_elements(const Problem& problem, const BackwardArrays& arrays) {
  Index elements = 0;
  for (std::size_t n = 0; n < arrays.grad_biases.size(); ++n) {
    const MutableTensorView& tensor = arrays.grad_biases[n].tensor;
    if (is_shared(problem, arrays, n)) elements += elements_of(tensor, tensor.rank());
  }
  return elements;
}

BiasGradients::BiasGradients(const Problem& problem, const BackwardArrays& arrays, Index replicas)
    : problem_(problem), replicas_(replicas) {
  for (std::size_t n = 0; n < arrays.grad_biases.size(); ++n) {
    const MutableOperand& gradient = arrays.grad_biases[n];
    if (!gradient) continue;
    Target& target = targets_.emplace_back(Target{n, &gradient, {}, replica_bytes_});
    if (replicas == 1 || !is_shared(problem, arrays, n)) continue;
    const Dims& shape = gradient.tensor.shape;
    const DType dtype = problem.sum_type();
    target.replica = {
        gradient.name, {nullptr, dtype, shape, contiguous_strides(shape)}, gradient.axes};
    replica_bytes_ += aligned(elements_of(gradient.tensor, shape.size()) * size_of(dtype));
  }
}

void BiasGradients::clear(Index part, Index parts, std::byte* workspace) const {
  const Range own = part_of(replicas_, 1, parts, part);
  std::memset(workspace + own.begin * replica_bytes_, 0, own.size() * replica_bytes_);
  for (const Target& target : targets_) {
    if (target.replica) continue;
    const MutableTensorView& tensor = target.gradient->tensor;
    const int last = tensor.rank() - 1;
    const bool by_rows = tensor.strides[last] == 1;
    const std::size_t bytes = (by_rows ? tensor.shape[last] : 1) * size_of(tensor.dtype);
    for_each_in_part(tensor, by_rows ? last : last + 1, part, parts,
                     [bytes](Index /*n*/, std::byte* first) { std::memset(first, 0, bytes); });
  }
}

void BiasGradients::gather(Index part, Index parts, const std::byte* workspace) const {
  const auto sum = problem_.sum_type() == DType::f64 ? sum_of<double> : sum_of<float>;
  const Index bytes = size_of(problem_.sum_type());
  for (const Target& target : targets_) {
    if (!target.replica) continue;
    const MutableTensorView& tensor = target.gradient->tensor;
    for_each_in_part(tensor, tensor.rank(), part, parts, [&](Index n, std::byte* element) {
      write_float(element, tensor.dtype,
                  sum(workspace + target.offset + n * bytes, replica_bytes_, replicas_));
    });
  }
}

void BiasGradients::redirect(SequenceGradients& gradients, const Placement& placement,
                             Index replica, std::byte* workspace) const {
  for (const Target& target : targets_) {
    if (!target.replica || placement.padding) continue;
    MutableOperand own = target.replica;
    own.tensor.data = workspace + replica * replica_bytes_ + target.offset;
    gradients.grad_biases[target.bias] = own.slice(problem_.batch.shape, placement.entry);
  }
}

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
