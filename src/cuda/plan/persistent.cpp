#include "cuda/plan/persistent.hpp"

#include <algorithm>

namespace rapt::cuda {
namespace {

/// The arrays of the lines whose work items are interleaved may take about half of the L2 cache.
constexpr double section_bytes = 24 << 20;

constexpr Index stride_limit = Index{1} << 40;

/// The head, the token, and the batch entry or the page.
std::array<int, 3> outer_axes_of(const Operand& array) {
  return {array.axes.head, array.axes.row, array.axes.batch_rank == 1 ? 0 : Axes::none};
}

TensorLayout layout_of(const Operand& array, Index box_heads) {
  const auto heads = static_cast<std::uint32_t>(box_heads);
  TensorLayout layout{.data = array.tensor.data,
                      .is_bfloat16 = array.tensor.dtype == DType::bf16,
                      .sizes = {static_cast<std::uint64_t>(array.size(array.axes.column))},
                      .strides = {},
                      .box = {gpu::slab_channels, heads, gpu::box_rows / heads, 1}};
  const std::array axes = outer_axes_of(array);
  for (std::size_t n = 0; n < axes.size(); ++n) {
    layout.strides[n] = array.stride(axes[n]);
    layout.sizes[n + 1] = layout.strides[n] == 0 ? 1 : array.size(axes[n]);
  }
  return layout;
}

/// The bytes that the work items of one line of the grid all go through.
double bytes_of_a_line(const Problem& problem, Loop loop) {
  const Batch& batch = problem.batch;
  const HeadSizes sizes = problem.sizes;
  const auto sequences = static_cast<double>(std::max<Index>(batch.entries(), 1));
  if (owns_keys(loop)) {
    const auto rows = static_cast<double>(batch.query_tokens * problem.heads.group());
    return rows / (batch.packed() ? sequences : 1) * (6 * sizes.key + 2 * sizes.value);
  }
  return static_cast<double>(batch.key_tokens) /
         (problem.device_metadata->key_offsets ? sequences : 1) * 2 * (sizes.key + sizes.value);
}

gpu::Claims claims_for(Queue& queue, const Problem& problem, Loop loop, Index items, Index blocks,
                       const gpu::Attention& call) {
  gpu::Claims claims{.counter = nullptr, .items = items, .section = 1, .odd_lines = 0};
  if (call.schedule.claims != nullptr) {
    claims.counter = call.schedule.claims + (is_decoding(loop) ? 1 : 2);
  } else if (items > blocks || loop == Loop::all_gradients) {
    // Blocks need not start in the order of their numbers, so those that wait for others claim.
    claims.counter = queue.take<std::uint64_t>(1);
    queue.fill_with_zeros(claims.counter, sizeof *claims.counter);
  }
  if (!is_decoding(loop)) {
    const Index lines = items / (call.grid.slots * call.grid.chunks);
    const double fitting = section_bytes / (bytes_of_a_line(problem, loop) + 1);
    claims.section = static_cast<int>(std::clamp(fitting, 1.0, static_cast<double>(lines)));
    claims.odd_lines = static_cast<int>(lines % claims.section);
  }
  return claims;
}

}  // namespace

bool can_be_mapped(const Operand& array, const Problem& problem, Index box_heads) {
  if (array.tensor.empty() || size_of(array.tensor.dtype) != 2 || problem.batch.shape.size() > 1) {
    return false;
  }
  // A broadcast axis has one element in the map, so a box cannot run along it.
  const auto is_broadcast = [&](int axis) {
    return array.size(axis) > 1 && array.stride(axis) == 0;
  };
  if (is_broadcast(array.axes.row) || (box_heads > 1 && is_broadcast(array.axes.head)))
    return false;
  return gpu::box_rows % box_heads == 0 && std::ranges::all_of(outer_axes_of(array), [&](int axis) {
           return array.stride(axis) >= 0 && array.stride(axis) < stride_limit &&
                  array.size(axis) <= gpu::max_count;
         });
}

void choose_copiers(Variant& variant, const Problem& problem) {
  if (!variant.tiling.is_persistent()) return;
  Features& features = variant.features;
  features.maps_queries = owns_keys(variant.loop()) && can_be_mapped(problem.q, problem, 1);
  const bool has_whole_tiles =
      !features.is_paged || problem.k.size(problem.k.axes.row) % gpu::box_rows == 0;
  features.maps_keys = has_whole_tiles && can_be_mapped(problem.k, problem, 1) &&
                       can_be_mapped(problem.v, problem, 1);
}

void launch_items(Queue& queue, const AttentionCall& attention, const Variant& variant, Index items,
                  const gpu::Attention& call, const Arguments& arguments,
                  const GradientArrays& gradients) {
  if (items == 0 || !variant.tiling.is_persistent()) {
    queue.launch(variant, items, call, arguments);
    return;
  }
  const Problem& problem = attention.problem();
  const Index blocks = std::min<Index>(items, attention.target().limits.multiprocessors);
  gpu::Hopper hopper{};
  hopper.claims = claims_for(queue, problem, variant.loop(), items, blocks, call);
  hopper.query_sums = gradients.query_sums;
  // A block that owns rows has a KV head's whole group in each box.
  const Index box_heads = owns_keys(variant.loop()) ? 1 : problem.heads.group();
  hopper.maps_queries = can_be_mapped(problem.q, problem, box_heads);
  if (hopper.maps_queries) {
    hopper.q = queue.map(layout_of(problem.q, box_heads));
    if (gradients.grad_out) hopper.grad_out = queue.map(layout_of(gradients.grad_out, box_heads));
  }
  if (variant.features.maps_keys) {
    hopper.k = queue.map(layout_of(problem.k, 1));
    hopper.v = queue.map(layout_of(problem.v, 1));
  }
  queue.launch(variant, blocks, call, arguments, &hopper);
}

}  // namespace rapt::cuda
