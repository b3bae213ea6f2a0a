// What can be wrong with the indices in a call's arrays. base/faults.hpp puts it into words.
#pragma once

#include <cstdint>

#include "portable/types.hpp"

namespace rapt {

/// Each comment lists a Finding's values.
enum class FaultKind : std::int32_t {
  query_offset,     ///< index, offset, the offset before, tokens
  key_offset,       ///< index, offset, the offset before, tokens
  length,           ///< sequence, length, capacity
  page,             ///< sequence, index, page, length, pages
  page_count,       ///< the entries of a packed table, the pages that the lengths reach
  start,            ///< q_start
  key_mask,         ///< value
  scale,            ///< 0 for K or 1 for V, head
  too_few_rows,     ///< argument, its size, sequence, queries
  too_few_columns,  ///< argument, its size, sequence, keys
  uncovered,        ///< sequence, first position, queries, keys
  mask_function,    ///< b, h, p, j, whether it reads tables
  score_function,   ///< b, h, p, j, whether it reads tables
  slot,             ///< token, slot, slots
  slot_twice,       ///< token, slot, the later token or -1 if that is not known
  v_differs,        ///< token, the first channel of K that is V, the channels of V
  scales_differ,
  not_finite,  ///< 0 for K or 1 for V, token, head, channel
  too_large,   ///< 0 for K or 1 for V, token, head, channel
  filled,      ///< sequence, cache_seqlens, capacity, new tokens
  cache_row,   ///< sequence, cache_batch_idx, rows
  padding,     ///< sequence, cache_leftpad, length
  angles,      ///< the rows of rotary_cos, the last position
};

struct Finding {
  FaultKind kind;
  Index values[5] = {};
  double number = 0;  ///< The scale, or the element that cannot be stored.
};

namespace gpu {

/// Names an array in a fault. Each of several biases has a number, from the last of these on.
enum class Argument : std::int32_t { key_mask, mask, new_token_mask, bias, first_of_biases };

}  // namespace gpu
}  // namespace rapt
