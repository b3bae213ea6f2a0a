#include "cpu/jobs/bias_gradients.hpp"

#include <cstring>

#include "base/element.hpp"
#include "core/backend.hpp"
#include "cpu/jobs/parts.hpp"

namespace rapt::cpu {
namespace {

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

}  // namespace rapt::cpu
