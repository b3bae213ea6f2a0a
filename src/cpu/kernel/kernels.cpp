// The one translation unit of an instruction set: the table through which its kernels are reached.
#include "cpu/kernels.hpp"

#include "cpu/kernel/backward.hpp"
#include "cpu/kernel/forward.hpp"
#include "cpu/kernel/merge.hpp"
#include "cpu/kernel/probes.hpp"
#include "cpu/kernel/streamed_products.hpp"

namespace rapt::cpu::RAPT_ISA {
namespace {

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

std::size_t forward_scratch_bytes(HeadSizes sizes, const Functions& functions, Index most_rows) {
  const Sequence s = of_sizes(sizes);
  const SequenceOutputs none{};
  const std::size_t streamed =
      bytes_of<ForwardBlock<StreamedProducts>>(s, functions, Range{0, few_rows}, none);
  return max(streamed,
             bytes_of<ForwardBlock<TiledProducts>>(s, functions, Range{0, most_rows}, none));
}

std::size_t query_sum_bytes(HeadSizes sizes, Index rows) {
  return bytes_of<QuerySums>(sizes, rows);
}

std::size_t key_sum_bytes(HeadSizes sizes, Index keys) {
  return bytes_of<KeySums>(of_sizes(sizes, keys), SequenceGradients{});
}

std::size_t backward_scratch_bytes(HeadSizes sizes, const Functions& functions, Index most_rows) {
  Cell cell{};
  cell.rows.end = most_rows;
  return bytes_of<BackwardCell>(of_sizes(sizes), functions, SequenceGradients{}, cell);
}

void forward(const Sequence& s, const Functions& functions, const Block& block,
             const SequenceOutputs& outputs, std::byte* scratch) {
  Arena arena(scratch);
  const auto attend_with = [&]<class Products>() {
    ForwardBlock<Products>(arena, s, functions, block.rows, outputs)
        .attend(block.kv_heads, block.keys);
  };
  s.rows() <= few_rows ? attend_with.operator()<StreamedProducts>()
                       : attend_with.operator()<TiledProducts>();
}

void merge(const Parts& parts, Range heads, Range tokens, int channels,
           const SequenceOutputs& outputs) {
  for (Index head = heads.begin; head < heads.end; ++head) {
    for (Index i = tokens.begin; i < tokens.end; ++i) merge_row(parts, head, i, channels, outputs);
  }
}

void backward(const Sequence& s, const Functions& functions, const SequenceGradients& gradients,
              const Cell& cell, std::byte* scratch) {
  Arena arena(scratch);
  Arena of_rows(cell.query_sums);
  Arena of_keys(cell.key_sums);
  BackwardCell(arena, s, functions, gradients, cell)
      .run(QuerySums(of_rows, s.sizes, cell.rows.size()), KeySums(of_keys, s, gradients));
}

}  // namespace

constinit const Kernels kernels{
    .shape = {.lanes = lanes,
              .strip_rows = strip_rows,
              .real_bytes = sizeof(Real),
              .few_rows = few_rows},
    .forward_scratch_bytes = forward_scratch_bytes,
    .forward = forward,
    .merge = merge,
    .query_sum_bytes = query_sum_bytes,
    .key_sum_bytes = key_sum_bytes,
    .backward_scratch_bytes = backward_scratch_bytes,
    .backward = backward,
    .burn_flops = burn_flops,
    .read_memory = read_memory,
};

}  // namespace rapt::cpu::RAPT_ISA
