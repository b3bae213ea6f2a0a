#include "core/backward.hpp"

namespace rapt {

SequenceGradients BackwardArrays::sequence(const Batch& batch, const Placement& placement) const {
  const auto of_queries = [&](const auto& operand) {
    return operand.slice(batch.shape, placement.entry, placement.queries.begin);
  };
  SequenceGradients g{};
  g.out = of_queries(out);
  g.statistics = of_queries(statistics);
  g.has_lse = has_lse;
  g.grad_out = of_queries(grad_out);
  g.grad_lse = of_queries(grad_lse);
  g.grad_q = of_queries(grad_q);
  g.grad_k = grad_k.slice(batch.shape, placement.entry, placement.keys.begin);
  g.grad_v = grad_v.slice(batch.shape, placement.entry, placement.keys.begin);
  for (std::size_t n = 0; n < grad_biases.size() && !placement.padding; ++n) {
    g.grad_biases[n] = grad_biases[n].slice(batch.shape, placement.entry);
  }
  return g;
}

std::vector<const MutableOperand*> BackwardArrays::wanted() const {
  std::vector<const MutableOperand*> all{&grad_q, &grad_k, &grad_v, &grad_sinks};
  for (const MutableOperand& bias : grad_biases) all.push_back(&bias);
  for (const MutableOperand& table : grad_tables) all.push_back(&table);
  std::erase_if(all, [](const MutableOperand* gradient) { return !*gradient; });
  return all;
}

Sharing sharing_of(const Problem& problem, const Operand& bias) {
  const Batch& batch = problem.batch;
  const auto shares = [&](int axis, Index full) { return full > 1 && bias.size(axis) == 1; };
  Sharing sharing{.heads = shares(bias.axes.head, problem.heads.query),
                  .queries = shares(bias.axes.row, batch.longest_query()),
                  .keys = shares(bias.axes.column, batch.longest_key())};
  for (int axis = 0; axis < batch.shape.size(); ++axis) {
    if (shares(axis < bias.axes.batch_rank ? axis : Axes::none, batch.shape[axis])) {
      sharing.batch_axes |= 1U << axis;
    }
  }
  return sharing;
}

DType gradient_type_of(const Problem& problem, const Operand& bias) {
  const bool is_narrow = size_of(bias.tensor.dtype) < size_of(problem.sum_type());
  return is_narrow && sharing_of(problem, bias).any() ? problem.sum_type() : bias.tensor.dtype;
}

}  // namespace rapt
