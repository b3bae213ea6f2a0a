// The launch sequences that start from each row's statistics: the backward pass, the tangent
// passes, and the weights of keys.
#include <algorithm>

#include "cuda/plan/counts.hpp"
#include "cuda/plan/forward_kernels.hpp"
#include "cuda/plan/launch_sequences.hpp"
#include "cuda/plan/persistent.hpp"
#include "cuda/plan/workspace.hpp"

namespace rapt::cuda {
namespace {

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

/// Hopper's own main loops do not run on dual numbers. cuda-sm80 takes all the arrays that they do.
Target for_tangents(const Target& target) {
  return {target.limits, target.family == &sm90_family ? &sm80_family : target.family};
}

class Tangent {
 public:
  Tangent(const Problem& problem, const TangentArrays& arrays, const Target& target)
      : call_(problem, target, Values::used, &arrays),
        arrays_(arrays),
        variant_(call_.variant(Loop::forward)) {
    variant_.features.saved_type = arrays.out.tensor.dtype;
    variant_.features.result_type = arrays.dot_out.tensor.dtype;
  }

  void operator()(Queue& queue) const {
    Arguments arguments(call_.problem().batch.shape);
    gpu::Attention call = call_.begin(queue, arguments);
    call.out = arguments.array(arrays_.out);
    call.statistics = arguments.array(arrays_.statistics);
    gpu::Tangents tangents = call_.describe_tangents(queue, arguments);
    tangents.sinks = arguments.array(arrays_.dot_sinks);
    tangents.out = arguments.array(arrays_.dot_out);
    tangents.lse = arguments.array(arrays_.dot_lse);
    arguments.set(tangents);

    const Tiling& tiling = variant_.tiling;
    const Index blocks = call_.grid_over_rows(call, tiling.block_rows(),
                                              tiling.chunks(Loop::forward, call_.sizes()));
    queue.launch(variant_, blocks, call, arguments);
  }

