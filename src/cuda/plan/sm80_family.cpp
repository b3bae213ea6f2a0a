// Which arrays cuda-sm80 takes, and the tilings of its kernels.
#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "cuda/plan/arguments.hpp"
#include "cuda/plan/family.hpp"
#include "cuda/plan/tiling_table.hpp"
#include "portable/calls.hpp"

namespace rapt::cuda {
namespace {

std::optional<std::string> tensor_core_refusal(const Problem& problem) {
  const DType dtype = problem.q.tensor.dtype;
  if (size_of(dtype) != 2) return text("it takes float16 and bfloat16, and q is ", dtype);
  for (const int size : {problem.sizes.key, problem.sizes.value}) {
    if (suits_tensor_cores(size)) continue;
    return text("it takes head sizes that are multiples of 8 up to ", widest_tensor_core_head,
                ", not ", size);
  }
  for (const Operand* array : {&problem.q, &problem.k, &problem.v}) {
    const int bytes = 8 * size_of(array->tensor.dtype);
    if (has_aligned_rows(*array, bytes)) continue;
    return text("it needs adjacent channels in rows that are aligned to ", bytes, " bytes, and ",
                array->name, " has strides ", array->tensor.strides,
                " from an address that leaves ",
                reinterpret_cast<std::uintptr_t>(array->tensor.data) % bytes, " over");
  }
  return {};
}

/// The system's share of each block's shared memory.
constexpr int reserved_bytes = 1024;

/// The block's own rows, and two stages of tiles. A stage for 8-bit numbers has half the size.
int shared_bytes_of(Loop loop, const Tiling& t, bool has_byte_cache) {
  const int both = 2 * (t.key_width + t.value_width);
  const int stage = t.tile * (both + (owns_keys(loop) ? int{sizeof(gpu::RowTerms<float>)} : 0));
  const int own = t.block_rows() * (is_forward(loop) ? 2 * t.key_width : both);
  return own + stage + (has_byte_cache ? stage / 2 : stage);
}

int blocks_that_fit(const Tiling& t, const Limits& limits) {
  return limits.shared_per_multiprocessor / (t.shared_bytes + reserved_bytes);
}

int padded(int head_size) { return round_up(head_size, 32); }

Tiling tiling_of(const TileShape& shape, Loop loop, HeadSizes sizes, bool has_byte_cache = false) {
  Tiling t{shape, &sm80_family, loop == Loop::decode};
  // Weights that are stored or summed keep the accuracy of float32.
  t.fuses_exponent = sizes.value > 0;
  t.key_width = padded(sizes.key);
  t.value_width = padded(sizes.value);
  const int chunks = loop == Loop::key_gradients && t.key_width + t.value_width > 256 ? 2 : 1;
  t.key_chunk = t.key_width / chunks;
  t.value_chunk = t.value_width / chunks;
  t.shared_bytes = shared_bytes_of(loop, t, has_byte_cache);
  return t;
}

/// A thread's registers for sums and scores.
int registers_of(Loop loop, const Tiling& t) {
  switch (loop) {
    case Loop::decode: return (t.value_chunk + t.tile / t.warps) / 2;
    case Loop::query_gradients: return t.strips * (t.key_chunk / 2 + t.tile);
    case Loop::key_gradients:
      return t.strips * ((t.key_chunk + t.value_chunk) / 2 + t.tile * 5 / 4);
    default: return t.strips * (t.value_chunk + t.tile) / 2;
  }
}

/// Of a thread's 255 registers, those that sums and scores may take before ptxas spills. The
/// figures are NVRTC 13.2's, and tests/cuda/kernels/compile_test.cpp holds them to it.
int register_budget(Loop loop, const Tiling& t, const Demands& demands, int architecture) {
  if (is_forward(loop)) {
    if (t.strips > 1 && t.key_width % 64 != 0) return 152;  // Narrow slabs take more addresses.
    return demands.has_score_terms ? 160 : 176;
  }
  // Wide heads have more addresses to keep.
  const bool is_tight = t.key_width > 128 || (loop == Loop::key_gradients && architecture >= 100);
  return is_tight ? 152 : 168;
}

std::vector<TileShape> sm80_shapes(Loop loop, HeadSizes sizes, const Limits& limits) {
  // Among those of one count of warps, the likeliest come first. Two strips halve the loads from
  // shared memory for each product, and wide tiles spread the cost of a barrier. The last takes at
  // most 97 KiB, which every GPU with these instructions has.
  constexpr auto by_rows = std::to_array<TileShape>({{8, 2, 64},
                                                     {8, 2, 32},
                                                     {8, 1, 64},
                                                     {8, 1, 32},
                                                     {4, 2, 64},
                                                     {4, 2, 32},
                                                     {4, 1, 64},
                                                     {4, 2, 16},
                                                     {4, 1, 32},
                                                     {4, 1, 16}});
  constexpr auto by_columns = std::to_array<TileShape>({{4, 1, 64}, {2, 1, 64}, {2, 1, 32}});
  constexpr int most_registers = 208;
  std::vector<TileShape> shapes;
  shapes.reserve(by_rows.size());
  for (const TileShape& shape :
       loop == Loop::decode ? std::span<const TileShape>(by_columns) : by_rows) {
    const Tiling t = tiling_of(shape, loop, sizes);
    if (t.shared_bytes <= limits.shared_per_block && registers_of(loop, t) <= most_registers) {
      shapes.push_back(shape);
    }
  }
  return shapes;
}

/// The rule of thumb, for kernels that nobody has measured.
TileShape likely_shape(Loop loop, HeadSizes sizes, const Demands& demands, const Limits& limits) {
  const bool may_double =
      !demands.has_score_terms &&
      (loop == Loop::forward || loop == Loop::query_gradients || loop == Loop::key_weights);
  const std::vector<TileShape> shapes = sm80_shapes(loop, sizes, limits);
  std::optional<TileShape> fitting;
  for (const TileShape& shape : shapes) {
    const Tiling t = tiling_of(shape, loop, sizes);
    if ((t.warps != 4 && loop != Loop::decode) || (t.strips > 1 && !may_double) ||
        registers_of(loop, t) > register_budget(loop, t, demands, limits.architecture)) {
      continue;
    }
    // A second block has work for the tensor cores, or the memory, while the first waits.
    if (blocks_that_fit(t, limits) >= 2) return shape;
    if (!fitting) fitting = shape;
  }
  return fitting.value_or(shapes.back());
}

/// A row of the table may name a shape that these kernels cannot have. Such a row is ignored.
TileShape chosen_shape(Loop loop, HeadSizes sizes, const Demands& demands, const Limits& limits) {
  const std::optional<TileShape> measured =
      tabled_shape({limits.architecture, loop, padded(sizes.key), padded(sizes.value),
                    extras_of(demands), &sm80_family});
  if (measured && std::ranges::count(sm80_shapes(loop, sizes, limits), *measured) > 0) {
    return *measured;
  }
  return likely_shape(loop, sizes, demands, limits);
}

/// What the tangents add to shared_bytes_of: their own rows, and two stages of their own.
int tangent_bytes_of(Loop loop, const Tiling& t, const Motion& motion) {
  const int of_queries = motion.queries ? 2 * t.key_width : 0;
  const int of_keys = (motion.keys ? 2 * t.key_width : 0) + (motion.values ? 2 * t.value_width : 0);
  if (owns_keys(loop)) {
    return t.block_rows() * of_keys + 2 * t.tile * (of_queries + int{sizeof(gpu::RowTerms<float>)});
  }
  const int unread = motion.reads_values(loop) ? 0 : 2 * t.value_width;
  return t.block_rows() * of_queries + 2 * t.tile * (of_keys - unread);
}

/// Dual numbers take twice the registers for scores, and up to twice the shared memory. Of the
/// shapes that fit, this takes the first that keeps the most warps on a multiprocessor.
Tiling tangent_tiling(Loop loop, HeadSizes sizes, const Demands& demands, const Motion& motion,
                      const Limits& limits) {
  // The last takes at most 88 KiB.
  constexpr auto shapes = std::to_array<TileShape>(
      {{4, 1, 64}, {4, 1, 32}, {8, 1, 32}, {4, 1, 16}, {8, 1, 16}, {2, 1, 16}, {1, 1, 16}});
  constexpr int most_warps = 8;
  Tiling best{};
  for (const TileShape& shape : shapes) {
    Tiling t = tiling_of(shape, loop, sizes);
    t.shared_bytes += tangent_bytes_of(loop, t, motion);
    t.resident_blocks = std::min(blocks_that_fit(t, limits), most_warps / t.warps);
    Tiling as_if_wider = t;
    as_if_wider.tile *= demands.has_score_terms ? 3 : 2;
    // The narrowest tile serves even if it spills.
    const bool has_registers =
        t.tile == shapes.back().tile ||
        registers_of(loop, as_if_wider) <= register_budget(loop, t, demands, limits.architecture);
    const bool fits = has_registers && t.shared_bytes <= limits.shared_per_block;
    if (fits && t.resident_blocks * t.warps > best.resident_blocks * best.warps) best = t;
  }
  return best;
}

Tiling sm80_tiling(Loop loop, HeadSizes sizes, const Demands& demands, const Limits& limits) {
  if (demands.motion) return tangent_tiling(loop, sizes, demands, *demands.motion, limits);
  Tiling t =
      tiling_of(chosen_shape(loop, sizes, demands, limits), loop, sizes, demands.has_byte_cache);
  // Eight warps on a multiprocessor leave each thread all the registers that it can have. Decoding
  // needs fewer, and more blocks keep more bytes on their way.
  const int warps =
      is_decoding(loop) && registers_of(loop, t) <= 72 && !demands.has_score_terms ? 12 : 8;
  t.resident_blocks = std::clamp(blocks_that_fit(t, limits), 1, warps / t.warps);
  return t;
}

}  // namespace

constinit const KernelFamily sm80_family{.name = "sm80",
                                         .oldest_architecture = 80,
                                         .has_tensor_cores = true,
                                         .refusal = tensor_core_refusal,
                                         .tiling_for = sm80_tiling,
                                         .legal_shapes = sm80_shapes};

}  // namespace rapt::cuda
