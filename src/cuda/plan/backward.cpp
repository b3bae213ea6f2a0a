// The launch sequences that start from each row's statistics: the backward pass, and the weights of
// keys.
#include <algorithm>

#include "cuda/plan/counts.hpp"
#include "cuda/plan/forward_kernels.hpp"
#include "cuda/plan/launch_sequences.hpp"

namespace rapt::cuda {
namespace {

/// Sets `to` to row-major sums, which are doubles or exact, or to zeros if there are none.
void fill(Queue& queue, const MutableTensorView& to, const void* sums, bool has_exact_sums) {
  static_assert(gpu::Fill::max_rank == Dims::capacity);
  const Index count = count_of(to.shape);
  const int size = size_of(to.dtype);
  if (sums == nullptr && to.strides == contiguous_strides(to.shape)) {
    queue.fill_with_zeros(to.data, count * size);
    return;
  }
  gpu::Fill call{};
  call.data = static_cast<char*>(to.data);
  call.type = to.dtype;
  call.rank = to.rank();
  for (int axis = 0; axis < to.rank(); ++axis) {
    call.shape[axis] = to.shape[axis];
    call.strides[axis] = to.shape[axis] > 1 ? to.strides[axis] * size : 0;
  }
  call.count = count;
  call.sums = sums;
  call.has_exact_sums = has_exact_sums;
  queue.launch({.routine = Routine::fill}, blocks_for(count, gpu::simple_threads), call,
               Arguments({}));
}

/// A row-major array in the workspace.
Operand take_array(Queue& queue, DType dtype, const Dims& shape, const Axes& axes) {
  const std::byte* const memory = queue.take<std::byte>(count_of(shape) * size_of(dtype));
  return {"workspace", {memory, dtype, shape, contiguous_strides(shape)}, axes};
}

/// A row-major array in the workspace, with `columns` sums for each row of q.
Operand take_rows(Queue& queue, const Problem& problem, Index columns) {
  Dims shape = problem.lse_shape();
  shape.push_back(columns);
  const int rank = problem.q.axes.batch_rank;
  return take_array(queue, problem.sum_type(), shape,
                    {.batch_rank = rank, .head = rank, .row = rank + 1, .column = rank + 2});
}

Operand take_terms(Queue& queue, const Problem& problem) {
  return take_rows(queue, problem, sizeof(gpu::RowTerms<float>) / sizeof(float));
}

/// With no channels, and so as yet no gradient.
gpu::RowCall row_call(const Problem& problem, const Operand& statistics, const Operand& terms,
                      Arguments& arguments) {
  gpu::RowCall call{};
  call.entries = problem.batch.packed() ? 1 : problem.batch.entries();
  call.heads = static_cast<int>(problem.heads.query);
  call.tokens = static_cast<int>(problem.batch.query_tokens);
  call.statistics = arguments.array(statistics);
  call.row_terms = arguments.array(terms);
  return call;
}

/// The terms take the form in which the kernels that follow will use them.
void find_terms(Queue& queue, const Problem& problem, bool fuses_exponent, const gpu::RowCall& call,
                const Arguments& arguments) {
  Variant variant{.routine = Routine::prepare_rows, .sum_type = problem.sum_type()};
  variant.tiling.fuses_exponent = fuses_exponent;
  queue.launch(variant,
               blocks_for(count_of(problem.lse_shape()), gpu::simple_threads / gpu::warp_size),
               call, arguments);
}

class Backward {
 public:
  Backward(const Problem& problem, const BackwardArrays& arrays, const Target& target)
      : call_(problem, target),
        arrays_(arrays),
        copies_grad_out_(target.family->has_tensor_cores &&
                         (arrays.grad_out.tensor.dtype != problem.q.tensor.dtype ||
                          !has_aligned_rows(arrays.grad_out, 16))) {
    const auto is_wanted = [](const MutableOperand& gradient) {
      return static_cast<bool>(gradient);
    };
    for (std::size_t n = 0; n < arrays.grad_biases.size(); ++n) {
      if (arrays.grad_biases[n] && sharing_of(problem, problem.scoring.biases[n]).any()) {
        shared_biases_ |= 1U << n;
      }
    }
    has_exact_sums_ = arrays.is_deterministic &&
                      (shared_biases_ != 0 || std::ranges::any_of(arrays.grad_tables, is_wanted));
    std::vector<bool> tables(problem.scoring.tables().size());
    if (arrays.grad_k || arrays.grad_v) {
      for_keys_ = variant(Loop::key_gradients, tables, arrays.grad_k);
      if (arrays.grad_v) for_keys_->features.second_result_type = arrays.grad_v.tensor.dtype;
    }
    // Each pair is visited once in either kernel. This one has a bias's columns across its lanes.
    if (arrays.grad_q || std::ranges::any_of(arrays.grad_biases, is_wanted) ||
        std::ranges::any_of(arrays.grad_tables, is_wanted)) {
      std::transform(arrays.grad_tables.begin(), arrays.grad_tables.end(), tables.begin(),
                     is_wanted);
      for_queries_ = variant(Loop::query_gradients, tables, arrays.grad_q);
      for_queries_->features.has_exact_sums = has_exact_sums_;
      for (std::size_t n = 0; n < arrays.grad_biases.size(); ++n) {
        if (!arrays.grad_biases[n]) continue;
        for_queries_->features.bias_gradient_types |=
            static_cast<std::uint32_t>(arrays.grad_biases[n].tensor.dtype) << 4 * n;
      }
    }
  }