 private:
  AttentionCall call_;
  const TangentArrays& arrays_;
  Variant variant_;
};

/// With `tangents`, it gives the gradients' tangents in place of the gradients.
class Backward {
 public:
  Backward(const Problem& problem, const BackwardArrays& arrays, const Target& target,
           const TangentArrays* tangents = nullptr)
      : call_(problem, target, Values::used, tangents),
        arrays_(arrays),
        tangents_(tangents),
        copies_grad_out_(target.family->has_tensor_cores &&
                         !is_readable(arrays.grad_out, problem, target)) {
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
    const bool wants_pairs = arrays.grad_q || std::ranges::any_of(arrays.grad_biases, is_wanted) ||
                             std::ranges::any_of(arrays.grad_tables, is_wanted);
    // Under a sparse mask a block that skips tiles would wait for its turn behind one that does
    // not.
    const bool has_five_products = wants_pairs && target.family == &sm90_family &&
                                   has_room_for_five_products(problem.sizes) &&
                                   !call_.has_sparse_mask();
    if ((arrays.grad_k || arrays.grad_v) && !has_five_products) {
      for_keys_ = variant(Loop::key_gradients, tables);
    }
    // Each pair is visited once in either kernel. The one for dQ adds to biases and tables.
    if (wants_pairs) {
      std::transform(arrays.grad_tables.begin(), arrays.grad_tables.end(), tables.begin(),
                     is_wanted);
      for_queries_ =
          variant(has_five_products ? Loop::all_gradients : Loop::query_gradients, tables);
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
    const Operand grad_out = prepare_rows(queue, call, arguments);
    call.grad_q = arguments.array(arrays_.grad_q);
    call.grad_k = arguments.array(arrays_.grad_k);
    call.grad_v = arguments.array(arrays_.grad_v);
    const std::vector<void*> bias_sums = start_biases(queue, call, arguments);

    if (has_exact_sums_ && for_queries_) {
      gpu::Attention first = call;
      first.finds_exponents = true;
      first.grad_q = first.grad_k = first.grad_v = {};
      launch(queue, *for_queries_, first, arguments, grad_out);
    }
    if (for_queries_) launch(queue, *for_queries_, call, arguments, grad_out);
    if (for_keys_) launch(queue, *for_keys_, call, arguments, grad_out);
    store_sums(queue, arrays_.grad_biases, bias_sums);
    store_sums(queue, arrays_.grad_tables, table_sums);
  }

 private:
  Variant variant(Loop loop, const std::vector<bool>& tables) const {
    Variant made = call_.variant(loop, &tables);
    Features& features = made.features;
    if (!copies_grad_out_) features.grad_out_type = arrays_.grad_out.tensor.dtype;
    if (const MutableOperand& result = owns_keys(loop) ? arrays_.grad_k : arrays_.grad_q) {
      features.result_type = result.tensor.dtype;
    }
    if (owns_keys(loop) && arrays_.grad_v)
      features.second_result_type = arrays_.grad_v.tensor.dtype;
    return made;
  }

  /// Whether tensor cores can read it as it is. TMA must be able to, wherever it reads q.
  static bool is_readable(const Operand& grad_out, const Problem& problem, const Target& target) {
    const auto maps_as_q_does = [&](Index box_heads) {
      return !can_be_mapped(problem.q, problem, box_heads) ||
             can_be_mapped(grad_out, problem, box_heads);
    };
    return grad_out.tensor.dtype == problem.q.tensor.dtype && has_aligned_rows(grad_out, 16) &&
           (target.family != &sm90_family ||
            (maps_as_q_does(1) && maps_as_q_does(problem.heads.group())));
  }

  void launch(Queue& queue, const Variant& variant, gpu::Attention& call,
              const Arguments& arguments, const Operand& grad_out) const {
    const Tiling& tiling = variant.tiling;
    const bool wants_d_q = call.grad_q.data != nullptr;
    const bool sums_d_q = wants_d_q && variant.loop() == Loop::all_gradients;
    const GradientArrays arrays{grad_out,
                                sums_d_q ? take_query_sums(queue, call, tiling) : gpu::QuerySums{}};
    const int chunks = tiling.chunks(variant.loop(), call_.sizes());
    const Index items =
        owns_keys(variant.loop())
            ? call_.grid_over_keys(call, tiling.block_rows(), chunks)
            : call_.grid_over_rows(call, tiling.block_rows(), wants_d_q ? chunks : 1);
    launch_items(queue, call_, variant, items, call, arguments, arrays);
    if (!sums_d_q) return;

    gpu::Hopper hopper{};
    hopper.query_sums = arrays.query_sums;
    const bool is_packed = call.batch.has_packed_queries;
    const Index slots = hopper.query_sums.tiles / (is_packed ? 1 : call.batch.count);
    queue.launch({.routine = Routine::finish_query_sums},
                 AttentionCall::grid(call, is_packed, slots, call.group.value), call, arguments,
                 &hopper);
  }

  /// Only the turns start as zeros, since the first block to reach a tile stores its terms.
  gpu::QuerySums take_query_sums(Queue& queue, const gpu::Attention& call,
                                 const Tiling& tiling) const {
    const Index heads = call_.problem().heads.query;
    const Index tokens = call.batch.alike.queries;
    const Index count = call.batch.count;
    gpu::QuerySums sums{};
    sums.tokens = call.batch.has_packed_queries ? tokens : count * tokens;
    sums.tiles = call.batch.has_packed_queries ? tokens / gpu::box_rows + count
                                               : count * blocks_for(tokens, gpu::box_rows);
    sums.numbers = queue.take<float>(heads * sums.tokens * tiling.key_width);
    sums.turns = queue.take<std::uint32_t>(heads * sums.tiles);
    queue.fill_with_zeros(sums.turns, heads * sums.tiles * sizeof *sums.turns);
    return sums;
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

  /// Queues the terms of each row, and the gradient of the sinks, which needs nothing else. Returns
  /// dO as the kernels will read it.
  Operand prepare_rows(Queue& queue, gpu::Attention& attention,
                       Arguments& attention_arguments) const {
    const Problem& problem = call_.problem();
    const Operand terms = take_terms(queue, problem);
    const Operand copy = copies_grad_out_ ? take_array(queue, problem.q.tensor.dtype,
                                                       problem.out_shape(), problem.q.axes)
                                          : Operand{};
    attention.row_terms = attention_arguments.array(terms);
    const Operand& grad_out = copies_grad_out_ ? copy : arrays_.grad_out;
    attention.grad_out = attention_arguments.array(grad_out);

    Arguments arguments(problem.batch.shape);
    gpu::RowCall call = row_call(problem, arrays_.statistics, terms, arguments);
    call.has_lse = arrays_.has_lse;
    call.channels = problem.sizes.value;
    call.out = arguments.array(arrays_.out);
    call.grad_out = arguments.array(arrays_.grad_out);
    call.grad_lse = arguments.array(arrays_.grad_lse);
    call.sinks = arguments.array(problem.scoring.sinks);
    call.grad_out_copy = arguments.array(copy);
    call.grad_sinks = arguments.array(arrays_.grad_sinks);
    find_terms(queue, problem, fuses_exponent(), call, arguments);
    if (tangents_ != nullptr) {
      const Operand dot_terms = find_tangents_of_terms(queue, call, arguments);
      gpu::Tangents tangents = call_.describe_tangents(queue, attention_arguments);
      tangents.row_terms = attention_arguments.array(dot_terms);
      attention_arguments.set(tangents);
      call.row_terms = arguments.array(dot_terms);
    }
    queue.launch({.routine = Routine::sum_sinks, .sum_type = problem.sum_type()},
                 arrays_.grad_sinks ? call.heads : 0, call, arguments);
    return grad_out;
  }

  /// `of_values` has found the terms themselves.
  Operand find_tangents_of_terms(Queue& queue, const gpu::RowCall& of_values,
                                 Arguments& arguments) const {
    const Problem& problem = call_.problem();
    const Operand dot_terms = take_terms(queue, problem);
    const gpu::TangentRowCall call{of_values, arguments.array(tangents_->dot_lse),
                                   arguments.array(tangents_->dot_sinks),
                                   arguments.array(dot_terms)};
    gpu::RowCall linear = of_values;
    linear.out = arguments.array(tangents_->dot_out);
    linear.grad_lse = {};
    linear.row_terms = call.dot_row_terms;
    find_terms(queue, problem, fuses_exponent(), linear, arguments);
    queue.launch({.routine = Routine::finish_tangent_rows, .sum_type = problem.sum_type()},
                 blocks_for(count_of(problem.lse_shape()), gpu::simple_threads), call, arguments);
    return dot_terms;
  }

  AttentionCall call_;
  const BackwardArrays& arrays_;
  const TangentArrays* tangents_;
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

LaunchSequence tangent_launches(const Problem& problem, const TangentArrays& arrays,
                                const Target& target) {
  return Tangent(problem, arrays, for_tangents(target));
}

LaunchSequence backward_tangent_launches(const Problem& problem,
                                         const BackwardTangentArrays& arrays,
                                         const Target& target) {
  return Backward(problem, arrays.backward, for_tangents(target), &arrays.tangents);
}

LaunchSequence key_weights_launches(const Problem& problem, const KeyWeights& totals,
                                    const Target& target) {
  return SummedWeights(problem, totals, target);
}

}  // namespace rapt::cuda
