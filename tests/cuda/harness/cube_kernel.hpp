// A small kernel of the same build as Hopper's attention: persistent blocks, a producer that fills
// a ring, and consumers that add their products to global sums in a fixed order.
#pragma once

#include "cuda/device/sm90/primitives.hpp"
#include "harness/hopper_calls.hpp"

namespace rapt::subject {

using namespace gpu;

/// Where the block's nth matrix passes through shared memory.
struct Stage {
  static constexpr int bytes = side * side * 2;

  explicit Stage(int n)
      : full(n % 2 * 32),
        empty(full + 8),
        note(full + 16),
        matrix(1024 + n % 2 * bytes),
        lap(n / 2 % 2) {}

  Shared full;
  Shared empty;
  Shared note;  ///< The matrix's number.
  Shared matrix;
  int lap;
};

class CubeThread {
 public:
  explicit CubeThread(const Cube& call) : call_(call) {}

  void run() const {
    for (int n = 0; n < 2 && thread_index() == 0; ++n) {
      const bool leader_arrives = !has(Slip::note_announced_as_a_copy);
      init_barrier(Stage(n).full, (call_.uses_tma ? 0 : 32) + int{leader_arrives});  // [init]
      init_barrier(Stage(n).empty, has(Slip::release_by_one_warp) ? 1 : 8);
    }
    if (!has(Slip::no_barrier_after_init)) sync_block();
    if (group_ < 2) {
      if (has(Slip::too_many_registers)) grow_registers<248>();  // [greedy]
      if (has(Slip::shrink_upward)) shrink_registers<176>();     // [upward]
      if (!has(Slip::too_many_registers)) grow_registers<240>();
      consume();
    } else {
      shrink_registers<24>();
      if (thread_index() / 32 == 8) produce();
      if (thread_index() / 32 == 9 && has(Slip::idle_warp_waits)) {
        await_phase(Stage(0).full, 1);  // [idle]
      }
    }
  }

 private:
  using Square = float[8][4];

  static constexpr int sums_bytes = side * side * 4;

  bool has(Slip slip) const { return call_.slip == slip; }

  void produce() const {
    for (int n = 0, number = 0; number < call_.count; ++n) {
      const Stage stage(n);
      if (!has(Slip::no_wait_for_empty)) await_phase(stage.empty, stage.lap ^ 1);  // [await empty]
      number = from_lane(lane_ == 0 ? static_cast<int>(add_atomically(call_.claims, 1)) : 0, 0);
      if (!call_.uses_tma) copy(stage, number);
      if (lane_ == 0) publish(stage, number);
    }
  }

  void copy(const Stage& stage, int number) const {
    for (int piece = lane_; number < call_.count && piece < side * 8; piece += 32) {
      const int first = number * side * side + 8 * piece;
      const Shared to = stage.matrix + 16 * (piece ^ piece / 8 % 8);
      copy_async<16>(to, call_.matrices + first, true);  // [copy]
    }
    arrive_after_copies(stage.full);
  }

  void publish(const Stage& stage, int number) const {
    if (!has(Slip::note_after_arrival)) store_shared(stage.note, number);  // [write note]
    if (has(Slip::store_over_barrier)) store_shared(stage.empty, 0);       // [clobber]
    if (number < call_.count) call_.owners[number] = block_index();
    if (call_.uses_tma && number < call_.count) {
      const int error = 16 * (int{has(Slip::too_few_bytes)} - int{has(Slip::too_many_bytes)});
      arrive_expecting(stage.full, Stage::bytes + error);
      const TensorMap local = call_.map;
      const TensorMap& map = has(Slip::map_outside_parameter) ? local : call_.map;
      const Shared to = stage.matrix + (has(Slip::misaligned_box) ? 128 : 0);
      load_box(to, map, 0, 0, 0, number, stage.full);  // [load]
    } else if (!has(Slip::note_announced_as_a_copy)) {
      arrive(stage.full);
    }
    if (has(Slip::note_after_arrival)) store_shared(stage.note, number);  // [late note]
  }

  void consume() const {
    for (int n = 0; !has(Slip::load_never_awaited); ++n) {
      const Stage stage(n);
      if (!has(Slip::no_wait_for_full)) await_phase(stage.full, stage.lap);  // [await full]
      const int number = has(Slip::no_wait_for_full) ? 0 : load_shared<int>(stage.note);  // [note]
      if (number >= call_.count) return;
      if (!call_.uses_tma && !has(Slip::copies_not_fenced)) fence_shared_proxy();

      Square products;
      multiply_by_transpose(products, stage);
      if (has(Slip::exit_with_product)) return;
      Square sums = {};
      multiply_again(sums, products, stage);
      hand_over(sums, number);
    }
  }