  void operator()(Queue& queue) const {
    const Problem& problem = call_.problem();
    const std::vector<void*> table_sums = start_tables(queue);
    Arguments arguments(problem.batch.shape);
    gpu::Attention call = call_.begin(queue, arguments, table_sums);
    prepare_rows(queue, call, arguments);
    call.grad_q = arguments.array(arrays_.grad_q);
    call.grad_k = arguments.array(arrays_.grad_k);
    call.grad_v = arguments.array(arrays_.grad_v);
    const std::vector<void*> bias_sums = start_biases(queue, call, arguments);

    if (for_queries_) {
      const Tiling& tiling = for_queries_->tiling;
      if (has_exact_sums_) {
        gpu::Attention first = call;
        first.finds_exponents = true;
        first.grad_q = {};
        const Index blocks = call_.grid_over_rows(first, tiling.block_rows(), 1);
        queue.launch(*for_queries_, blocks, first, arguments);
      }
      const int chunks = arrays_.grad_q ? tiling.chunks(Loop::query_gradients, problem.sizes) : 1;
      const Index blocks = call_.grid_over_rows(call, tiling.block_rows(), chunks);
      queue.launch(*for_queries_, blocks, call, arguments);
    }
    if (for_keys_) {
      const Tiling& tiling = for_keys_->tiling;
      const Index blocks = call_.grid_over_keys(call, tiling.block_rows(),
                                                tiling.chunks(Loop::key_gradients, problem.sizes));
      queue.launch(*for_keys_, blocks, call, arguments);
    }
    store_sums(queue, arrays_.grad_biases, bias_sums);
    store_sums(queue, arrays_.grad_tables, table_sums);
  }

 private:
  Variant variant(Loop loop, const std::vector<bool>& tables, const MutableOperand& result) const {
    Variant made = call_.variant(loop, &tables);
    if (!copies_grad_out_) made.features.grad_out_type = arrays_.grad_out.tensor.dtype;
    if (result) made.features.result_type = result.tensor.dtype;
    return made;
  }

  bool fuses_exponent() const {
    return for_keys_ ? for_keys_->tiling.fuses_exponent
                     : for_queries_ && for_queries_->tiling.fuses_exponent;
  }

  /// Zeroed sums for each element of a gradient. Many pairs add to one, so they are exact or in
  /// float64.
  void* take_sums(Queue& queue, const MutableOperand& gradient) const {
    const Index size = has_exact_sums_ ? sizeof(gpu::ExactSum) : sizeof(double);
    const Index bytes = count_of(gradient.tensor.shape) * size;
    void* const sums = queue.take<std::byte>(bytes);
    queue.fill_with_zeros(sums, bytes);
    return sums;
  }

  void store_sums(Queue& queue, std::span<const MutableOperand> gradients,
                  std::span<void* const> sums) const {
    for (std::size_t n = 0; n < sums.size(); ++n) {
      if (sums[n] != nullptr) fill(queue, gradients[n].tensor, sums[n], has_exact_sums_);
    }
  }

  std::vector<void*> start_tables(Queue& queue) const {
    std::vector<void*> sums(arrays_.grad_tables.size());
    for (std::size_t n = 0; n < sums.size(); ++n) {
      if (arrays_.grad_tables[n]) sums[n] = take_sums(queue, arrays_.grad_tables[n]);
    }
    return sums;
  }

