// The places at which a thread stops, and what it brings to them.
#pragma once

#include <array>
#include <cstdint>

#include "emulator/hopper_services.hpp"
#include "emulator/matrices.hpp"

namespace rapt::emulator {

/// They are in the order of how many threads they take: one, a warp, a warpgroup, and any number.
enum class Operation : std::uint8_t {
  await_phase,
  await_counter,

  sync_warp,
  ballot,
  from_lane,
  load_matrices,
  load_matrices_transposed,
  store_matrices,
  multiply_float16,
  multiply_bfloat16,

  shrink_registers,
  grow_registers,
  fence_products,
  start_product,
  commit_products,
  await_products,

  arrive_named,
  sync_named,
  sync_block,
  exit,
};

inline bool is_of_one_lane(Operation operation) { return operation < Operation::sync_warp; }

inline bool is_of_warpgroup(Operation operation) {
  return operation >= Operation::shrink_registers && operation <= Operation::await_products;
}

inline const char* name_of(Operation operation) {
  switch (operation) {
    case Operation::await_phase: return "await_phase";
    case Operation::await_counter: return "await_counter";
    case Operation::sync_warp: return "sync_warp";
    case Operation::ballot: return "ballot";
    case Operation::from_lane: return "from_lane";
    case Operation::load_matrices: return "load_matrices";
    case Operation::load_matrices_transposed: return "load_matrices_transposed";
    case Operation::store_matrices: return "store_matrices";
    case Operation::multiply_float16:
    case Operation::multiply_bfloat16: return "multiply_add_matrices";
    case Operation::shrink_registers: return "shrink_registers";
    case Operation::grow_registers: return "grow_registers";
    case Operation::fence_products: return "fence_products";
    case Operation::start_product: return "start_product";
    case Operation::commit_products: return "commit_products";
    case Operation::await_products: return "await_products";
    case Operation::arrive_named: return "arrive_named";
    case Operation::sync_named: return "sync_named";
    case Operation::sync_block: return "sync_block";
    default: return "exit";
  }
}

/// What the lanes of a warp bring to an operation of that warp, and take from it.
struct Operands {
  std::array<std::uint64_t, warp_size> offered;
  std::array<int, warp_size> places;  ///< A lane to read from, or a row in shared memory.
  std::array<Fragments, warp_size> fragments;
  std::array<std::uint32_t*, warp_size> destinations;
  std::array<std::uint64_t, warp_size> received;
};

/// What a thread brings to any other operation.
struct Request {
  int barrier = 0;
  std::int64_t count = 0;  ///< Of threads, registers or groups; or the parity or value awaited.
  const std::uint32_t* counter = nullptr;
  const Product* product = nullptr;
};

}  // namespace rapt::emulator