  Descriptor describe(Shared first) const {
    if (has(Slip::misaligned_descriptor)) first += 128;
    if (has(Slip::descriptors_differ)) first += thread_index() / 32 % 2 * 32;
    const Descriptor swizzle = has(Slip::descriptor_without_swizzle) ? 0 : 1;
    return swizzle << 62 | Descriptor{1024 / 16} << 32 | address_of(first) / 16;
  }

  void multiply_by_transpose(Square& products, const Stage& stage) const {
    if (!has(Slip::no_first_fence)) fence_products();
    const Descriptor x = describe(stage.matrix);
    if (!has(Slip::one_warp_skips_product) || thread_index() / 32 != 1) {
      start_product<true, false, false>(x, x, products);  // [first]
    }
    Square more = {};
    if (has(Slip::chain_of_two_shapes)) {
      start_product<true, false, false>(x, x, products, more);  // [wider]
    }
    for (Descriptor step = 2; step < 8; step += 2) {
      start_product<true, false, true>(x + step, x + step, products);  // [chained]
    }
    commit_products();
    if (!has(Slip::exit_with_product)) await_products<0>();
  }

  void multiply_again(Square& sums, const Square& products, const Stage& stage) const {
    std::uint32_t a[4][4] = {};
    if (has(Slip::no_fence_after_packing)) fence_products();
    for (int n = 0; n < 16; ++n) {
      const int column = n % 2 * 2;
      a[n / 4][n % 4] = pack_halves<true>(products[n / 2][column], products[n / 2][column + 1]);
    }
    if (!has(Slip::no_fence_after_packing)) fence_products();
    if (has(Slip::no_fence_after_scaling)) sums[0][0] = 1;
    for (int n = 0; n < 4; ++n) {
      start_product<true>(a[n], describe(stage.matrix + 2048 * n), sums);  // [second]
    }
    if (!has(Slip::no_commit)) commit_products();
    if (has(Slip::scale_in_flight)) sums[7][3] *= 2;
    if (has(Slip::repack_in_flight)) a[0][0] ^= 1;
    if (has(Slip::release_before_wait)) release(stage);
    await_products<0>();  // [await second]
    if (!has(Slip::release_before_wait)) release(stage);
  }

  void release(const Stage& stage) const {
    sync_warp();
    if (has(Slip::release_by_one_warp) && thread_index() >= 32) return;
    if (lane_ == 0 || has(Slip::release_by_every_lane)) arrive(stage.empty);  // [release]
  }

  void hand_over(const Square& sums, int number) const {
    const Shared buffer = 1024 + 2 * Stage::bytes + group_ * sums_bytes;
    if (has(Slip::fence_before_stores)) fence_shared_proxy();
    for (int n = 0; n < 32; ++n) {
      const int row = thread_index() / 32 % 4 * 16 + lane_ / 4 + n / 2 % 2 * 8;
      const int column = n / 4 * 8 + lane_ % 4 * 2 + n % 2;
      store_shared(buffer + 4 * (row * side + column), sums[n / 4][n % 4]);  // [stage]
    }
    if (!has(Slip::stores_not_fenced) && !has(Slip::fence_before_stores)) fence_shared_proxy();
    if (has(Slip::arrive_twice)) arrive_named(3 + group_, 256);
    if (has(Slip::arrive_twice)) arrive_named(3 + group_, 256);  // [twice]
    const int threads = has(Slip::counts_differ) && thread_index() < 32 ? 96 : 128;
    if (!has(Slip::no_barrier_before_bulk)) sync_named(1 + group_, threads);  // [meet]
    if (thread_index() % warpgroup_size == 0) add_in_turn(buffer, number);
    if (!has(Slip::no_barrier_after_bulk)) sync_named(1 + group_, 128);
  }

  void add_in_turn(Shared buffer, int number) const {
    const int first = group_ * side * side;
    await_counter(call_.turns + group_, number);  // [turn]
    if (!has(Slip::no_fence_after_counter)) fence_global_proxy();
    if (number == 0) store_bulk(call_.sums + first, buffer, sums_bytes);  // [store]
    if (number != 0) add_bulk(call_.sums + first, buffer, sums_bytes);    // [add]
    commit_bulk();
    if (has(Slip::bulk_reads_not_awaited)) return;
    await_bulk_reads();
    if (!has(Slip::counter_before_writes)) await_bulk_writes();
    if (!has(Slip::no_fence_before_counter)) fence_global_proxy();
    if (!has(Slip::counter_never_set)) set_counter(call_.turns + group_, number + 1);  // [pass]
  }

  const Cube& call_;
  int lane_ = thread_index() % 32;
  int group_ = thread_index() / warpgroup_size;
};

RAPT_KERNEL(cube, cube_threads, 1, Cube) { CubeThread(call).run(); }

}  // namespace rapt::subject
