// The parameters of the kernels that test the emulator.
#pragma once

#include <cstdint>

namespace rapt::subject {

/// What `attend` gets wrong. It is chosen at run time, so that one build serves every test.
enum class Bug : std::int32_t {
  none,
  no_barrier_after_wait,
  no_barrier_before_refill,
  no_wait,
  wait_off_by_one,
  last_commit_skipped,
  no_warp_barrier,
  barrier_skipped_by_one_warp,
  read_past_the_end,
  misaligned_source,
  misaligned_matrix,
  misaligned_vector_store,
  absent_rows_left_unwritten,
  no_swizzle,
};

inline constexpr int head_size = 64;
inline constexpr int tile_rows = 64;
inline constexpr int attend_threads = 128;
inline constexpr int tile_bytes = tile_rows * head_size * 2;
inline constexpr int attend_shared_bytes = 5 * tile_bytes;

/// One head in bfloat16, with a scale of 1/8.
struct Attention {
  const std::uint16_t* q;
  const std::uint16_t* k;
  const std::uint16_t* v;
  std::uint16_t* out;
  int length;
  Bug bug;
};

/// For the small kernels, each of which says what it makes of these.
struct Small {
  std::uint32_t* words = nullptr;
  int a = 0;
  int b = 0;
};

/// Values of Small::a for `misbehave`.
enum Misdeed : std::int32_t {
  write_after_write,
  write_after_reads_of_two_warps,
  rely_on_shuffle,
  rely_on_warp_barrier,
  write_under_copy,
  exit_with_copy,
  access_at_b,
  diverge,
  exit_some_lanes,
  ask_lowest_bit_of_b,
  index_local_array_at_b,
};

}  // namespace rapt::subject
