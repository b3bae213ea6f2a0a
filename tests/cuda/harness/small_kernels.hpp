// Kernels that each show one rule of the emulator or the stand-in.
#pragma once

#include "cuda/device/utility/primitives.hpp"
#include "harness/calls.hpp"

namespace rapt::subject {

using namespace gpu;

/// Appends the digit `a` to the first word.
RAPT_KERNEL(append, 64, 1, Small) {
  if (thread_index() == 0) *call.words = *call.words * 10 + call.a;
}

/// Lists the threads of the grid, in the order in which they run, after their count.
RAPT_KERNEL(queue_up, 128, 1, Small) {
  call.words[++call.words[0]] = block_index() * 128 + thread_index();
}

/// Each lane writes the four words that it gets from row `lane` of a table of 16-bit numbers that
/// count up. They are transposed if `a` is set.
RAPT_KERNEL(load_four, 32, 1, Small) {
  for (int word = thread_index(); word < 128; word += 32) {
    store_shared(4 * word, (2 * word + 1) << 16 | 2 * word);
  }
  sync_warp();
  std::uint32_t got[4];
  if (call.a != 0) {
    load_matrices_transposed(got, 16 * thread_index());
  } else {
    load_matrices(got, 16 * thread_index());
  }
  for (int n = 0; n < 4; ++n) call.words[4 * thread_index() + n] = got[n];
}

/// Each lane has ten words: a, b and c, in bfloat16 if `a` is set.
RAPT_KERNEL(multiply, 32, 1, Small) {
  const int first = 10 * thread_index();
  std::uint32_t* own = call.words + first;
  const std::uint32_t a[4] = {own[0], own[1], own[2], own[3]};
  float c[4];
  for (int n = 0; n < 4; ++n) c[n] = float_of_bits(own[6 + n]);
  if (call.a != 0) {
    multiply_add_matrices<true>(c, a, own[4], own[5]);
  } else {
    multiply_add_matrices<false>(c, a, own[4], own[5]);
  }
  for (int n = 0; n < 4; ++n) own[6 + n] = bits_of(c[n]);
}

/// Each thread has four words, of which the first is a float to begin with.
RAPT_KERNEL(convert, 32, 1, Small) {
  const std::uint32_t first = 4 * (32 * block_index() + thread_index());
  std::uint32_t* own = call.words + first;
  const float x = float_of_bits(own[0]);
  own[0] = pack_halves<true>(x, 1);
  own[1] = pack_halves<false>(x, 1);
  own[2] = bits_of(float16_value(float16_bits(x)));
  own[3] = bits_of(fast_exp2(x));
}

/// Each lane writes a ballot of every third lane, and what two others hold.
RAPT_KERNEL(exchange, 64, 1, Small) {
  const int first = 3 * thread_index();
  call.words[first] = ballot(thread_index() % 3 == 0);
  call.words[first + 1] = from_lane(thread_index(), call.a);
  call.words[first + 2] = from_lane_xor(std::int64_t{thread_index()} << 40, call.b) >> 40;
}

/// All that comes close to a fault and is none. It doubles the even ones of 64 words.
RAPT_KERNEL(behave, 96, 1, Small) {
  if (block_index() > 0 || thread_index() >= 64) return;
  const int pair = thread_index() / 2;
  const Shared own = 8 * thread_index();
  copy_async<8>(own, call.words + (pair + pair), thread_index() % 2 == 0);
  commit_copies();
  await_copies<0>();
  store_shared(own, 2 * load_shared<std::uint32_t>(own));
  sync_warp();
  const auto across = load_shared<std::uint32_t>(own ^ 8);
  sync_warp();
  store_shared(own, across);
  sync_block();
  call.words[thread_index() ^ 33] = load_shared<std::uint32_t>(own ^ 256);
}

template <int bytes>
struct alignas(bytes) Bytes {
  char all[bytes];
};

/// Each lane stores `a` bytes, `b` bytes after the last lane's. Then all read the first.
RAPT_KERNEL(stride, 32, 1, Small) {
  const Shared own = call.b * thread_index();
  if (call.a == 4) store_shared(own, Bytes<4>{});
  if (call.a == 8) store_shared(own, Bytes<8>{});
  if (call.a == 16) store_shared(own, Bytes<16>{});
  sync_warp();
  load_shared<int>(0);  // [broadcast]
}

inline void race(const Small& call) {
  const int thread = thread_index();
  if (call.a == write_after_write) store_shared(4 * (thread % 32), 1);
  if (thread == 0) store_shared(512, 1);
  if (call.a == rely_on_shuffle) from_lane(1, 0);
  if (call.a == rely_on_warp_barrier) sync_warp();
  if (call.a == write_after_reads_of_two_warps) sync_block();
  if (call.a != write_after_write && (call.a != rely_on_shuffle || thread < 32))
    load_shared<int>(512);
  sync_warp();
  if (thread == 0) store_shared(512, 2);
}

RAPT_KERNEL(misbehave, 64, 1, Small) {
  const int thread = thread_index();
  if (call.a <= rely_on_warp_barrier) race(call);
  if (call.a == write_under_copy || call.a == exit_with_copy) {
    copy_async<8>(8 * thread, nullptr, false);  // [lost copy]
    commit_copies();
  }
  if (call.a == write_under_copy) store_shared(8 * thread + 4, 1);
  if (call.a == access_at_b && thread == 0) store_shared(call.b, 1.0);
  if (call.a == diverge && thread % 2 == 0) sync_warp();  // [even]
  if (call.a == diverge && thread % 2 == 1) sync_warp();  // [odd]
  if (call.a == exit_some_lanes && thread % 32 < 31) ballot(true);
  if (call.a == ask_lowest_bit_of_b) lowest_bit(call.b);
  if (call.a == index_local_array_at_b) {
    const int local[2] = {thread, thread};
    store_shared(4 * thread, local[call.b]);
  }
}

struct Huge {
  char bytes[4097];
};

RAPT_KERNEL(take_too_much, 32, 1, Huge) {}

}  // namespace rapt::subject
