// One sequence of a problem, as every kernel sees it, whatever the layout and the storage.
//
// Objects built for different instruction sets include this header, and must share no code. So it
// holds plain data, and its few functions are always inlined.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/index.hpp"
#include "portable/dropout.hpp"
#include "rapt/dtype.hpp"

namespace rapt {

namespace mask {
class Grid;
}
struct ScoreMod;

inline constexpr int max_head_size = 1024;
inline constexpr int max_biases = 8;

struct Heads {
  Index query;
  Index kv;

  /// How many query heads share one KV head. It is never 0, so it is safe to divide by.
  [[gnu::always_inline]] Index group() const { return kv < 1 || query <= kv ? 1 : query / kv; }
};

/// Channels in a query or key, and in a value or output.
struct HeadSizes {
  int key;
  int value;
};

/// `causal` and `window` together: the query at position p sees key j if -left <= j - p <= right.
struct Band {
  static constexpr Index open = 4 * max_position;

  Index left;
  Index right;
};

/// A sequence's part of an array, indexed [head][row][column]. Rows are tokens. Columns are
/// channels, or the keys of a mask or bias. Strides are in bytes, and 0 along a broadcast axis.
template <class Byte>
struct BasicSlice {
  Byte* data;  ///< Null if the array is absent.
  DType dtype;
  Index head_stride;
  Index row_stride;
  Index column_stride;

  [[gnu::always_inline]] explicit operator bool() const { return data != nullptr; }

  [[gnu::always_inline]] Byte* at(Index head, Index row = 0, Index column = 0) const {
    return data + (head * head_stride + row * row_stride + column * column_stride);
  }
};

using Slice = BasicSlice<const std::byte>;
using MutableSlice = BasicSlice<std::byte>;

[[gnu::always_inline]] inline Slice as_constant(const MutableSlice& slice) {
  return {slice.data, slice.dtype, slice.head_stride, slice.row_stride, slice.column_stride};
}

/// A row for each key. In a paged cache the slice's rows are the slots of page 0, so use `key` to
/// find one.
struct PagedSlice : Slice {
  const Index* pages = nullptr;  ///< The sequence's own, all in range. Null if keys lie in a row.
  Index page_size = 0;
  Index page_stride = 0;

  [[gnu::always_inline]] const std::byte* key(Index head, Index j, Index column = 0) const {
    if (pages == nullptr) return at(head, j, column);
    return at(head, j % page_size, column) + pages[j / page_size] * page_stride;
  }
};

/// K or V. Its stored numbers are multiplied by whichever of the two scales it has.
struct KeySlice : PagedSlice {
  Slice scale{};              ///< One for each KV head.
  PagedSlice token_scales{};  ///< One float32 for each key and KV head.
};

struct Sequence {
  Heads heads;
  HeadSizes sizes;
  Index queries;
  Index keys;

  /// The global numbers that the definition speaks of: b, and p and j of the first query and key.
  Index number;
  Index first_position;
  Index first_key;
  bool lacks_keys;  ///< Others lie elsewhere, and the backward pass gets the state over them all.

  Slice q;
  KeySlice k;
  KeySlice v;

  Band band;
  Slice key_mask;
  Slice mask;
  Slice new_token_mask;      ///< This mask covers only the last `queries` keys.
  const mask::Grid* blocks;  ///< A block mask, or the one built from a mask function, or null.

  double scale;
  double softcap;  ///< 0 for none.
  Slice alibi;
  Slice biases[max_biases];
  int bias_count;
  const ScoreMod* score_mod;  ///< Null for none.
  Slice sinks;
  Dropout dropout;

  /// The key that is level with query `i`, so that p - j is diagonal(i) - key. It need not exist.
  [[gnu::always_inline]] Index diagonal(Index i) const { return first_position - first_key + i; }

  /// The rows of a KV head are numbered token · group + (the query head's place in its group).
  [[gnu::always_inline]] Index rows() const {
    return heads.query == 0 ? 0 : queries * heads.group();
  }

  [[gnu::always_inline]] Range tokens_of(Range rows) const {
    return {rows.begin / heads.group(), (rows.end + heads.group() - 1) / heads.group()};
  }

  /// The keys that the band shows to at least one of these queries.
  [[gnu::always_inline]] Range keys_in_band(Range tokens) const {
    return Range{diagonal(tokens.begin) - band.left, diagonal(tokens.end) + band.right}.within(
        {0, keys});
  }
};

/// Where one sequence's forward pass goes.
struct SequenceOutputs {
  MutableSlice out;
  MutableSlice lse;
  MutableSlice statistics;  ///< Two columns: the maximum and the sum.
};

/// A result over some of the keys. Its rows weigh sum · e^max; without `sum`, `max` is their lse.
struct State {
  Slice out;
  Slice max;
  Slice sum;
};

/// States over disjoint keys: a list, or with a stride, one that recurs that many bytes apart.
struct Parts {
  const State* states;
  Index count;
  Index stride;

  [[gnu::always_inline]] State operator[](Index n) const {
    if (stride == 0) return states[n];
    State state = *states;
    state.out.data += n * stride;
    state.max.data += n * stride;
    state.sum.data += n * stride;
    return state;
  }
};

/// What one sequence's backward pass reads and writes. Gradients that nobody wants are absent.
struct SequenceGradients {
  Slice out;
  Slice statistics;
  bool has_lse;  ///< Whether `statistics` is an lse, which is the maximum of a row whose sum is 1.
  Slice grad_out;
  Slice grad_lse;

  MutableSlice grad_q;
  MutableSlice grad_k;
  MutableSlice grad_v;
  MutableSlice grad_biases[max_biases];  ///< Added to, as other sequences may share them.
  MutableSlice sink_terms;               ///< Each row's share of its sink's gradient.
};

/// What one sequence's tangent pass reads and writes. An input's tangent is absent if it is zero.
struct SequenceTangents {
  Slice out;
  Slice statistics;

  Slice dot_q;
  KeySlice dot_k;
  KeySlice dot_v;
  Slice dot_biases[max_biases];
  Slice dot_sinks;

  MutableSlice dot_out;
  MutableSlice dot_lse;
};

}  // namespace rapt
