// What every kernel's parameter is made of. The host includes this header too, so both sides have
// one layout.
#pragma once

#include <cstdint>

namespace rapt::gpu {

using Index = std::int64_t;

inline constexpr int warp_size = 32;

/// No count of sequences, heads, rows or keys is larger, so sums of a few of them fit in an int.
inline constexpr int max_count = 1 << 29;

/// As rapt::DType, whose header needs the standard library.
enum class Element : std::int32_t {
  boolean,
  i8,
  i16,
  i32,
  i64,
  u8,
  u16,
  u32,
  u64,
  f16,
  bf16,
  f32,
  f64,
  f8_e4m3
};

/// Indexed [entry][head][row][column]. Strides are in bytes, and 0 along a broadcast axis.
struct Array {
  char* data;  ///< Null if the array is absent or empty.
  Index entry_stride;
  Index head_stride;
  Index row_stride;
  Index column_stride;
  Element type;
  int batch_strides;  ///< With several batch axes, the word at which their strides begin.
};

/// What the stored numbers of K or V are multiplied by: `common`, and each head's if it has one.
struct Scale {
  double common;
  Array of_heads;
};

/// In both precisions, so that a kernel reads either straight from its parameter.
struct Number {
  double wide;
  float narrow;
};

/// Divides numbers from 0 up to 2^31 by a multiplication.
struct Divisor {
  int value;
  std::uint32_t multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    int shift = 31;
    while ((Index{1} << (shift - 31)) < value) ++shift;
    return {value, static_cast<std::uint32_t>(((Index{1} << shift) + value - 1) / value), shift};
  }

  constexpr int quotient(int n) const {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(n)} * multiplier >> shift);
  }
};

/// What a kernel found, with the meaning of Fault::values.
enum class FaultKind : std::int32_t {
  query_offset,     ///< index, offset, the offset before, tokens
  key_offset,       ///< Likewise.
  length,           ///< sequence, length, capacity
  page,             ///< sequence, index, page, length, pages
  start,            ///< q_start
  key_mask,         ///< value
  scale,            ///< 0 for K or 1 for V, head, the bits of a float32
  too_few_rows,     ///< argument, its size, sequence, queries
  too_few_columns,  ///< argument, its size, sequence, keys
  uncovered,        ///< sequence, first position, queries, keys
  mask_function,    ///< b, h, p, j, whether it reads tables
  score_function,   ///< Likewise.
  slot,             ///< token, slot, slots
  slot_twice,       ///< token, slot
  v_differs,        ///< token
  scales_differ,
};

/// Names an array in a fault. Each of several biases has a number, from the last of these on.
enum class Argument : std::int32_t { key_mask, mask, new_token_mask, bias, first_of_biases };

/// The public function that queued a kernel.
enum class EntryPoint : std::int32_t {
  attention,
  attention_packed,
  attention_cached,
  attention_backward,
  attention_packed_backward,
  weights,
  key_weights,
  write_cache
};

/// It lies in host memory, so that the host can look at it without waiting.
struct Fault {
  std::uint64_t is_claimed;
  std::uint64_t is_ready;
  Index call;
  EntryPoint entry_point;
  FaultKind kind;
  Index values[5];
};

/// The start of every kernel's parameter.
struct Launch {
  Index first_block;  ///< A grid holds fewer than 2^31 blocks, so more take several launches.
  Index batch_sizes;  ///< With several batch axes, the word at which their sizes begin.

  EntryPoint entry_point;
  Index call;
  Fault* fault;
};

/// The end of every kernel's parameter: lists whose lengths vary, such as a function's tables.
template <class Fixed, int count>
struct WithWords : Fixed {
  Index words[count];
};

}  // namespace rapt::gpu
