// Kernels that each show one of Hopper's instructions.
#pragma once

#include "cuda/device/sm90/primitives.hpp"
#include "harness/calls.hpp"
#include "harness/hopper_calls.hpp"

namespace rapt::subject {

using namespace gpu;

/// b is 16 swizzled rows of 64 columns, from byte 0.
template <bool is_bfloat16>
void multiply_by_warps(const std::uint32_t (&a)[4], Sums sums) {
  const int row = thread_index() % 16;
  for (int n = 0; n < 8; ++n) {
    std::uint32_t b[4];
    load_matrices_transposed(b, 128 * row + 16 * (n ^ row % 8));
    multiply_add_matrices<is_bfloat16>(sums[n], a, b[0], b[1]);
  }
}

template <bool is_bfloat16, class... Halves>
void multiply_in_form(const Wide& call, const std::uint32_t (&a)[4], Sums low, Halves... high) {
  if (call.form == Form::by_warps) return multiply_by_warps<is_bfloat16>(a, low);
  fence_products();
  if (call.form == Form::from_shared) {
    start_product<is_bfloat16, false, true>(call.a, call.b, low, high...);
  } else if (call.form == Form::transposed) {
    start_product<is_bfloat16, true, true>(call.a, call.b, low, high...);
  } else {
    start_product<is_bfloat16>(a, call.b, low, high...);
  }
  commit_products();
  await_products<0>();
}

RAPT_KERNEL(multiply_wide, 128, 1, Wide) {
  for (int word = thread_index(); word < image_bytes / 4; word += 128) {
    store_shared(4 * word, call.words[word]);
  }
  fence_shared_proxy();
  sync_block();
  const int first = image_bytes / 4 + words_per_thread * thread_index();
  std::uint32_t* own = call.words + first;
  const std::uint32_t a[4] = {own[0], own[1], own[2], own[3]};
  float sums[16][4];
  for (int n = 0; n < 64; ++n) sums[n / 4][n % 4] = float_of_bits(own[4 + n]);
  const auto multiply = [&](auto... halves) {
    if (call.is_bfloat16) return multiply_in_form<true>(call, a, halves...);
    multiply_in_form<false>(call, a, halves...);
  };
  if (call.columns == 64) {
    multiply(sums);
  } else {
    multiply(sums, sums + 8);
  }
  for (int n = 0; n < 64; ++n) own[4 + n] = bits_of(sums[n / 4][n % 4]);
}

/// Two products of ones chain on the same sums, in two groups, and an empty group follows. The
/// words are the first sum after waits that leave 2 groups pending, and then 1.
RAPT_KERNEL(wait_in_steps, 128, 1, Small) {
  constexpr std::uint32_t ones = 0x3f803f80;
  for (int n = 0; n < 4; ++n) store_shared(16 * thread_index() + 4 * n, ones);
  sync_block();
  fence_shared_proxy();
  const std::uint32_t a[4] = {ones, ones, ones, ones};
  float sums[8][4] = {};
  fence_products();
  for (int n = 0; n < 2; ++n) {
    start_product<true>(a, 1ULL << 62 | 64ULL << 32 | address_of(0) / 16, sums);
    commit_products();
  }
  commit_products();
  await_products<2>();
  call.words[0] = bits_of(sums[0][0]);
  await_products<1>();
  call.words[1] = bits_of(sums[0][0]);
}

/// Writes out the 8,192 bytes that a box brings.
RAPT_KERNEL(load_one_box, 32, 1, Box) {
  constexpr int bytes = side * side * 2;
  if (thread_index() != 0) return;
  init_barrier(bytes, 1);
  arrive_expecting(bytes, bytes);
  load_box(0, call.map, call.corner[0], call.corner[1], call.corner[2], call.corner[3], bytes);
  await_phase(bytes, 0);
  for (int word = 0; word < bytes / 4; ++word)
    call.words[word] = load_shared<std::uint32_t>(4 * word);
}

/// Adds the `a` bytes at word `b` to the first four words, as floats. The fifth word is then what
/// the first was before the wait for that.
RAPT_KERNEL(add_in_bulk, 32, 1, Small) {
  if (thread_index() != 0) return;
  init_barrier(64, 1);
  expect_bytes(64, call.a);
  load_bulk(0, call.words + call.b, call.a, 64);
  arrive(64);
  await_phase(64, 0);
  add_bulk(reinterpret_cast<float*>(call.words), 0, 16);
  commit_bulk();
  await_bulk_reads();
  call.words[4] = call.words[0];
  await_bulk_writes();
}

/// Each lane gives eight 16-bit numbers that count up, and a row `a` bytes after the last lane's.
/// It then writes that row out.
RAPT_KERNEL(store_four, 32, 1, Small) {
  const int lane = thread_index();
  std::uint32_t given[4];
  for (int n = 0; n < 4; ++n) given[n] = (8 * lane + 2 * n + 1) << 16 | (8 * lane + 2 * n);
  store_matrices(call.a * lane, given);  // [store matrices]
  sync_warp();
  for (int n = 0; n < 4; ++n) {
    call.words[4 * lane + n] = load_shared<std::uint32_t>(call.a * lane + 4 * n);
  }
}

}  // namespace rapt::subject
