// What the probes' kernels and their tests agree on.
#pragma once

#include <cstdint>

#include "portable/hopper.hpp"

namespace rapt::probe {

inline constexpr int row_bytes = 2 * gpu::slab_channels;
inline constexpr int box_bytes = gpu::box_rows * row_bytes;
inline constexpr int box_words = box_bytes / 4;

/// Three boxes, and room for barriers behind them.
inline constexpr int shared_bytes = 3 * box_bytes + 128;

/// What shared memory holds before a copy, so that a byte that is not written shows.
inline constexpr std::uint32_t unwritten = 0xdeadbeef;

struct Box {
  gpu::TensorMap map;
  std::uint32_t* image;  ///< Of shared memory, afterwards.
  int channel;
  int head;
  int token;
  int entry;
};

enum class Operands : std::uint8_t { shared, transposed, registers };

/// (64 x 64) times (64 x columns), in four steps.
struct Product {
  const std::uint32_t* image;  ///< Of shared memory: a box of a, and two of b.
  const std::uint32_t* a;      ///< By rows, for the form that holds it in registers.
  float* sums;                 ///< By rows. They hold what the registers start with.
  Operands operands;
  int columns;
  bool is_bfloat16;
};

struct Image {
  std::uint32_t* image;
};

enum class Copier : std::uint8_t { boxes, bulk, threads };

inline constexpr int ring_stages = 3;
inline constexpr int ring_tiles = 11;
inline constexpr int ring_threads = gpu::warpgroup_size + gpu::warp_size;

struct Ring {
  gpu::TensorMap map;
  const std::uint32_t* tiles;
  std::uint32_t* images;  ///< Of each tile's stage, as the consumers saw it.
  Copier copier;
};

inline constexpr int turn_rounds = 5;
inline constexpr int turn_threads = 3 * gpu::warpgroup_size;

/// More than the 168 registers that each of so many threads starts with.
inline constexpr int held_words = 200;

struct Turns {
  std::uint32_t* order;  ///< The consumer that took each turn.
  std::uint32_t* held;   ///< Each is increased once in each round.
};

inline constexpr int added_numbers = gpu::warpgroup_size;

struct Additions {
  const float* terms;  ///< A row for each turn.
  float* sums;
  std::uint64_t* claims;
  std::uint32_t* turn;
};

}  // namespace rapt::probe
