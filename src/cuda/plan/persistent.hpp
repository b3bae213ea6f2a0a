// What a launch of persistent blocks needs beyond the call: a counter from which they claim work
// items, and tensor maps for TMA.
#pragma once

#include "cuda/plan/attention_call.hpp"

namespace rapt::cuda {

/// Sets those of the variant's features that say which arrays TMA copies. The loaders copy the
/// others, which gives the same bits.
void choose_copiers(Variant& variant, const Problem& problem);

/// Whether a tensor map can describe this array, in boxes of one head or of several.
bool can_be_mapped(const Operand& array, const Problem& problem, Index box_heads);

/// What only a backward pass has.
struct GradientArrays {
  Operand grad_out;
  gpu::QuerySums query_sums;
};

/// Queues a kernel with a tile loop. Each work item has a block, unless the blocks are persistent.
void launch_items(Queue& queue, const AttentionCall& attention, const Variant& variant, Index items,
                  const gpu::Attention& call, const Arguments& arguments,
                  const GradientArrays& gradients = {});

}  // namespace rapt::cuda
