// A plain pipelined attention kernel, in which the usual mistakes can be planted. Tests find a line
// by the name in its comment.
#pragma once

#include "cuda/device/utility/primitives.hpp"
#include "harness/calls.hpp"

namespace rapt::subject {

using namespace gpu;

struct alignas(16) Chunk {
  std::uint32_t words[4];
};

struct Rows {
  float out[8][4] = {};
  float max[2] = {-1e30F, -1e30F};
  float sum[2] = {};
};

inline int lane() { return thread_index() % 32; }
inline int warp() { return thread_index() / 32; }

inline Shared place(const Attention& call, int tile, int row, int chunk) {
  const int turned = call.bug == Bug::no_swizzle ? chunk : chunk ^ row % 8;
  return tile * tile_bytes + row * 128 + turned * 16;
}

inline void fetch(const Attention& call, int tile, const std::uint16_t* array, int first) {
  if (call.bug == Bug::misaligned_source) ++array;
  for (int n = thread_index(); n < tile_rows * 8; n += attend_threads) {
    const bool present = first + n / 8 < call.length || call.bug == Bug::read_past_the_end;
    if (!present && call.bug == Bug::absent_rows_left_unwritten) continue;
    const int offset = first * head_size + n * 8;
    copy_async<16>(place(call, tile, n / 8, n % 8), array + offset, present);  // [copy]
  }
}

inline void score(const Attention& call, int keys, float (&s)[8][4]) {
  const int skew = call.bug == Bug::misaligned_matrix ? 8 : 0;
  for (int chunk = 0; chunk < 8; chunk += 2) {
    std::uint32_t q[4];
    const Shared row = place(call, 0, 16 * warp() + lane() % 16, chunk + lane() / 16);
    load_matrices(q, row + skew);  // [queries]
    for (int n = 0; n < 8; n += 2) {
      std::uint32_t k[4];
      const int key = 8 * (n + lane() / 16) + lane() % 8;
      load_matrices(k, place(call, keys, key, chunk + lane() / 8 % 2));  // [keys]
      multiply_add_matrices<true>(s[n], q, k[0], k[1]);
      multiply_add_matrices<true>(s[n + 1], q, k[2], k[3]);
    }
  }
}

inline void weigh(float (&s)[8][4], int keys, Rows& rows) {
  for (int half = 0; half < 2; ++half) {
    float max = rows.max[half];
    for (int n = 0; n < 16; ++n) {
      float& x = s[n / 2][2 * half + n % 2];
      x = n / 2 * 8 + lane() % 4 * 2 + n % 2 < keys ? x / 8 : -1e30F;
      max = fmax(max, x);
    }
    for (int bit = 1; bit < 4; bit *= 2) max = fmax(max, from_lane_xor(max, bit));
    const float shrink = exp(rows.max[half] - max);
    rows.max[half] = max;
    rows.sum[half] *= shrink;
    for (int n = 0; n < 16; ++n) {
      float& x = s[n / 2][2 * half + n % 2];
      x = fast_exp2((x - max) * 1.442695F);
      rows.sum[half] += x;
      rows.out[n / 2][2 * half + n % 2] *= shrink;
    }
  }
}

inline void accumulate(const Attention& call, int values, const float (&s)[8][4], Rows& rows) {
  for (int n = 0; n < 8; n += 2) {
    const std::uint32_t p[4] = {
        pack_halves<true>(s[n][0], s[n][1]), pack_halves<true>(s[n][2], s[n][3]),
        pack_halves<true>(s[n + 1][0], s[n + 1][1]), pack_halves<true>(s[n + 1][2], s[n + 1][3])};
    for (int chunk = 0; chunk < 8; chunk += 2) {
      std::uint32_t v[4];
      const Shared row = place(call, values, 8 * n + lane() % 16, chunk + lane() / 16);
      load_matrices_transposed(v, row);  // [values]
      multiply_add_matrices<true>(rows.out[chunk], p, v[0], v[1]);
      multiply_add_matrices<true>(rows.out[chunk + 1], p, v[2], v[3]);
    }
  }
}

inline void store(const Attention& call, int first, const Rows& rows) {
  for (int half = 0; half < 2; ++half) {
    float sum = rows.sum[half];
    for (int bit = 1; bit < 4; bit *= 2) sum += from_lane_xor(sum, bit);
    for (int chunk = 0; chunk < 8; ++chunk) {
      const float* two = rows.out[chunk] + (half == 0 ? 0 : 2);
      const Shared to = place(call, 0, 16 * warp() + 8 * half + lane() / 4, chunk) + lane() % 4 * 4;
      store_shared(to, pack_halves<true>(two[0] / sum, two[1] / sum));  // [stage]
    }
  }
  if (call.bug != Bug::no_warp_barrier) sync_warp();
  for (int n = warp() * 128 + lane(); n < (warp() + 1) * 128; n += 32) {
    if (first + n / 8 >= call.length) continue;
    const int offset =
        first * head_size + n * 8 + (call.bug == Bug::misaligned_vector_store ? 2 : 0);
    const auto chunk = load_shared<Chunk>(place(call, 0, n / 8, n % 8));  // [unstage]
    *reinterpret_cast<Chunk*>(call.out + offset) = chunk;                 // [output]
  }
}

inline void wait_for_tile(const Attention& call, bool is_last) {
  if (!is_last || call.bug != Bug::last_commit_skipped) commit_copies();
  if (call.bug == Bug::wait_off_by_one) {
    await_copies<2>();
  } else if (call.bug != Bug::no_wait) {
    await_copies<1>();
  }
  if (call.bug != Bug::no_barrier_after_wait) sync_block();  // [arrival]
}

RAPT_KERNEL(attend, attend_threads, 2, Attention) {
  const int first_query = static_cast<int>(block_index()) * tile_rows;
  fetch(call, 0, call.q, first_query);
  fetch(call, 1, call.k, 0);
  fetch(call, 3, call.v, 0);
  commit_copies();
  Rows rows;
  for (int first = 0, stage = 0; first < call.length; first += tile_rows, stage ^= 1) {
    const int next = first + tile_rows;
    if (next < call.length) {
      fetch(call, 2 - stage, call.k, next);
      fetch(call, 4 - stage, call.v, next);
    }
    wait_for_tile(call, next >= call.length);
    float s[8][4] = {};
    score(call, 1 + stage, s);
    weigh(s, call.length - first, rows);
    accumulate(call, 3 + stage, s, rows);
    if (call.bug == Bug::barrier_skipped_by_one_warp && warp() == 2 && next < 2 * tile_rows)
      continue;
    if (call.bug != Bug::no_barrier_before_refill) sync_block();  // [refill]
  }
  store(call, first_query, rows);
}

}  // namespace rapt::subject
