// What a kernel that was built for the host calls in the emulator. Every variant includes this, so
// it holds declarations only.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)

namespace rapt::emulator {

/// As a default argument, `here()` is the line of the call.
struct Line {
  const char* file;
  int number;
};

constexpr Line here(const char* file = __builtin_FILE(), int number = __builtin_LINE()) {
  return {file, number};
}

/// A module exports a function that returns this, under its kernel's name.
struct Entry {
  void (*body)(const void* parameter);
  int max_threads;
  int blocks;  ///< How many its launch bounds would fit on a multiprocessor.
  int parameter_bytes;
};

/// Where an H100 puts a block's dynamic shared memory.
inline constexpr int first_shared_address = 1024;

int thread_index() noexcept;
std::uint32_t block_index() noexcept;
void sync_block(Line line) noexcept;
void sync_warp(Line line) noexcept;
std::uint32_t ballot(bool vote, Line line) noexcept;
std::uint64_t from_lane(std::uint64_t bits, int lane, Line line) noexcept;

void load_shared(void* to, int from, int bytes, Line line) noexcept;
void store_shared(int to, const void* from, int bytes, Line line) noexcept;

/// The caller has read `source` into the 16 bytes of `contents`, where the sanitizers see it.
void copy_async(int to, const void* contents, int bytes, const void* source, Line line) noexcept;
void commit_copies(Line line) noexcept;
void await_copies(int pending, Line line) noexcept;

void load_matrices(std::uint32_t* to, int row, bool transposed, Line line) noexcept;
void multiply_add_matrices(float* c, const std::uint32_t* a, std::uint64_t b, bool is_bfloat16,
                           Line line) noexcept;
std::uint32_t pack_halves(float low, float high, bool is_bfloat16, Line line) noexcept;
std::uint32_t widen_float8_pair(std::uint16_t bytes, Line line) noexcept;

std::uint32_t multiply_add_float16_pairs(std::uint32_t a, std::uint32_t b,
                                         std::uint32_t c) noexcept;
std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t picks) noexcept;
float float16_value(std::uint16_t bits) noexcept;
std::uint16_t float16_bits(float value) noexcept;
float fast_exp2(float x) noexcept;
float fast_reciprocal(float x) noexcept;
int lowest_bit(std::uint32_t bits, Line line) noexcept;

}  // namespace rapt::emulator

#pragma GCC visibility pop
