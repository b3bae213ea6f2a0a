// The boundary between portable code and code built for one instruction set. Only plain data
// crosses it.
#pragma once

#include <cstddef>

#include "core/sequence.hpp"
#include "cpu/function/program.hpp"
#include "mask/lookup.hpp"

namespace rapt::cpu {

/// Tiles start at multiples of this in every sequence, and strips at multiples of their own size.
/// So a row's sums have one order, however the work is scheduled.
inline constexpr int tile_keys = 64;

/// What a planner needs to know of an instruction set.
struct KernelShape {
  int lanes;
  int strip_rows;
  int real_bytes;
  int few_rows = 8;
  int most_streamed_rows = few_rows;

  /// Whether `rows` of a KV head stream its keys, in place of copying tiles. More than a few do so
  /// if the keys are many, and summing across lanes costs less than the copy and the idle lanes.
  [[gnu::always_inline]] bool streams(const Sequence& s, Index rows) const {
    if (rows <= few_rows) return true;
    if (rows > most_streamed_rows || s.keys < Index{4} * tile_keys) return false;
    const Index channels = s.sizes.key + s.sizes.value;
    // Each group of rows decodes float8 anew, which takes half as long again.
    const Index per_row = (channels / lanes + 4) * (s.k.dtype == DType::f8_e4m3 ? 3 : 2) / 2;
    return rows * per_row < ((rows + lanes - 1) / lanes + 1) * channels;
  }
  [[gnu::always_inline]] bool streams(const Sequence& s) const { return streams(s, s.rows()); }
};

/// The limits on the KV heads that stream through each tile together.
inline constexpr int most_heads_together = 16;
inline constexpr int most_rows_together = 64;

/// The same rows of some KV heads, against some keys. Both begin at a whole strip or tile.
struct Block {
  Range kv_heads;
  Range rows;
  Range keys;
  Index together = 1;  ///< How many heads take turns at each tile. It changes no bit.
};

/// Some rows of a KV head against some of its keys, cut at strips and tiles. A row visits its cells
/// from the first key to the last, and a key from the last row to the first. The cells at those
/// ends clear and store the sums.
struct Cell {
  Index kv_head;
  Range rows;
  Range keys;
  Range summed_rows;      ///< This range holds `rows`, and begins at a whole strip.
  std::byte* query_sums;  ///< dQ of `summed_rows`.
  std::byte* key_sums;    ///< dK and dV of all the head's keys.
  double* table_sums;     ///< The gradients of the score function's tables, or null.
};

/// Chosen rows of a KV head: each of `tokens` through each of `heads`.
struct RowList {
  const Index* tokens;  ///< Null if the rows are all those of the head.
  const Index* heads;
  Index head_count;

  [[gnu::always_inline]] explicit operator bool() const { return tokens != nullptr; }

  /// The list's tokens must never fall.
  [[gnu::always_inline]] Range tokens_of(Range rows) const {
    return {tokens[rows.begin / head_count], tokens[(rows.end - 1) / head_count] + 1};
  }
};

/// The statistics come first, since both other goals need them.
enum class WeightsGoal : std::uint8_t { statistics, weights, key_sums };

/// What to make of one KV head's scores for some keys, which begin at a whole tile.
struct WeightsTask {
  WeightsGoal goal;
  Index kv_head;
  Index all_rows;
  RowList chosen;  ///< The chosen tokens never fall.

  /// For each strip and then each split of the keys: a strip of maxima, and one of sums.
  std::byte* statistics;
  Index splits;
  Index split;
  Range keys;

  MutableSlice out;
  RowList places;    ///< Where the chosen rows lie in `out`.
  double* key_sums;  ///< The totals of `keys`, which are added to.
};

/// One token of K or V, with all its heads, and its slot in a cache.
struct TokenWrite {
  Slice from;
  MutableSlice to;
  Index heads;
  int channels;
  const double* head_scales;  ///< Null for 1.
  MutableSlice token_scales;  ///< If present, the scales are found, and stored here.
};

/// Some tokens of some query heads, as a block mask knows them.
[[gnu::always_inline]] inline mask::Rows mask_rows(const Sequence& s, Range heads, Range tokens) {
  return {.batch = s.number,
          .heads = heads,
          .positions = {s.first_position + tokens.begin, s.first_position + tokens.end}};
}

/// Rows are those of a KV head: see Sequence::tokens_of.
struct Kernels {
  KernelShape shape;

  std::size_t (*forward_scratch_bytes)(HeadSizes sizes, const Functions& functions,
                                       Index most_rows);
  void (*forward)(const Sequence& sequence, const Functions& functions, const Block& block,
                  const SequenceOutputs& outputs, std::byte* scratch);

  void (*merge)(const Parts& parts, Range heads, Range tokens, int channels,
                const SequenceOutputs& outputs);

  std::size_t (*weights_scratch_bytes)(HeadSizes sizes, const Functions& functions,
                                       Index most_rows);
  void (*weights)(const Sequence& sequence, const Functions& functions, const WeightsTask& task,
                  Range rows, std::byte* scratch);

  std::size_t (*query_sum_bytes)(HeadSizes sizes, Index rows);
  std::size_t (*key_sum_bytes)(HeadSizes sizes, Index keys);
  std::size_t (*backward_scratch_bytes)(HeadSizes sizes, const Functions& functions,
                                        Index most_rows);
  void (*backward)(const Sequence& sequence, const Functions& functions,
                   const SequenceGradients& gradients, const Cell& cell, std::byte* scratch);

  std::size_t (*tangent_scratch_bytes)(HeadSizes sizes, const Functions& functions,
                                       Index most_rows);
  void (*tangent)(const Sequence& sequence, const Functions& functions, const Block& block,
                  const SequenceTangents& tangents, std::byte* scratch);

  std::size_t (*backward_tangent_scratch_bytes)(HeadSizes sizes, const Functions& functions,
                                                Index most_rows);
  void (*backward_tangent)(const Sequence& sequence, const Functions& functions,
                           const SequenceGradients& gradients, const SequenceTangents& tangents,
                           const Cell& cell, std::byte* scratch);

  /// The largest magnitude in a token, which is NaN if a number is.
  double (*largest_in)(const Slice& token, Index heads, int channels);
  void (*write)(const TokenWrite& write);

  double (*burn_flops)(Index steps);
  bool (*read_memory)(const std::byte* memory, std::size_t bytes, int streams);
};

// Each is defined only where the compiler targets its kind of processor.
// clang-format off
namespace generic   { extern const Kernels kernels; }
namespace generic64 { extern const Kernels kernels; }
namespace avx2      { extern const Kernels kernels; }
namespace avx2_64   { extern const Kernels kernels; }
namespace avx512    { extern const Kernels kernels; }
namespace avx512_64 { extern const Kernels kernels; }
namespace neon      { extern const Kernels kernels; }

// These kernels take q, k, v and out in bfloat16. Both need AVX512-BF16, and the second AMX too.
namespace avx512    { extern const Kernels paired_kernels; }
namespace avx512    { extern const Kernels amx_kernels; }
// clang-format on

}  // namespace rapt::cpu