  /// The kernel never visits hidden pairs, so each gradient starts as zeros. Returns each bias's
  /// exact sums, or null where the kernel writes to the gradient itself.
  std::vector<void*> start_biases(Queue& queue, gpu::Attention& call, Arguments& arguments) const {
    call.shared_biases = shared_biases_;
    std::vector<void*> sums(arrays_.grad_biases.size());
    for (std::size_t n = 0; n < sums.size(); ++n) {
      MutableOperand target = arrays_.grad_biases[n];
      if (!target) continue;
      if (has_exact_sums_ && (shared_biases_ >> n & 1) != 0) {
        sums[n] = take_sums(queue, target);
        Dims strides = contiguous_strides(target.tensor.shape);
        for (int axis = 0; axis < strides.size(); ++axis) strides[axis] *= sizeof(gpu::ExactSum);
        target.tensor = {sums[n], DType::u8, target.tensor.shape, strides};
      } else {
        fill(queue, target.tensor, nullptr, false);
      }
      call.grad_biases[n] = arguments.array(target);
    }
    return sums;
  }

  /// Queues the terms of each row, and the gradient of the sinks, which needs nothing else.
  void prepare_rows(Queue& queue, gpu::Attention& attention, Arguments& attention_arguments) const {
    const Problem& problem = call_.problem();
    const Operand terms = take_terms(queue, problem);
    const Operand copy = copies_grad_out_ ? take_array(queue, problem.q.tensor.dtype,
                                                       problem.out_shape(), problem.q.axes)
                                          : Operand{};
    attention.row_terms = attention_arguments.array(terms);
    attention.grad_out = attention_arguments.array(copies_grad_out_ ? copy : arrays_.grad_out);

    Arguments arguments(problem.batch.shape);
    gpu::RowCall call = row_call(problem, arrays_.statistics, terms, arguments);
    call.channels = problem.sizes.value;
    call.out = arguments.array(arrays_.out);
    call.grad_out = arguments.array(arrays_.grad_out);
    call.grad_lse = arguments.array(arrays_.grad_lse);
    call.sinks = arguments.array(problem.scoring.sinks);
    call.grad_out_copy = arguments.array(copy);
    call.grad_sinks = arguments.array(arrays_.grad_sinks);
    find_terms(queue, problem, fuses_exponent(), call, arguments);
    queue.launch({.routine = Routine::sum_sinks, .sum_type = problem.sum_type()},
                 arrays_.grad_sinks ? call.heads : 0, call, arguments);
  }

  AttentionCall call_;
  const BackwardArrays& arrays_;
  bool copies_grad_out_;             ///< Autograd often passes a gradient that is broadcast.
  std::uint32_t shared_biases_ = 0;  ///< A bit for each wanted gradient that is a sum.
  bool has_exact_sums_;
  std::optional<Variant> for_queries_;
  std::optional<Variant> for_keys_;
};

/// Two products, as a forward pass has: one for the statistics, and one for the totals.
class SummedWeights {
 public:
  SummedWeights(const Problem& problem, const KeyWeights& totals, const Target& target)
      : call_(problem, target, Values::ignored),
        out_(totals.out),
        for_statistics_(call_, problem.sum_type()),
        for_keys_(call_.variant(Loop::key_weights)) {}

  void operator()(Queue& queue) const {
    if (out_.tensor.empty()) return;
    const Problem& problem = call_.problem();
    const Operand statistics = take_rows(queue, problem, 2);
    const Operand terms = take_terms(queue, problem);
    Arguments arguments(problem.batch.shape);
    gpu::Attention call = call_.begin(queue, arguments);
    call.statistics = arguments.array(statistics);
    call.row_terms = arguments.array(terms);
    for_statistics_.launch(queue, call_, call, arguments);

    Arguments row_arguments(problem.batch.shape);
    find_terms(queue, problem, for_keys_.tiling.fuses_exponent,
               row_call(problem, statistics, terms, row_arguments), row_arguments);

    call.out = arguments.array(out_);
    const Index blocks = call_.grid_over_keys(call, for_keys_.tiling.block_rows(), 1);
    queue.launch(for_keys_, blocks, call, arguments);
  }

 private:
  AttentionCall call_;
  const MutableOperand& out_;
  ForwardKernels for_statistics_;
  Variant for_keys_;
};

}  // namespace

LaunchSequence backward_launches(const Problem& problem, const BackwardArrays& arrays,
                                 const Target& target) {
  return Backward(problem, arrays, target);
}

LaunchSequence key_weights_launches(const Problem& problem, const KeyWeights& totals,
                                    const Target& target) {
  return SummedWeights(problem, totals, target);
}

}  // namespace rapt::cuda
