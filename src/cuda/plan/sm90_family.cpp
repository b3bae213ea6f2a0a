// The tilings of cuda-sm90. It takes the arrays that cuda-sm80 does, and keeps that family's
// kernels for the weights, and for decoding with so few rows that wgmma would be mostly idle.
#include <algorithm>

#include "cuda/plan/family.hpp"
#include "cuda/plan/tiling_table.hpp"
#include "portable/calls.hpp"
#include "portable/hopper.hpp"

namespace rapt::cuda {
namespace sm90 {
namespace {

bool has_own_kernel(Loop loop, HeadSizes sizes) { return sizes.value > 0 && loop != Loop::decode; }

int padded(int head_size) { return round_up(head_size, gpu::slab_channels); }

/// device/sm90/pipeline.hpp and its neighbours take their shared memory in this order.
int shared_bytes_of(Loop loop, const Tiling& t, bool has_byte_cache) {
  const int both = 2 * (t.key_width + t.value_width);
  int bytes = gpu::control_bytes + t.block_rows() * (is_forward(loop) ? 2 * t.key_width : both);
  // Two buffers of 8-bit numbers take as much as a stage.
  bytes += (t.stages + (has_byte_cache ? 1 : 0)) * t.tile * both;
  if (loop == Loop::all_gradients) bytes += 2 * t.tile * (2 * t.block_rows() + 4 * t.key_width);
  if (owns_keys(loop)) bytes += t.stages * t.tile * int{sizeof(gpu::RowTerms<float>)};
  return bytes;
}

Tiling tiling_of(const TileShape& shape, Loop loop, HeadSizes sizes, bool has_byte_cache) {
  Tiling t{shape, &sm90_family};
  t.fuses_exponent = true;
  t.key_chunk = t.key_width = padded(sizes.key);
  t.value_chunk = t.value_width = padded(sizes.value);
  t.parts_gradients = owns_keys(loop) && t.key_width + t.value_width > 256;
  t.shared_bytes = shared_bytes_of(loop, t, has_byte_cache);
  t.resident_blocks = 1;
  return t;
}

/// A consumer's registers for sums, scores and packed weights.
int registers_of(Loop loop, const Tiling& t) {
  if (is_forward(loop)) return t.value_width / 2 + t.tile * 3 / 4;
  if (loop == Loop::query_gradients) return t.key_width / 2 + t.tile;
  const int sums =
      t.parts_gradients ? std::max(t.key_width, t.value_width) : t.key_width + t.value_width;
  return sums / 2 + t.tile;
}

/// Only the forward loop pairs its tiles and plays ping-pong, and that of dQ always waits late.
bool suits(const TileShape& shape, Loop loop) {
  if (is_forward(loop)) return !shape.takes_turns || shape.warps > 4;
  if (shape.tile > 64 || shape.takes_turns) return false;
  if (loop == Loop::query_gradients) return shape.waits_late;
  return loop != Loop::all_gradients || shape.warps == 8;
}

/// Among those of one count of warps and one tile, the likeliest come first.
std::vector<TileShape> all_shapes() {
  // Registers are those of each consumer. One warpgroup of them has all that a thread can have.
  constexpr auto consumers = std::to_array<std::pair<int, int>>(
      {{12, 160}, {12, 152}, {8, 232}, {8, 224}, {8, 240}, {4, 256}});
  std::vector<TileShape> shapes;
  for (const auto& [warps, registers] : consumers) {
    for (const int tile : {128, 64}) {
      for (const int stages : {2, 3, 4}) {
        for (const int order : {3, 2, 1, 0}) {
          shapes.push_back({warps, 1, tile, stages, registers, order % 2 != 0, order >= 2});
        }
      }
    }
  }
  return shapes;
}

std::vector<TileShape> legal_shapes(Loop loop, HeadSizes sizes, const Limits& limits) {
  if (!has_own_kernel(loop, sizes)) return sm80_family.legal_shapes(loop, sizes, limits);
  std::vector<TileShape> shapes = all_shapes();
  std::erase_if(shapes, [&](const TileShape& shape) {
    constexpr int fewest_other_registers = 24;
    const Tiling t = tiling_of(shape, loop, sizes, false);
    return !suits(shape, loop) || t.shared_bytes > limits.shared_per_block ||
           registers_of(loop, t) + fewest_other_registers > shape.registers;
  });
  return shapes;
}

/// The rule of thumb, for kernels that nobody has measured. It starts from the shapes that
/// FlashAttention-3 has published. The registers are those with which NVRTC 13.2 spills nothing.
TileShape likely_shape(Loop loop, HeadSizes sizes, const Demands& demands, const Limits& limits) {
  const bool is_forward_pass = is_forward(loop);
  TileShape shape{.warps = 8,
                  .strips = 1,
                  .tile = is_forward_pass && !demands.has_score_terms ? 128 : 64,
                  .stages = 2,
                  .registers = 224,
                  .takes_turns = is_forward_pass,
                  .waits_late = true};
  const auto tiling = [&] { return tiling_of(shape, loop, sizes, demands.has_byte_cache); };
  const auto fits = [&] { return tiling().shared_bytes <= limits.shared_per_block; };
  if (!fits() || registers_of(loop, tiling()) > 192) shape.tile = 64;
  const bool is_crowded =
      loop == Loop::query_gradients && demands.has_score_terms && sizes.key > 192;
  if (!fits() || is_crowded) {
    shape.warps = 4;
    shape.registers = 256;
    shape.takes_turns = false;
  }
  // The producer keeps more registers where it has more to do, unless the consumers are short.
  const bool is_tight = demands.has_score_terms || (is_forward_pass && demands.has_masks);
  if (shape.warps == 8 && (is_tight || loop == Loop::all_gradients)) shape.registers = 232;
  if (owns_keys(loop) && demands.has_score_terms && registers_of(loop, tiling()) > 160)
    shape.waits_late = false;
  // At head size 64 the softmax outlasts the products, which a third warpgroup makes up for.
  if (loop == Loop::forward && std::max(sizes.key, sizes.value) <= 64 && demands.is_plain()) {
    shape.warps = 12;
    shape.registers = 160;
  }
  // Short steps need more stages to cover the memory's latency.
  while (shape.stages < 4 && shape.stages * shape.tile * (sizes.key + sizes.value) < 1 << 16) {
    ++shape.stages;
    if (fits()) continue;
    --shape.stages;
    break;
  }
  return shape;
}

/// A row of the table is ignored if it names a shape that these kernels cannot have, or that leaves
/// no room to widen an 8-bit cache.
Tiling tiling_for(Loop loop, HeadSizes sizes, const Demands& demands, const Limits& limits) {
  if (!has_own_kernel(loop, sizes)) return sm80_family.tiling_for(loop, sizes, demands, limits);
  const std::optional<TileShape> measured =
      tabled_shape({limits.architecture, loop, padded(sizes.key), padded(sizes.value),
                    extras_of(demands), &sm90_family});
  if (measured && std::ranges::count(legal_shapes(loop, sizes, limits), *measured) > 0) {
    const Tiling t = tiling_of(*measured, loop, sizes, demands.has_byte_cache);
    if (t.shared_bytes <= limits.shared_per_block) return t;
  }
  return tiling_of(likely_shape(loop, sizes, demands, limits), loop, sizes, demands.has_byte_cache);
}

}  // namespace
}  // namespace sm90

bool has_room_for_five_products(HeadSizes sizes) {
  return sizes.key <= 128 && sm90::padded(sizes.key) + sm90::padded(sizes.value) <= 256;
}

constinit const KernelFamily sm90_family{
    .name = "sm90",
    .oldest_architecture = 90,
    .is_specific = true,
    .has_tensor_cores = true,
    .refusal = [](const Problem& problem) { return sm80_family.refusal(problem); },
    .tiling_for = sm90::tiling_for,
    .legal_shapes = sm90::legal_shapes};

}  // namespace rapt::cuda
