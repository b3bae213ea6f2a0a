// Stands in for src/cuda/device/utility/primitives.hpp, which gives the meaning of each name, when
// a kernel is built for the host. A last parameter that kernels never pass brings their line to the
// emulator.
#pragma once

#include <cstdint>

#include "emulator/mathematics.hpp"
#include "emulator/services.hpp"

#define RAPT_INLINE inline
#define RAPT_OUTLINE __attribute__((noinline))
#define RAPT_UNROLLED
#define RAPT_ROLLED

// NOLINTBEGIN(bugprone-macro-parentheses, misc-definitions-in-headers)
#define RAPT_KERNEL(name, threads, blocks, Call)                                               \
  static void name##_body(const Call& call);                                                   \
  extern "C" __attribute__((visibility("default"))) ::rapt::emulator::Entry name() {           \
    static_assert((blocks) >= 1);                                                              \
    return {[](const void* call) { name##_body(*static_cast<const Call*>(call)); }, (threads), \
            (blocks), sizeof(Call)};                                                           \
  }                                                                                            \
  static void name##_body([[maybe_unused]] const Call& call)
// NOLINTEND(bugprone-macro-parentheses, misc-definitions-in-headers)

namespace rapt::gpu {

// Threads

inline constexpr std::uint32_t whole_warp = 0xffffffff;

inline int thread_index() { return emulator::thread_index(); }
inline std::uint32_t block_index() { return emulator::block_index(); }
inline void sync_block(emulator::Line line = emulator::here()) { emulator::sync_block(line); }
inline void sync_warp(emulator::Line line = emulator::here()) { emulator::sync_warp(line); }

inline std::uint32_t ballot(bool vote, emulator::Line line = emulator::here()) {
  return emulator::ballot(vote, line);
}

inline bool any_lane(bool vote, emulator::Line line = emulator::here()) {
  return emulator::ballot(vote, line) != 0;
}

template <class T>
T from_lane(T value, int lane, emulator::Line line = emulator::here()) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  if constexpr (sizeof(T) == 8) {
    const auto bits = __builtin_bit_cast(std::uint64_t, value);
    return __builtin_bit_cast(T, emulator::from_lane(bits, lane, line));
  } else {
    const auto bits = __builtin_bit_cast(std::uint32_t, value);
    return __builtin_bit_cast(T, static_cast<std::uint32_t>(emulator::from_lane(bits, lane, line)));
  }
}

template <class T>
T from_lane_xor(T value, int bits, emulator::Line line = emulator::here()) {
  return from_lane(value, emulator::thread_index() ^ bits, line);
}

// Shared memory

using Shared = int;

/// With less alignment, a GPU would take several instructions over it.
template <class T>
concept OneAccess =
    (sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16) && alignof(T) == sizeof(T);

template <OneAccess T>
T load_shared(Shared from, emulator::Line line = emulator::here()) {
  T value;
  emulator::load_shared(&value, from, sizeof(T), line);
  return value;
}

template <OneAccess T>
void store_shared(Shared to, T value, emulator::Line line = emulator::here()) {
  emulator::store_shared(to, &value, sizeof(T), line);
}

inline std::uint32_t address_of(Shared place) { return emulator::first_shared_address + place; }

// Ampere and later

template <int bytes>
void copy_async(Shared to, const void* from, bool present, emulator::Line line = emulator::here()) {
  static_assert(bytes == 8 || bytes == 16);
  std::uint64_t contents[2] = {};
  if (present) {
    // ASan checks only where such a load begins, so there is one for each of its 8-byte granules.
    const auto* first = static_cast<const char*>(from);
    __builtin_memcpy(&contents[0], first, 8);
    if constexpr (bytes == 16) __builtin_memcpy(&contents[1], first + 8, 8);
  }
  emulator::copy_async(to, contents, bytes, from, line);
}

inline void commit_copies(emulator::Line line = emulator::here()) { emulator::commit_copies(line); }

template <int pending>
void await_copies(emulator::Line line = emulator::here()) {
  static_assert(pending >= 0);
  emulator::await_copies(pending, line);
}

inline void load_matrices(std::uint32_t (&to)[4], Shared row,
                          emulator::Line line = emulator::here()) {
  emulator::load_matrices(to, row, false, line);
}

inline void load_matrices_transposed(std::uint32_t (&to)[4], Shared row,
                                     emulator::Line line = emulator::here()) {
  emulator::load_matrices(to, row, true, line);
}

template <bool is_bfloat16>
void multiply_add_matrices(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                           std::uint32_t b1, emulator::Line line = emulator::here()) {
  emulator::multiply_add_matrices(c, a, std::uint64_t{b1} << 32 | b0, is_bfloat16, line);
}

template <bool is_bfloat16>
std::uint32_t pack_halves(float low, float high, emulator::Line line = emulator::here()) {
  return emulator::pack_halves(low, high, is_bfloat16, line);
}

// Ada and later

inline constexpr bool compiles_float8_conversion = true;

inline std::uint32_t widen_float8_pair(std::uint32_t bytes, int half,
                                       emulator::Line line = emulator::here()) {
  return emulator::widen_float8_pair(static_cast<std::uint16_t>(bytes >> 16 * half), line);
}

// Numbers

inline std::uint32_t multiply_add_float16_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  return emulator::multiply_add_float16_pairs(a, b, c);
}

inline std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t picks) {
  return emulator::pick_bytes(low, high, picks);
}

inline float float16_value(std::uint16_t bits) { return emulator::float16_value(bits); }
inline std::uint16_t float16_bits(float value) { return emulator::float16_bits(value); }
inline float float_of_bits(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline std::uint32_t bits_of(float value) { return __builtin_bit_cast(std::uint32_t, value); }
inline double double_of_bits(std::int64_t bits) { return __builtin_bit_cast(double, bits); }
inline std::uint64_t bits_of_double(double x) { return __builtin_bit_cast(std::uint64_t, x); }
inline float fast_exp2(float x) { return emulator::fast_exp2(x); }
inline float fast_reciprocal(float x) { return emulator::fast_reciprocal(x); }
inline int pinned(int number) { return number; }
inline int opaque_zero() { return 0; }
inline const char* settled(const char* address) { return address; }
inline std::uint32_t settled(std::uint32_t number) { return number; }

inline int lowest_bit(std::uint32_t bits, emulator::Line line = emulator::here()) {
  return emulator::lowest_bit(bits, line);
}

// Global memory. One thread runs at a time, so plain operations are atomic and in order.

inline void add_atomically(float* sum, float term) { *sum += term; }
inline void add_atomically(double* sum, double term) { *sum += term; }

inline std::uint64_t add_atomically(std::uint64_t* sum, std::uint64_t term) {
  const std::uint64_t held = *sum;
  *sum = held + term;
  return held;
}

inline void raise_atomically(std::uint64_t* word, std::uint64_t value) {
  if (*word < value) *word = value;
}

inline std::uint64_t store_if_zero(std::uint64_t* word, std::uint64_t value) {
  const std::uint64_t held = *word;
  if (held == 0) *word = value;
  return held;
}

inline void fence_for_host() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

}  // namespace rapt::gpu
