// A score function in the form that kernels run. They include this header, so it is plain data.
//
// A register is an array of packs, and a pack has one number for each lane of a vector. A step is
// one operation over whole registers, so finding out what to do costs little beside doing it.
#pragma once

#include <cstdint>

#include "base/index.hpp"
#include "expr/op.hpp"

namespace rapt {
struct Sequence;
}

namespace rapt::cpu {

/// What a pack holds. A bool is an integer with all its bits set or none.
enum class Lane : std::uint8_t { i32, i64, f32, f64 };

/// What a value varies with, which decides how often it is computed.
enum class Level : std::uint8_t {
  uniform,   ///< Once for a KV head.
  row,       ///< Once for a strip.
  key,       ///< Once for a tile.
  diagonal,  ///< A function of p - j: once for each diagonal of a strip and a tile.
  pair,

  // These lie in the tile loop's own memory.
  score,
  grad_out,
  answer,
};

inline constexpr int computed_levels = 5;
inline constexpr int levels = 8;

enum class Code : std::uint8_t {
  // These have no operands.
  constant,  ///< Its bits are the step's `detail`.
  batch,
  first_head,  ///< Of the KV head's group.
  head,
  query,
  key,
  distance,  ///< p - j.

  // Any lanes.
  convert,
  equal,
  less,
  less_equal,
  add,
  subtract,
  multiply,
  minimum,
  maximum,

  // Integers, or the bits of floats.
  select,
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,

  // Floats.
  divide,
  floor,
  round,
  sqrt,
  chain,

  // Float32.
  from_float16,  ///< Takes the low bits of an i32.
  round_to_float16,
  round_to_bfloat16,
  estimate,  ///< The step's `op`, to a few units in the last place. Only float32 kernels have it.

  exact,    ///< The step's `op`, a lane at a time, on i64 or f64. `detail` is its expr::Type.
  gather,   ///< The bits at an offset in table number `detail`.
  scatter,  ///< Adds its second operand to the gradient of that table, at an offset.
  check,    ///< Reports the visible pairs for which its operand is true.
};

struct Register {
  Level level;
  Lane lane;
  int number;
};

struct Step {
  Code code;
  expr::Op op;
  Register result;
  Register operands[3];
  std::int64_t detail;
};

/// Offsets count elements from `lowest`, so that none is negative.
struct TablePlace {
  const void* const* data;  ///< Read at each run, since a plan may be bound to other memory.
  int element_bytes;
  Index lowest;
  Index last_offset;
  Range sums;  ///< Its part of the gradients' sums.
};

struct Program {
  struct Stage {
    const Step* steps;
    int count;
    int registers;
  };

  Stage stages[computed_levels];
  Index group;         ///< Rows for each token: how far apart two keys' diagonals lie.
  bool is_derivative;  ///< Whether it is any other program than the function's own.
  const TablePlace* tables;
};

/// What kernels need for a problem's mask and score functions. A program is null if there is none.
struct Functions {
  Index mask_scratch_bytes;
  const Program* score;
  const Program* derivative;

  // The parts of an expr::Linearisation. Their derivatives are null too where they would be zero.
  const Program* slope;
  const Program* drift;
  const Program* slope_derivative;
  const Program* drift_derivative;

  bool derivatives_read_score;  ///< Whether any program but the first does.
};

/// expr::apply over `count` lanes of int64 or double, for what vectors cannot do.
void apply_to_lanes(expr::Op op, expr::Type type, const void* a, const void* b, void* results,
                    int count) noexcept;

/// Tells the sequence's score function that its answer for a visible pair is faulty.
void report_fault(const Sequence& s, Index head, Index token, Index key, double score) noexcept;

}  // namespace rapt::cpu
