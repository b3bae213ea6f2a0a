// The parameter of each kernel. The host includes this header too.
#pragma once

#include "portable/arguments.hpp"
#include "portable/checks.hpp"
#include "portable/launch.hpp"
#include "portable/splits.hpp"

namespace rapt::gpu {

inline constexpr int max_biases = 8;

enum class Health : std::int32_t {
  sound,
  padding,  ///< Packed tokens that no sequence owns. They see nothing, and are not seen.
  broken,   ///< Its indices are at fault. It reads no key, and its results are NaN.
};

/// Where a sequence's tokens lie, once that has been checked.
struct Placement {
  Index first_position;
  int query_slot;  ///< Where the first query lies along its array's tokens.
  int queries;
  int key_slot;  ///< The same for keys. In a paged cache, where its pages start along the table.
  int keys;
  Health health;
};

/// Strides are in bytes.
struct PageTable {
  const char* data;       ///< Null for a dense cache.
  Index sequence_stride;  ///< Along the first axis, which in a packed table is the only one.
  Index page_stride;
  int pool;  ///< How many pages there are.
  Divisor page_size;
};

/// How the tokens divide into sequences.
struct Batch {
  /// What `place` wrote, or null if all sequences are `alike`. With packed queries, the first and
  /// the last are padding, and one more covers every token: it is broken if any offset is.
  Placement* placements;
  Placement alike;
  int count;  ///< Of placements, without that one.
  bool has_packed_queries;
  bool has_packed_keys;
  int key_origin;  ///< The number j of each sequence's first key. Only a stretch's is not 0.

  PageTable pages;
};

/// A block mask's saved form. Nothing in it is trusted as an index.
struct Blocks {
  const std::uint32_t* starts;
  const std::uint32_t* runs;
  const std::uint64_t* patterns;
  std::uint32_t run_count;
  std::uint32_t pattern_count;
  Index rows;                ///< Of blocks. If there are several, a plane's columns follow them.
  Index lines_per_sequence;  ///< 0 if all sequences share their lines, and likewise for heads.
  Index lines_per_head;
};

/// How the blocks of a grid are numbered: by chunk of channels first, then by slot, then by KV
/// head, and last by placement unless the slots run over packed sequences.
struct Grid {
  int chunks;
  Index slots;
};

/// Where a sequence's work items and states begin. Each pair of numbers is for the narrow decoding
/// kernel and then for the wide one.
struct Grant {
  Index first_items[2];
  Index first_state;  ///< Negative if it has none. One block then takes all the splits of its rows.
};

/// How the decoding kernels share out their work.
struct Schedule {
  /// One for each placement, and one that ends the lists of items. Null if all sequences are alike,
  /// which gives each block one item.
  Grant* grants;

  /// How many items the blocks have claimed: for each decoding kernel, and then for a persistent
  /// tiled one. That one's count starts past all its items if it has no sequence.
  std::uint64_t* claims;
  static constexpr int counters = 3;

  int block_rows[2];
  int chunks[2];
  bool splits_chunks;  ///< Whether the wide kernel also takes `Splits::is_long_chunk`.

  void* states;
  Index state_count;
};

/// Turns a row's logits into weights: e^(logit - offset), times a factor. See score/exponent.hpp.
template <class Real>
struct Exponent {
  Real offset;
  Real factor;
};

/// What the backward pass needs of each row.
template <class Real>
struct alignas(16) RowTerms {
  Exponent<Real> exponent;
  Real delta;  ///< dO·O - dlse, which softmax subtracts from each dP.
  Real sink;   ///< Its share of the sink's gradient.
};

/// The rows and heads whose weights are stored.
struct Chosen {
  const int* tokens;  ///< In rising order, so that a block's rows lie close.
  const int* places;  ///< For each of those, its row of `out`.
  const int* heads;   ///< In the order of `out`.
  int row_count;
  int head_count;
};

/// For both passes, and for weights.
struct Attention : Launch {
  Batch batch;
  Grid grid;
  int kv_heads;
  Divisor group;
  int key_size;
  int value_size;

  Array q;
  Array k;
  Array v;
  Scale k_scale;
  Scale v_scale;

  Index band_left;
  Index band_right;
  Array key_mask;
  Array mask;
  Array new_token_mask;
  Blocks blocks;

  double scale;
  Number softcap;
  Number inverse_softcap;
  Array alibi;
  Array biases[max_biases];
  Array sinks;

  std::uint64_t seed;
  Array seed_array;
  std::uint32_t dropout_threshold;
  int token_scales;  ///< If the variant has any, the word at which K's Array lies, and then V's.
  Number dropout_scale;

