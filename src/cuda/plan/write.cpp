#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "cuda/plan/counts.hpp"
#include "cuda/plan/launch_sequences.hpp"
#include "portable/calls.hpp"

namespace rapt::cuda {
namespace {

gpu::Write::Side side_of(const CacheWrite::Side& side, Arguments& arguments) {
  const Operand cache{side.cache.name, side.cache.tensor, side.cache.axes};
  const bool is_copy = side.tokens.tensor.dtype == cache.tensor.dtype && side.scales.empty();
  return {.cache = arguments.array(cache),
          .tokens = arguments.array(side.tokens),
          .scale = arguments.scale(side.scales, side.device_scales),
          .token_scales = arguments.array(side.token_scales),
          .channels = static_cast<int>(cache.size(cache.axes.column)),
          .refused = side.refused,
          .is_vector_copy =
              is_copy && has_aligned_rows(cache, 16) && has_aligned_rows(side.tokens, 16)};
}

void queue_write(Queue& queue, const CacheWrite& write,
                 const CacheWrite::DeviceMetadata& device_metadata) {
  const MutableOperand& cache = write.sides[0].cache;
  const Index heads = cache.size(cache.axes.head);
  if (heads > gpu::max_count) {
    fail<UnsupportedError>("k_cache has ", heads, " heads; a GPU takes at most ", gpu::max_count);
  }
  Arguments arguments(write.batch);
  gpu::Write call{};
  call.written_sides = static_cast<int>(write.sides.size());
  call.sides[0] = side_of(write.sides.front(), arguments);
  call.sides[1] =
      side_of(device_metadata.v_in_k ? *device_metadata.v_in_k : write.sides.back(), arguments);
  call.v_in_k = device_metadata.v_in_k ? static_cast<int>(device_metadata.first_channel) : -1;
  call.heads = static_cast<int>(heads);
  call.tokens = write.tokens;
  call.count = count_of(write.batch) * write.tokens;
  call.slots = arguments.array(device_metadata.slots);
  call.slots_per_row = cache.size(cache.axes.row);
  call.capacity = cache.size(0) * call.slots_per_row;
  if (call.count == 0) return;

  const std::uint64_t set_words = std::bit_ceil(static_cast<std::uint64_t>(2 * call.count));
  call.set_mask = set_words - 1;
  call.is_faulty = queue.take<std::uint64_t>(static_cast<Index>(set_words) + 1);
  queue.fill_with_zeros(call.is_faulty, (set_words + 1) * sizeof(std::uint64_t));
  const Index blocks = blocks_for(std::max(call.count, heads), gpu::simple_threads);
  queue.launch({.routine = Routine::check_write},
               write.refuses_numbers() ? std::max(blocks, call.count) : blocks, call, arguments);
  queue.launch({.routine = Routine::write}, call.count, call, arguments);
}

}  // namespace

LaunchSequence write_launches(const CacheWrite& write) {
  return [&write](Queue& queue) {
    if (write.device_metadata) queue_write(queue, write, *write.device_metadata);
  };
}

LaunchSequence append_launches(const Append& step) {
  return [&step](Queue& queue) {
    gpu::Append call = step.call;
    const Arguments none({});
    call.is_faulty = queue.take<std::uint64_t>(1);
    queue.fill_with_zeros(call.is_faulty, sizeof(std::uint64_t));
    queue.launch({.routine = Routine::check_append}, call.sequences, call, none);
    if (call.slots == nullptr && call.pages == nullptr && call.key_mask == nullptr) return;
    const Index blocks = 1 + call.rotations[0].tokens + call.rotations[1].tokens;
    queue.launch({.routine = Routine::append}, call.sequences * blocks, call, none);
  };
}

}  // namespace rapt::cuda
