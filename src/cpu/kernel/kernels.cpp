// The one translation unit of an instruction set: the table through which its kernels are reached.
#include "cpu/kernels.hpp"

#include "cpu/kernel/loops/backward.hpp"
#include "cpu/kernel/loops/backward_tangent.hpp"
#include "cpu/kernel/loops/few_rows_backward.hpp"
#include "cpu/kernel/loops/forward.hpp"
#include "cpu/kernel/loops/merge.hpp"
#include "cpu/kernel/loops/probes.hpp"
#include "cpu/kernel/loops/tangent.hpp"
#include "cpu/kernel/loops/weights.hpp"
#include "cpu/kernel/loops/write.hpp"
#include "cpu/kernel/products/narrow_arithmetic.hpp"
#include "cpu/kernel/products/plain_arithmetic.hpp"
#include "cpu/kernel/products/streamed_products.hpp"
#include "cpu/kernel/products/tiled_products.hpp"

#ifdef RAPT_MULTIPLIES_PAIRS
#include "cpu/kernel/products/paired_arithmetic.hpp"
#endif

namespace rapt::cpu::RAPT_ISA {
namespace {

using StreamedAttention = ForwardBlock<AttentionPass<StreamedProducts>>;
template <class Arithmetic>
using TiledAttention = ForwardBlock<AttentionPass<TiledProducts<Arithmetic>>>;

using StreamedWeights = ForwardBlock<WeightsPass<StreamedDots>>;
template <class Arithmetic>
using TiledWeights = ForwardBlock<WeightsPass<TiledDots<Arithmetic>>>;

template <class Arithmetic>
using TiledTangent = ForwardBlock<TangentPass<Arithmetic>>;

/// A sequence that is good only for sizing memory.
Sequence of_sizes(HeadSizes sizes, Index keys = 0) {
  Sequence s{};
  s.sizes = sizes;
  s.keys = keys;
  return s;
}

/// What a `Layout` takes from its arena.
template <class Layout, class... Args>
std::size_t bytes_of(const Args&... args) {
  Arena arena(nullptr);
  const Layout layout(arena, args...);
  return arena.used();
}

template <class Arithmetic>
std::size_t forward_scratch_bytes(HeadSizes sizes, const Functions& functions, Index most_rows) {
  const Sequence s = of_sizes(sizes);
  const SequenceOutputs none{};
  const std::size_t streamed = bytes_of<StreamedAttention>(
      s, functions, Range{0, most_streamed_rows}, none, Index{most_heads_together});
  return max(streamed,
             bytes_of<TiledAttention<Arithmetic>>(s, functions, Range{0, most_rows}, none));
}

template <class Arithmetic>
std::size_t weights_scratch_bytes(HeadSizes sizes, const Functions& functions, Index most_rows) {
  const Sequence s = of_sizes(sizes);
  const WeightsTask none{};
  return max(bytes_of<StreamedWeights>(s, functions, Range{0, most_streamed_rows}, none),
             bytes_of<TiledWeights<Arithmetic>>(s, functions, Range{0, most_rows}, none));
}

std::size_t query_sum_bytes(HeadSizes sizes, Index rows) {
  Cell cell{};
  cell.summed_rows.end = rows;
  return bytes_of<QueryGradients>(MutableSlice{}, cell, sizes.key);
}

std::size_t key_sum_bytes(HeadSizes sizes, Index keys) {
  return bytes_of<KeySums>(of_sizes(sizes, keys), SequenceGradients{});
}

template <class Arithmetic>
std::size_t backward_scratch_bytes(HeadSizes sizes, const Functions& functions, Index most_rows) {
  Cell cell{};
  cell.rows.end = most_rows;
  const Sequence s = of_sizes(sizes);
  const SequenceGradients none{};
  return max(bytes_of<FewRowsBackward>(s, functions, none, cell),
             bytes_of<BackwardCell<Arithmetic>>(s, functions, none, cell));
}

template <class Arithmetic>
std::size_t tangent_scratch_bytes(HeadSizes sizes, const Functions& functions, Index most_rows) {
  const SequenceTangents none{};
  const Sequence s = of_sizes(sizes);
  const TangentTarget target{functions, none};
  return max(
      bytes_of<TiledTangent<NarrowArithmetic>>(s, functions, Range{0, most_narrow_rows}, target),
      bytes_of<TiledTangent<Arithmetic>>(s, functions, Range{0, most_rows}, target));
}

template <class Arithmetic>
std::size_t backward_tangent_scratch_bytes(HeadSizes sizes, const Functions& functions,
                                           Index most_rows) {
  Cell cell{};
  cell.rows.end = most_rows;
  const Sequence s = of_sizes(sizes);
  const SequenceGradients g{};
  const SequenceTangents t{};
  return max(bytes_of<BackwardTangentCell<NarrowArithmetic>>(s, functions, g, t, cell),
             bytes_of<BackwardTangentCell<Arithmetic>>(s, functions, g, t, cell));
}

template <class Arithmetic>
void forward(const Sequence& s, const Functions& functions, const Block& block,
             const SequenceOutputs& outputs, std::byte* scratch) {
  Arena arena(scratch);
  if (shape_with<Arithmetic>.streams(s)) {
    StreamedAttention(arena, s, functions, block.rows, outputs, block.together)
        .run(block.kv_heads, block.keys);
    return;
  }
  [[maybe_unused]] const typename Arithmetic::Session session;
  TiledAttention<Arithmetic>(arena, s, functions, block.rows, outputs)
      .run(block.kv_heads, block.keys);
}

template <class Arithmetic>
void weights(const Sequence& s, const Functions& functions, const WeightsTask& task, Range rows,
             std::byte* scratch) {
  Arena arena(scratch);
  const Range head{task.kv_head, task.kv_head + 1};
  if (shape_with<Arithmetic>.streams(s, task.all_rows)) {
    StreamedWeights(arena, s, functions, rows, task).run(head, task.keys);
    return;
  }
  [[maybe_unused]] const typename Arithmetic::Session session;
  TiledWeights<Arithmetic>(arena, s, functions, rows, task).run(head, task.keys);
}

template <class Arithmetic>
void backward(const Sequence& s, const Functions& functions, const SequenceGradients& gradients,
              const Cell& cell, std::byte* scratch) {
  Arena arena(scratch);
  if (s.rows() > 0 && s.rows() <= few_rows) {
    FewRowsBackward(arena, s, functions, gradients, cell).run();
    return;
  }
  Arena of_rows(cell.query_sums);
  Arena of_keys(cell.key_sums);
  [[maybe_unused]] const typename Arithmetic::Session session;
  BackwardCell<Arithmetic>(arena, s, functions, gradients, cell)
      .run(QueryGradients(of_rows, gradients.grad_q, cell, s.sizes.key),
           KeySums(of_keys, s, gradients));
}

template <class Arithmetic>
bool should_narrow(const Sequence& s) {
  return !std::is_same_v<Arithmetic, NarrowArithmetic> && s.rows() <= most_narrow_rows;
}

template <class Arithmetic>
void tangent(const Sequence& s, const Functions& functions, const Block& block,
             const SequenceTangents& tangents, std::byte* scratch) {
  if (should_narrow<Arithmetic>(s)) {
    tangent<NarrowArithmetic>(s, functions, block, tangents, scratch);
    return;
  }
  Arena arena(scratch);
  [[maybe_unused]] const typename Arithmetic::Session session;
  TiledTangent<Arithmetic>(arena, s, functions, block.rows, {functions, tangents})
      .run(block.kv_heads, block.keys);
}

template <class Arithmetic>
void backward_tangent(const Sequence& s, const Functions& functions,
                      const SequenceGradients& gradients, const SequenceTangents& tangents,
                      const Cell& cell, std::byte* scratch) {
  if (should_narrow<Arithmetic>(s)) {
    backward_tangent<NarrowArithmetic>(s, functions, gradients, tangents, cell, scratch);
    return;
  }
  Arena arena(scratch);
  Arena of_rows(cell.query_sums);
  Arena of_keys(cell.key_sums);
  [[maybe_unused]] const typename Arithmetic::Session session;
  BackwardTangentCell<Arithmetic>(arena, s, functions, gradients, tangents, cell)
      .run(QueryGradients(of_rows, gradients.grad_q, cell, s.sizes.key),
           KeySums(of_keys, s, gradients));
}

template <class Arithmetic>
constexpr Kernels kernels_with(double (*burn)(Index)) {
  return {.shape = shape_with<Arithmetic>,
          .forward_scratch_bytes = forward_scratch_bytes<Arithmetic>,
          .forward = forward<Arithmetic>,
          .merge = merge,
          .weights_scratch_bytes = weights_scratch_bytes<Arithmetic>,
          .weights = weights<Arithmetic>,
          .query_sum_bytes = query_sum_bytes,
          .key_sum_bytes = key_sum_bytes,
          .backward_scratch_bytes = backward_scratch_bytes<Arithmetic>,
          .backward = backward<Arithmetic>,
          .tangent_scratch_bytes = tangent_scratch_bytes<Arithmetic>,
          .tangent = tangent<Arithmetic>,
          .backward_tangent_scratch_bytes = backward_tangent_scratch_bytes<Arithmetic>,
          .backward_tangent = backward_tangent<Arithmetic>,
          .largest_in = largest_in,
          .write = write_token,
          .burn_flops = burn,
          .read_memory = read_memory};
}

}  // namespace

constinit const Kernels kernels = kernels_with<PlainArithmetic>(burn_flops<Vec>);

#ifdef RAPT_MULTIPLIES_PAIRS
constinit const Kernels paired_kernels =
    kernels_with<PairedArithmetic<VectorEngine>>(burn_flops<Words>);
constinit const Kernels amx_kernels =
    kernels_with<PairedArithmetic<TileEngine>>(TileEngine::burn_flops);
#endif

}  // namespace rapt::cpu::RAPT_ISA