  Chosen chosen;
  Array out;
  Array lse;
  Array statistics;
  Schedule schedule;

  Array row_terms;
  Array grad_out;
  Array grad_q;
  Array grad_k;
  Array grad_v;
  Array grad_biases[max_biases];
  std::uint32_t shared_biases;  ///< A bit for each whose elements serve several pairs.
  bool finds_exponents;         ///< Whether this launch is the first pass over ExactSums.
};

/// The tangents of an Attention's arrays. They are a tangent kernel's first arguments, so that they
/// take no room from the tables of other kernels.
struct Tangents {
  Array q;
  Array k;
  Array v;
  Array biases[max_biases];
  Array sinks;

  Array out;
  Array lse;
  Array row_terms;  ///< The tangent of a row's offset is that of its lse.
};

/// The shortest axis among arrays over queries, or over keys.
struct Reach {
  Index size;
  Index argument;  ///< An Argument.
};

struct Place : Launch {
  Batch batch;
  int query_tokens;
  int key_tokens;  ///< In a cache, the capacity of a sequence.
  Array query_offsets;
  Array key_offsets;
  Array lengths;
  Element page_type;
  int packed_pages;  ///< The entries of a packed page table, or -1 if each sequence has a row.

  Array starts;
  bool has_common_start;  ///< In `batch.alike`.

  Array integer_key_mask;
  Array scales[2];
  int kv_heads;
  Reach rows;
  Reach columns;
  Index block_positions;  ///< What a block mask covers, or -1 without one.
  Index block_keys;
};

/// For the kernels that come before and after a backward pass.
struct RowCall : Launch {
  Index entries;
  int heads;
  int tokens;
  int channels;
  bool has_lse;  ///< Whether `statistics` is an lse, which is the maximum of a row whose sum is 1.
  Array out;
  Array statistics;
  Array grad_out;
  Array grad_lse;
  Array sinks;

  Array row_terms;
  Array grad_out_copy;  ///< For tensor cores, if they cannot read `grad_out` as it is.
  Array grad_sinks;
};

/// For the kernel that comes before the tangent of a backward pass.
struct TangentRowCall : RowCall {
  Array dot_lse;
  Array dot_sinks;
  Array dot_row_terms;
};

/// A sum that does not depend on the order of its terms. It starts as zeros, and
/// cuda/device/utility/exact_sum.hpp adds to it.
struct alignas(16) ExactSum {
  /// The terms' largest exponent in the lowest 11 bits, and above them the carries out of `low`.
  std::uint64_t high;
  union {
    std::uint64_t low;
    double special;  ///< The sum of the infinities and NaNs, if there are any.
  };
};

/// For a kernel in which a thread takes an element of an array.
struct Elementwise : Launch {
  static constexpr int max_rank = 12;

  char* data;
  Element type;
  int rank;
  Index shape[max_rank];
  Index strides[max_rank];
  Index count;
};

/// Sets the array to zeros, or to row-major sums.
struct Fill : Elementwise {
  const void* sums;
  bool has_exact_sums;  ///< Whether the sums are ExactSums, and not doubles.
};

/// Copies an array of 16-bit numbers into row-major order.
struct Gather : Elementwise {
  std::uint16_t* to;
};

/// A part of a list.
struct List : Launch {
  static constexpr int capacity = 512;

  int* to;
  int count;
  int numbers[capacity];
};

struct Merge : Launch {
  int heads;
  int tokens;
  int channels;
  int parts;
  int first_part;  ///< The word at which the parts lie: an Array for out, then one for its weight.
  Array out;
  Array lse;
  Array statistics;  ///< If it is given, the parts' weights are statistics too, and otherwise lses.
};

struct Write : Launch {
  struct Side {
    Array cache;
    Array tokens;
    Scale scale;
    Array token_scales;
    int channels;
    checks::Refused refused;
    bool is_vector_copy;  ///< Whether each head's row is whole, aligned pieces of 16 bytes.
  };

  Side sides[2];
  int written_sides;
  /// If V is a part of K, and might disagree with it, the channel of K at which it begins, else -1.
  int v_in_k;
  int heads;
  Index tokens;  ///< In each batch entry.
  Index count;   ///< In all.
  Array slots;
  Index slots_per_row;
  Index capacity;

  /// Zeroed: whether the write is faulty, and then a hash set of slots with a power of two words.
  std::uint64_t* is_faulty;
  std::uint64_t set_mask;
};

/// Threads in a block of the kernels that have no tiles.
inline constexpr int place_threads = 512;
inline constexpr int simple_threads = 128;

}  // namespace rapt::gpu
