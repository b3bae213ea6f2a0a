#include "cuda/plan/placing.hpp"

#include <algorithm>

namespace rapt::cuda {
namespace {

gpu::Batch batch_of(const Problem& problem) {
  const Batch& batch = problem.batch;
  const auto queries = static_cast<int>(batch.query_tokens);
  const auto keys = static_cast<int>(std::min<Index>(batch.key_tokens, gpu::max_count));
  gpu::Batch result{};
  result.alike = {.first_position = problem.masking.common_start.value_or(keys - queries),
                  .query_slot = 0,
                  .queries = queries,
                  .key_slot = 0,
                  .keys = keys,
                  .health = gpu::Health::sound};
  result.count = static_cast<int>(batch.placements());
  result.has_packed_queries = batch.packed();
  result.has_packed_keys = static_cast<bool>(problem.device_metadata->key_offsets);
  result.key_origin = static_cast<int>(problem.first_key.value_or(0));
  if (const Operand& table = problem.device_metadata->page_table) {
    const Index size = std::clamp<Index>(problem.k.size(problem.k.axes.row), 1, gpu::max_count);
    result.pages = {.data = static_cast<const char*>(table.tensor.data),
                    .sequence_stride = table.stride(0),
                    .page_stride = table.stride(table.axes.column),
                    .pool = static_cast<int>(problem.k.size(0)),
                    .page_size = gpu::Divisor::of(static_cast<int>(size))};
  }
  return result;
}

void find_reach(const Problem& problem, gpu::Place& call) {
  call.rows = call.columns = {gpu::max_count, 0};
  const auto limit = [](gpu::Reach& reach, Index size, Index argument) {
    if (size != 1 && size < reach.size) reach = {size, argument};
  };
  const auto add = [&](const Operand& array, gpu::Argument kind, Index number = 0) {
    const Index argument = static_cast<Index>(kind) + number;
    limit(call.rows, array.size(array.axes.row), argument);
    limit(kind == gpu::Argument::new_token_mask ? call.rows : call.columns,
          array.size(array.axes.column), argument);
  };
  add(problem.masking.key_mask, gpu::Argument::key_mask);
  add(problem.masking.mask, gpu::Argument::mask);
  add(problem.masking.new_token_mask, gpu::Argument::new_token_mask);
  const std::vector<Operand>& biases = problem.scoring.biases;
  for (Index n = 0; n < std::ssize(biases); ++n) {
    add(biases[n], biases.size() == 1 ? gpu::Argument::bias : gpu::Argument::first_of_biases, n);
  }
  const std::optional<BlockMask>& blocks = problem.device_metadata->block_mask;
  call.block_positions = blocks ? blocks->q_len() : -1;
  call.block_keys = blocks ? blocks->kv_len() : -1;
}

}  // namespace

gpu::Batch place_sequences(Queue& queue, const Problem& problem) {
  const DeviceMetadata& device_metadata = *problem.device_metadata;
  const Operand& key_mask = problem.masking.key_mask;
  const bool has_integer_key_mask = key_mask && key_mask.tensor.dtype != DType::boolean;
  gpu::Batch batch = batch_of(problem);
  if (!problem.batch.ragged() && !device_metadata.starts && !has_integer_key_mask) return batch;

  const Index blocks = batch.count + (batch.has_packed_queries ? 1 : 0);
  batch.placements = queue.take<gpu::Placement>(blocks);

  Arguments arguments(problem.batch.shape);
  gpu::Place call{};
  call.batch = batch;
  call.query_tokens = batch.alike.queries;
  call.key_tokens = batch.alike.keys;
  call.query_offsets = arguments.array(device_metadata.query_offsets);
  call.key_offsets = arguments.array(device_metadata.key_offsets);
  call.lengths = arguments.array(device_metadata.lengths);
  if (const Operand& table = device_metadata.page_table) {
    call.page_type = table.tensor.dtype;
    const auto entries = static_cast<int>(std::min<Index>(table.size(0), gpu::max_count));
    call.packed_pages = table.tensor.rank() == 1 ? entries : -1;
  }
  call.starts = arguments.array(device_metadata.starts);
  call.has_common_start = problem.masking.common_start.has_value();
  if (has_integer_key_mask) call.integer_key_mask = arguments.array(key_mask);
  call.scales[0] = arguments.array(device_metadata.k_scale);
  call.scales[1] = arguments.array(device_metadata.v_scale);
  call.kv_heads = static_cast<int>(problem.heads.kv);
  find_reach(problem, call);
  queue.launch({.routine = Routine::place}, blocks, call, arguments);
  return batch;
}

}  // namespace rapt::cuda
