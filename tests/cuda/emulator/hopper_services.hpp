// What a Hopper kernel calls in the emulator, beyond services.hpp. This too holds only
// declarations.
#pragma once

#include <cstdint>

#include "emulator/services.hpp"

#pragma GCC visibility push(default)

namespace rapt::emulator {

/// One thread's operands of a wgmma.
struct Product {
  std::uint64_t a;
  const std::uint32_t* registers_of_a;  ///< Null if `a` describes it.
  std::uint64_t b;
  float* sums[2];  ///< The second is null unless b has 128 columns.
  bool is_bfloat16;
  bool is_transposed;
  bool adds;
};

void change_registers(int count, bool grows, Line line) noexcept;
void arrive_named(int barrier, int threads, bool waits, Line line) noexcept;

void init_barrier(int barrier, int arrivals, Line line) noexcept;
void arrive(int barrier, Line line) noexcept;
void expect_bytes(int barrier, int bytes, Line line) noexcept;
void arrive_after_copies(int barrier, Line line) noexcept;
void await_phase(int barrier, int parity, Line line) noexcept;

void await_counter(const std::uint32_t* counter, std::uint32_t value, Line line) noexcept;
void set_counter(std::uint32_t* counter, std::uint32_t value, Line line) noexcept;
void fence_shared_proxy(Line line) noexcept;
void fence_global_proxy(Line line) noexcept;

void load_box(int to, const void* map, const int (&corner)[4], int barrier, Line line) noexcept;
void load_bulk(int to, const void* from, int bytes, int barrier, Line line) noexcept;
void store_bulk(float* to, int from, int bytes, bool adds, Line line) noexcept;
void commit_bulk(Line line) noexcept;
void await_bulk_reads(Line line) noexcept;
void await_bulk_writes(Line line) noexcept;
void store_matrices(int row, const std::uint32_t* from, Line line) noexcept;

void fence_products(Line line) noexcept;
void start_product(const Product& product, Line line) noexcept;
void commit_products(Line line) noexcept;
void await_products(int pending, Line line) noexcept;

}  // namespace rapt::emulator

#pragma GCC visibility pop
