#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "cuda/counts.hpp"
#include "cuda/kernels/calls.hpp"
#include "cuda/scripts.hpp"

namespace rapt::cuda {
namespace {

gpu::Write::Side side_of(const CacheWrite::Side& side, Words& words) {
  const Operand cache{side.cache.name, side.cache.tensor, side.cache.axes};
  const bool is_copy = side.tokens.tensor.dtype == cache.tensor.dtype && side.scales.empty();
  return {.cache = words.array(cache),
          .tokens = words.array(side.tokens),
          .scale = words.scale(side.scales, side.unread_scales),
          .channels = static_cast<int>(cache.size(cache.axes.column)),
          .is_vector_copy =
              is_copy && has_aligned_rows(cache, 16) && has_aligned_rows(side.tokens, 16)};
}

void queue_write(Queue& queue, const CacheWrite& write, const CacheWrite::Unread& unread) {
  const MutableOperand& cache = write.sides[0].cache;
  const Index heads = cache.size(cache.axes.head);
  if (heads > gpu::max_count) {
    fail<UnsupportedError>("k_cache has ", heads, " heads; a GPU takes at most ", gpu::max_count);
  }
  Words words(write.batch);
  gpu::Write call{};
  call.written_sides = static_cast<int>(write.sides.size());
  call.sides[0] = side_of(write.sides.front(), words);
  call.sides[1] = side_of(unread.v_in_k ? *unread.v_in_k : write.sides.back(), words);
  call.v_in_k = unread.v_in_k ? static_cast<int>(unread.first_channel) : -1;
  call.heads = static_cast<int>(heads);
  call.tokens = write.tokens;
  call.count = count_of(write.batch) * write.tokens;
  call.slots = words.array(unread.slots);
  call.slots_per_row = cache.size(cache.axes.row);
  call.capacity = cache.size(0) * call.slots_per_row;
  if (call.count == 0) return;

  const std::uint64_t set_words = std::bit_ceil(static_cast<std::uint64_t>(2 * call.count));
  call.set_mask = set_words - 1;
  call.is_faulty = queue.take<std::uint64_t>(static_cast<Index>(set_words) + 1);
  queue.fill_with_zeros(call.is_faulty, (set_words + 1) * sizeof(std::uint64_t));
  queue.launch({.routine = Routine::check_write},
               blocks_for(std::max(call.count, heads), gpu::simple_threads), call, words);
  queue.launch({.routine = Routine::write}, call.count, call, words);
}

}  // namespace

Script write_script(const CacheWrite& write) {
  return [&write](Queue& queue) {
    if (write.unread) queue_write(queue, write, *write.unread);
  };
}

}  // namespace rapt::cuda
