// Kernels that each use one feature of Hopper as the kernels of cuda-sm90 do, and nothing else.
#pragma once

#include "probes/calls.hpp"

// The source of a variant would define these for the headers below.
namespace rapt::gpu {
using Real = float;
namespace variant {
inline constexpr int batch_axes = 0;
inline constexpr int argument_words = 1;
}  // namespace variant
}  // namespace rapt::gpu

#include "cuda/device/sm90/matrix.hpp"

namespace rapt::probe {

using namespace gpu;

inline constexpr Shared barriers = 3 * box_bytes;

/// The first warpgroup copies a box of shared memory out.
RAPT_INLINE void dump(std::uint32_t* image, Shared box) {
  for (int word = thread_index(); word < box_words; word += warpgroup_size) {
    image[word] = load_shared<std::uint32_t>(box + 4 * word);
  }
}

RAPT_KERNEL(load_one_box, warpgroup_size, 1, Box) {
  for (int word = thread_index(); word < box_words; word += warpgroup_size) {
    store_shared(4 * word, unwritten);
  }
  if (thread_index() == 0) init_barrier(barriers, 1);
  fence_shared_proxy();
  sync_block();
  if (thread_index() == 0) {
    arrive_expecting(barriers, box_bytes);
    load_box(0, call.map, call.channel, call.head, call.token, call.entry, barriers);
  }
  await_phase(barriers, 0);
  dump(call.image, 0);
}

// Products.

/// A descriptor depends on neither the type nor the count of slabs.
template <bool is_transposed>
RAPT_INLINE Descriptor operand_at(Shared first, int step) {
  const SharedMatrix<box_rows, slab_channels, Element::bf16> matrix{first};
  return is_transposed ? matrix.rows_from(16 * step, 0) : matrix.channels_from(16 * step);
}

/// Calls `visit` with each of this thread's sums and its place in the matrix.
template <int blocks, class Visit>
RAPT_INLINE void each_sum(float (&sums)[blocks][4], const Visit& visit) {
  const int row = thread_index() / warp_size * 16 + thread_index() % warp_size / 4;
  RAPT_UNROLLED
  for (int n = 0; n < 4 * blocks; ++n) {
    const int column = n / 4 * 8 + thread_index() % 4 * 2 + n % 2;
    visit(sums[n / 4][n % 4], (row + n / 2 % 2 * 8) * 8 * blocks + column);
  }
}

template <bool is_bfloat16, Operands operands, class... Halves>
RAPT_INLINE void start_products(const std::uint32_t (&a)[4][4], Halves... sums) {
  constexpr bool is_transposed = operands != Operands::shared;
  RAPT_UNROLLED
  for (int step = 0; step < 4; ++step) {
    const Descriptor b = operand_at<is_transposed>(box_bytes, step);
    if constexpr (operands == Operands::registers) {
      start_product<is_bfloat16>(a[step], b, sums...);
    } else if (const Descriptor left = operand_at<is_transposed>(0, step); step == 0) {
      start_product<is_bfloat16, is_transposed, false>(left, b, sums...);
    } else {
      start_product<is_bfloat16, is_transposed, true>(left, b, sums...);
    }
  }
}

template <bool is_bfloat16, Operands operands, int columns>
RAPT_INLINE void multiply_in_form(const Product& call) {
  std::uint32_t a[4][4];
  const int row = thread_index() / warp_size * 16 + thread_index() % warp_size / 4;
  RAPT_UNROLLED
  for (int n = 0; n < 16; ++n) {
    a[n / 4][n % 4] = call.a[(row + n % 2 * 8) * (row_bytes / 4) + n / 2 * 4 + thread_index() % 4];
    pin(a[n / 4][n % 4]);
  }
  float sums[columns / 8][4];
  each_sum(sums, [&](float& sum, int place) {
    sum = call.sums[place];
    pin(sum);
  });
  fence_products();
  if constexpr (columns == 64) {
    start_products<is_bfloat16, operands>(a, sums);
  } else {
    start_products<is_bfloat16, operands>(a, sums, sums + 8);
  }
  commit_products();
  await_products<0>();
  each_sum(sums, [&](float& sum, int place) {
    pin(sum);
    call.sums[place] = sum;
  });
}

template <Operands operands, int columns>
RAPT_INLINE void multiply_if_asked(const Product& call) {
  if (call.operands != operands || call.columns != columns) return;
  if (call.is_bfloat16) {
    multiply_in_form<true, operands, columns>(call);
  } else {
    multiply_in_form<false, operands, columns>(call);
  }
}

RAPT_KERNEL(multiply, warpgroup_size, 1, Product) {
  for (int word = thread_index(); word < 3 * box_words; word += warpgroup_size) {
    store_shared(4 * word, call.image[word]);
  }
  fence_shared_proxy();
  sync_block();
  multiply_if_asked<Operands::shared, 64>(call);
  multiply_if_asked<Operands::shared, 128>(call);
  multiply_if_asked<Operands::transposed, 64>(call);
  multiply_if_asked<Operands::transposed, 128>(call);
  multiply_if_asked<Operands::registers, 64>(call);
  multiply_if_asked<Operands::registers, 128>(call);
}

/// Each lane stores four words that name it, and the rows lie in reverse order.
RAPT_KERNEL(store_four, warp_size, 1, Image) {
  const auto first = static_cast<std::uint32_t>(thread_index()) << 8;
  const std::uint32_t words[4] = {first, first + 1, first + 2, first + 3};
  store_matrices(16 * (warp_size - 1 - thread_index()), words);
  sync_warp();
  for (int word = thread_index(); word < 4 * warp_size; word += warp_size) {
    call.image[word] = load_shared<std::uint32_t>(4 * word);
  }
}

/// Each warp gives the lanes of two elections.
RAPT_KERNEL(elect_twice, warpgroup_size, 1, Image) {
  for (int round = 0; round < 2; ++round) {
    const std::uint32_t lanes = gpu::ballot(elected());
    if (lane() == 0) call.image[round * 4 + warp()] = lanes;
  }
}

// A ring of stages, which a producer warp fills for a consumer warpgroup.

RAPT_INLINE Shared full(int stage) { return barriers + 8 * stage; }
RAPT_INLINE Shared empty(int stage) { return full(ring_stages + stage); }

RAPT_INLINE void fill_stage(const Ring& call, int tile, int stage) {
  const int first = tile * box_words;
  const Shared to = stage * box_bytes;
  if (call.copier == Copier::threads) {
    for (int word = thread_index() % warp_size * 4; word < box_words; word += 4 * warp_size) {
      copy_async<16>(to + 4 * word, call.tiles + first + word, true);
    }
    arrive_after_copies(full(stage));
  } else if (call.copier == Copier::boxes) {
    arrive_expecting(full(stage), box_bytes);
    load_box(to, call.map, 0, 0, tile * box_rows, 0, full(stage));
  } else {
    expect_bytes(full(stage), box_bytes);
    load_bulk(to, call.tiles + first, box_bytes, full(stage));
    arrive(full(stage));
  }
}

RAPT_KERNEL(go_round, ring_threads, 1, Ring) {
  const int producers = call.copier == Copier::threads ? warp_size : 1;
  if (thread_index() < ring_stages) {
    init_barrier(full(thread_index()), producers);
    init_barrier(empty(thread_index()), warpgroup_size);
  }
  fence_shared_proxy();
  sync_block();
  for (int tile = 0; tile < ring_tiles; ++tile) {
    const int stage = tile % ring_stages;
    const int parity = tile / ring_stages % 2;
    if (thread_index() < warpgroup_size) {
      const int first = tile * box_words;
      await_phase(full(stage), parity);
      dump(call.images + first, stage * box_bytes);
      arrive(empty(stage));
    } else if (thread_index() < warpgroup_size + producers) {
      await_phase(empty(stage), parity ^ 1);
      fill_stage(call, tile, stage);
    }
  }
  sync_block();  // The producer must outlast its copies.
}

/// Two consumers take the producer's registers, and then take turns, the second one first.
RAPT_KERNEL(take_turns, turn_threads, 1, Turns) {
  constexpr int both = 2 * warpgroup_size;
  if (thread_index() == 0) store_shared(0, 0);
  sync_block();
  const int group = from_lane(thread_index() / warpgroup_size, 0);
  if (group == 2) {
    shrink_registers<24>();
    return;
  }
  grow_registers<240>();
  std::uint32_t held[held_words];
  RAPT_UNROLLED
  for (int n = 0; n < held_words; ++n) held[n] = call.held[n * both + thread_index()];
  if (group == 0) arrive_named(2, both);
  RAPT_ROLLED
  for (int round = 0; round < turn_rounds; ++round) {
    sync_named(1 + group, both);
    if (thread_index() % warpgroup_size == 0) {
      const int turn = load_shared<int>(0);
      call.order[turn] = group;
      store_shared(0, turn + 1);
    }
    sync_warp();
    if (group == 1 || round + 1 < turn_rounds) arrive_named(2 - group, both);
    RAPT_UNROLLED
    for (std::uint32_t& word : held) pin(++word);
  }
  RAPT_UNROLLED
  for (int n = 0; n < held_words; ++n) call.held[n * both + thread_index()] = held[n];
}

/// The block that claims the first turn stores its terms, and the others add theirs in order.
RAPT_KERNEL(add_in_turn, added_numbers, 1, Additions) {
  constexpr int bytes = 4 * added_numbers;
  if (thread_index() == 0) store_shared(bytes, static_cast<int>(add_atomically(call.claims, 1)));
  sync_block();
  const int turn = load_shared<int>(bytes);
  store_shared(4 * thread_index(), call.terms[turn * added_numbers + thread_index()]);
  fence_shared_proxy();
  sync_block();
  if (thread_index() != 0) return;
  await_counter(call.turn, turn);
  fence_global_proxy();
  if (turn == 0) {
    store_bulk(call.sums, 0, bytes);
  } else {
    add_bulk(call.sums, 0, bytes);
  }
  commit_bulk();
  await_bulk_reads();
  store_shared(0, unwritten);  // The sums must not get this.
  await_bulk_writes();
  fence_global_proxy();
  set_counter(call.turn, turn + 1);
}

}  // namespace rapt::probe
