// Stands in for src/cuda/device/sm90/primitives.hpp, which gives the meaning of each name, when a
// kernel is built for the host.
#pragma once

#include "cuda/device/utility/primitives.hpp"
#include "emulator/hopper_services.hpp"
#include "portable/hopper.hpp"

#define RAPT_LINE emulator::Line line = emulator::here()

namespace rapt::gpu {

// Warpgroups

template <int count>
concept RegisterCount = count >= 24 && count <= 256 && count % 8 == 0;

template <int count>
void shrink_registers(RAPT_LINE) {
  static_assert(RegisterCount<count>);
  emulator::change_registers(count, false, line);
}

template <int count>
void grow_registers(RAPT_LINE) {
  static_assert(RegisterCount<count>);
  emulator::change_registers(count, true, line);
}

/// No kernel may count on the first lane.
inline bool elected(RAPT_LINE) {
  emulator::ballot(true, line);
  return emulator::thread_index() % 32 == 5;
}

// Named barriers

inline void sync_named(int barrier, int count, RAPT_LINE) {
  emulator::arrive_named(barrier, count, true, line);
}

inline void arrive_named(int barrier, int count, RAPT_LINE) {
  emulator::arrive_named(barrier, count, false, line);
}

// mbarriers

inline void init_barrier(Shared barrier, int arrivals, RAPT_LINE) {
  emulator::init_barrier(barrier, arrivals, line);
}

inline void arrive(Shared barrier, RAPT_LINE) { emulator::arrive(barrier, line); }

inline void expect_bytes(Shared barrier, int bytes, RAPT_LINE) {
  emulator::expect_bytes(barrier, bytes, line);
}

inline void arrive_expecting(Shared barrier, int bytes, RAPT_LINE) {
  emulator::expect_bytes(barrier, bytes, line);
  emulator::arrive(barrier, line);
}

inline void arrive_after_copies(Shared barrier, RAPT_LINE) {
  emulator::arrive_after_copies(barrier, line);
}

inline void await_phase(Shared barrier, int parity, RAPT_LINE) {
  emulator::await_phase(barrier, parity, line);
}

// Counters

inline void await_counter(const std::uint32_t* counter, std::uint32_t value, RAPT_LINE) {
  emulator::await_counter(counter, value, line);
}

inline void set_counter(std::uint32_t* counter, std::uint32_t value, RAPT_LINE) {
  emulator::set_counter(counter, value, line);
}

// Proxy fences

inline void fence_shared_proxy(RAPT_LINE) { emulator::fence_shared_proxy(line); }
inline void fence_global_proxy(RAPT_LINE) { emulator::fence_global_proxy(line); }

// TMA

inline void load_box(Shared to, const TensorMap& map, int channel, int head, int token, int entry,
                     Shared barrier, RAPT_LINE) {
  emulator::load_box(to, &map, {channel, head, token, entry}, barrier, line);
}

inline void load_bulk(Shared to, const void* from, int bytes, Shared barrier, RAPT_LINE) {
  emulator::load_bulk(to, from, bytes, barrier, line);
}

inline void store_bulk(float* to, Shared from, int bytes, RAPT_LINE) {
  emulator::store_bulk(to, from, bytes, false, line);
}

inline void add_bulk(float* to, Shared from, int bytes, RAPT_LINE) {
  emulator::store_bulk(to, from, bytes, true, line);
}

inline void commit_bulk(RAPT_LINE) { emulator::commit_bulk(line); }
inline void await_bulk_reads(RAPT_LINE) { emulator::await_bulk_reads(line); }
inline void await_bulk_writes(RAPT_LINE) { emulator::await_bulk_writes(line); }

inline void store_matrices(Shared row, const std::uint32_t (&from)[4], RAPT_LINE) {
  emulator::store_matrices(row, from, line);
}

// wgmma

using Descriptor = std::uint64_t;
using Sums = float (*)[4];

inline void fence_products(RAPT_LINE) { emulator::fence_products(line); }
inline void commit_products(RAPT_LINE) { emulator::commit_products(line); }

template <int pending>
void await_products(RAPT_LINE) {
  static_assert(pending >= 0);
  emulator::await_products(pending, line);
}

inline void pin(float& /*x*/) {}
inline void pin(std::uint32_t& /*x*/) {}

template <bool is_bfloat16, bool is_transposed, bool adds>
void start_product(Descriptor a, Descriptor b, Sums low, RAPT_LINE) {
  emulator::start_product({a, nullptr, b, {*low, nullptr}, is_bfloat16, is_transposed, adds}, line);
}

template <bool is_bfloat16, bool is_transposed, bool adds>
void start_product(Descriptor a, Descriptor b, Sums low, Sums high, RAPT_LINE) {
  emulator::start_product({a, nullptr, b, {*low, *high}, is_bfloat16, is_transposed, adds}, line);
}

template <bool is_bfloat16>
void start_product(const std::uint32_t (&a)[4], Descriptor b, Sums low, RAPT_LINE) {
  emulator::start_product({0, a, b, {*low, nullptr}, is_bfloat16, true, true}, line);
}

template <bool is_bfloat16>
void start_product(const std::uint32_t (&a)[4], Descriptor b, Sums low, Sums high, RAPT_LINE) {
  emulator::start_product({0, a, b, {*low, *high}, is_bfloat16, true, true}, line);
}

}  // namespace rapt::gpu

#undef RAPT_LINE
