#include "cuda/plan/tiling.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "portable/calls.hpp"

namespace rapt::cuda {
namespace {

constexpr int round_up(int x, int unit) { return (x + unit - 1) / unit * unit; }

/// The system's share of each block's shared memory.
constexpr int reserved_bytes = 1024;

/// Of a thread's 255 registers, those that sums and scores may take before ptxas spills. The
/// figures are NVRTC 13.2's, and tests/cuda/kernels/compile_test.cpp holds them to it.
int register_budget(Loop loop, const Tiling& t, const Demands& demands, int architecture) {
  if (is_forward(loop)) {
    if (t.strips > 1 && t.key_width % 64 != 0) return 152;  // Narrow slabs take more addresses.
    return demands.has_score_terms ? 160 : demands.has_masks || architecture >= 90 ? 176 : 192;
  }
  // Wide heads have more addresses to keep.
  const bool is_tight = t.key_width > 128 || (loop == Loop::key_gradients && architecture >= 100);
  return is_tight ? 152 : 168;
}

int registers_of(Loop loop, const Tiling& t) {
  switch (loop) {
    case Loop::query_gradients: return t.strips * (t.key_chunk / 2 + t.tile);
    case Loop::key_gradients:
      return t.strips * ((t.key_chunk + t.value_chunk) / 2 + t.tile * 5 / 4);
    default: return t.strips * (t.value_chunk + t.tile) / 2;
  }
}

/// The block's own rows, and two stages of tiles.
int shared_bytes_of(Loop loop, const Tiling& t) {
  const int both = 2 * (t.key_width + t.value_width);
  const int terms = owns_keys(loop) ? sizeof(gpu::RowTerms<float>) : 0;
  return t.block_rows() * (is_forward(loop) ? 2 * t.key_width : both) + 2 * t.tile * (both + terms);
}

Tiling for_tensor_cores(Loop loop, HeadSizes sizes, const Demands& demands, const Limits& limits) {
  Tiling t{.has_tensor_cores = true,
           .warps = loop == Loop::decode ? 1 : 4,
           .key_width = round_up(sizes.key, 32),
           .value_width = round_up(sizes.value, 32)};
  const int chunks = loop == Loop::key_gradients && t.key_width + t.value_width > 256 ? 2 : 1;
  t.key_chunk = t.key_width / chunks;
  t.value_chunk = t.value_width / chunks;

  // Best first. Two strips halve the loads from shared memory for each product, and wide tiles
  // spread the cost of a barrier.
  constexpr std::array<std::pair<int, int>, 5> shapes{
      {{2, 64}, {2, 32}, {1, 64}, {1, 32}, {1, 16}}};
  const bool may_double =
      !demands.has_score_terms &&
      (loop == Loop::forward || loop == Loop::query_gradients || loop == Loop::key_weights);
  // A second block has work for the tensor cores while the first is in its softmax. Decoding needs
  // enough lone warps to keep the memory busy.
  const int wanted_blocks = loop == Loop::decode ? 4 : 2;
  std::optional<Tiling> fitting;
  for (const auto& [strips, tile] : shapes) {
    t.strips = strips;
    t.tile = tile;
    t.shared_bytes = shared_bytes_of(loop, t);
    if ((strips > 1 && !may_double) ||
        registers_of(loop, t) > register_budget(loop, t, demands, limits.architecture) ||
        t.shared_bytes > limits.shared_per_block) {
      continue;
    }
    if (wanted_blocks * (t.shared_bytes + reserved_bytes) <= limits.shared_per_multiprocessor) {
      return t;
    }
    if (!fitting || loop == Loop::decode) fitting = t;
  }
  // The smallest shape takes at most 97 KiB, which every GPU with these instructions has.
  return fitting.value_or(t);
}

/// It stays under the 48 KiB that every GPU gives.
Tiling for_plain_arithmetic(Loop loop, HeadSizes sizes, DType sum_type) {
  const int number = size_of(sum_type);
  const int widest = (loop == Loop::key_gradients ? 256 : 512) / number;
  const auto chunk = [&](int size) {
    return std::min(size <= 32 ? 32 : round_up(size, 64), widest);
  };
  Tiling t{.warps = loop == Loop::decode ? 1 : 4, .strips = 1, .tile = 32};
  if (sizes.value > 0) {
    t.key_chunk = t.value_chunk =
        chunk(is_forward(loop)                ? sizes.value
              : loop == Loop::query_gradients ? sizes.key
                                              : std::max(sizes.key, sizes.value));
  }
  const auto panel = [&](int rows, int channels) { return rows * (channels * number + 16); };
  t.shared_bytes = std::max(panel(t.block_rows() + t.tile, 32), panel(t.tile, t.value_chunk));
  return t;
}

}  // namespace

int Tiling::chunks(Loop loop, HeadSizes sizes) const {
  if (sizes.value == 0) return 1;
  const int of_keys = round_up(sizes.key, key_chunk) / key_chunk;
  const int of_values = round_up(sizes.value, value_chunk) / value_chunk;
  switch (loop) {
    case Loop::query_gradients: return of_keys;
    case Loop::key_gradients: return std::max(of_keys, of_values);
    default: return of_values;
  }
}

Tiling tiling_for(Loop loop, HeadSizes sizes, const Demands& demands, const Target& target) {
  return target.has_tensor_cores ? for_tensor_cores(loop, sizes, demands, target.limits)
                                 : for_plain_arithmetic(loop, sizes, demands.sum_type);
}

}  // namespace rapt::cuda
