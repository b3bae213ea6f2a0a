// The parameters of the kernels that test the emulator's Hopper.
#pragma once

#include <cstdint>

#include "portable/hopper.hpp"

namespace rapt::subject {

/// What `cube` gets wrong.
enum class Slip : std::int32_t {
  none,

  no_barrier_after_init,
  no_wait_for_full,
  no_wait_for_empty,
  note_after_arrival,
  too_few_bytes,
  too_many_bytes,
  release_by_every_lane,
  release_by_one_warp,
  idle_warp_waits,
  store_over_barrier,
  load_never_awaited,
  misaligned_box,
  map_outside_parameter,
  note_announced_as_a_copy,
  copies_not_fenced,

  release_before_wait,
  no_first_fence,
  no_fence_after_packing,
  no_fence_after_scaling,
  scale_in_flight,
  repack_in_flight,
  no_commit,
  exit_with_product,
  chain_of_two_shapes,
  descriptors_differ,
  descriptor_without_swizzle,
  misaligned_descriptor,
  one_warp_skips_product,

  stores_not_fenced,
  fence_before_stores,
  no_barrier_before_bulk,
  no_barrier_after_bulk,
  bulk_reads_not_awaited,
  counter_before_writes,
  no_fence_before_counter,
  no_fence_after_counter,
  counter_never_set,

  counts_differ,
  arrive_twice,
  too_many_registers,
  shrink_upward,
};

inline constexpr int side = 64;
inline constexpr int cube_threads = 3 * gpu::warpgroup_size;
inline constexpr int cube_shared_bytes = 1024 + 2 * side * side * 2 + 2 * side * side * 4;

/// Each of two warpgroups gives the sum of X Xᵀ X over square matrices X in bfloat16.
struct Cube {
  gpu::TensorMap map;
  const std::uint16_t* matrices;
  float* sums;
  std::uint64_t* claims;
  std::uint32_t* turns;
  std::uint32_t* owners;  ///< The block that took each matrix.
  int count;
  bool uses_tma;
  Slip slip;
};

enum class Form : std::int32_t {
  from_shared,
  transposed,
  from_registers,
  by_warps,  ///< What `from_registers` gives, by `multiply_add_matrices`.
};

inline constexpr int image_bytes = 32 << 10;
inline constexpr int words_per_thread = 4 + 64;

/// One product, of operands in an image of shared memory.
struct Wide {
  std::uint32_t* words;  ///< The image, and then each thread's `a` and sums.
  std::uint64_t a;
  std::uint64_t b;
  Form form;
  int columns;
  bool is_bfloat16;
};

/// It is larger than a parameter could be before CUDA 12.1.
struct Box {
  char padding[4096];
  gpu::TensorMap map;
  std::uint32_t* words;
  int corner[4];
};

}  // namespace rapt::subject
