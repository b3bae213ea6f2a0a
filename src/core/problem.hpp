#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/operand.hpp"
#include "core/score_mod.hpp"
#include "core/sequence.hpp"
#include "rapt/options.hpp"
#include "rapt/plan.hpp"

namespace rapt {

/// Where a sequence's tokens lie in q, k and v.
struct Placement {
  Index entry;  ///< The batch entry, or for packed sequences the sequence's number.
  Range queries;
  Range keys;
  bool padding;  ///< Packed tokens that no sequence owns. They see nothing, and are not seen.

  bool has_pairs() const { return !padding && !queries.empty() && !keys.empty(); }
};

/// Where sequences' keys lie in a cache. These are copies, so what was checked cannot change.
struct CachedKeys {
  std::vector<Index> lengths;
  std::vector<Index> pages{};        ///< The pages that the lengths reach, in order.
  std::vector<Index> first_pages{};  ///< Where each sequence's begin. Empty for a dense cache.

  bool paged() const { return !first_pages.empty(); }
};

/// How the tokens divide into sequences.
struct Batch {
  Dims shape;  ///< The batch axes; for packed sequences, their number.
  Index query_tokens = 0;
  Index key_tokens = 0;              ///< In a cache, those of the longest sequence.
  std::vector<Index> query_offsets;  ///< Empty unless the sequences are packed.
  std::vector<Index> key_offsets;    ///< Empty unless the keys are packed and not cached.
  std::optional<CachedKeys> cached;
  /// On a GPU no offset or length is read: `key_tokens` is a cache's capacity, "longest" is only a
  /// bound, and there are no placements. See DeviceMetadata.
  bool has_device_offsets = false;

  bool packed() const { return has_device_offsets || !query_offsets.empty(); }
  /// Whether sequences may differ in length.
  bool ragged() const { return packed() || cached; }
  Index entries() const;
  Index longest_query() const;
  Index longest_key() const;

  /// The sequences and then, if they are packed, the padding before and after them.
  Index placements() const { return entries() + (packed() ? 2 : 0); }
  Placement placement(Index index) const;
};

/// What hides keys.
struct Masking {
  Band band{Band::open, Band::open};
  std::optional<Index> common_start;  ///< q_start, if it is one number.
  std::vector<Index> starts;          ///< q_start, if each sequence has its own.
  Operand key_mask;
  Operand mask;
  Operand new_token_mask;
  std::shared_ptr<const mask::Grid> blocks;  ///< The grid covers every sequence and position.
  Operand saved_blocks;  ///< The bytes of a BlockMask, which may be the caller's.

  /// The position of a sequence's first query.
  Index first_position(const Placement& placement) const;
};

inline constexpr std::string_view table_name = "a table of score_mod";

/// What makes a logit of q·k.
struct Scoring {
  double scale = 1;
  double softcap = 0;
  Operand alibi;
  std::vector<Operand> biases;
  std::shared_ptr<ScoreMod> score_mod;
  Operand sinks;

  /// The score function's, if there is one.
  std::span<const TensorView> tables() const;
};

/// What the host leaves to a GPU's kernels, since to read it would stall the stream. Types and
/// shapes have been checked, but no value.
struct DeviceMetadata {
  Operand query_offsets;
  Operand key_offsets;
  Operand lengths;
  Operand page_table;
  Operand starts;
  Operand k_scale;
  Operand v_scale;
  Operand seed;
  std::optional<Function> mask_function;
  std::optional<BlockMask> block_mask;
};

/// An option that is one array, which kernels read and a plan may be pointed at anew.
struct ArrayOption {
  std::string_view name;
  Slice Sequence::* slice;
  std::optional<TensorView> Arrays::* rebound;
};

/// Calls visit(option, operand) for each such option of a Problem, given or not. Slicing, rebinding
/// and the checks for overlap all follow from this list.
[[gnu::always_inline]] inline void for_each_array_option(auto& problem, const auto& visit) {
  visit({"key_mask", &Sequence::key_mask, &Arrays::key_mask}, problem.masking.key_mask);
  visit({"mask", &Sequence::mask, &Arrays::mask}, problem.masking.mask);
  visit({"new_token_mask", &Sequence::new_token_mask, &Arrays::new_token_mask},
        problem.masking.new_token_mask);
  visit({"alibi", &Sequence::alibi, &Arrays::alibi}, problem.scoring.alibi);
  visit({"sinks", &Sequence::sinks, &Arrays::sinks}, problem.scoring.sinks);
}

/// A valid attention problem: everything that decides the result, and nothing about how to get it.
struct Problem {
  Batch batch;
  Heads heads{};
  HeadSizes sizes{};
  Operand q;
  Operand k;
  Operand v;
  std::vector<double> k_scales{};  ///< One for each KV head of a cache, or none.
  std::vector<double> v_scales{};
  Operand k_token_scales{};  ///< In their place, one for each of the cache's slots and heads.
  Operand v_token_scales{};
  Masking masking{};
  Scoring scoring{};
  Dropout dropout{.seed = 0, .threshold = 0, .scale = 1};
  Stream stream{};
  std::shared_ptr<DeviceMetadata> device_metadata{};  ///< Null on the CPU.
  /// Given if k and v are only a stretch of each sequence's keys: the number j of the first. Arrays
  /// over keys cover the stretch alone. The forward pass then gives a state, which is to be merged
  /// and rounded to q's type, and the backward pass is given the merged one.
  std::optional<Index> first_key{};

  Device device() const { return q.tensor.device; }

  /// The type of sums and of lse.
  DType sum_type() const { return q.tensor.dtype == DType::f64 ? DType::f64 : DType::f32; }

  Dims out_shape() const;
  Dims lse_shape() const;
  Dims statistics_shape() const;

  Sequence sequence(const Placement& placement) const;

  /// False only if the band and the block mask hide every key from every query.
  bool may_see_keys() const;

  /// Throws if kernels have met a fault of the score function since it was last forgotten.
  void raise_fault() const;
  void forget_fault() const noexcept;

  /// Calls `visit` with each array that a kernel reads.
  template <class Visit>
  void for_each_input(const Visit& visit) const {
    for (const Operand* input :
         {&q, &k, &v, &k_token_scales, &v_token_scales, &masking.saved_blocks}) {
      if (*input) visit(*input);
    }
    for_each_array_option(*this, [&](const ArrayOption& /*option*/, const Operand& array) {
      if (array) visit(array);
    });
    for (const Operand& bias : scoring.biases) visit(bias);
    for (const TensorView& table : scoring.tables()) visit({table_name, table, {}});
    if (!device_metadata) return;
    for (const Operand* input :
         {&device_metadata->query_offsets, &device_metadata->key_offsets, &device_metadata->lengths,
          &device_metadata->page_table, &device_metadata->starts, &device_metadata->k_scale,
          &device_metadata->v_scale, &device_metadata->seed}) {
      if (*input) visit(*input);
    }
    if (!device_metadata->mask_function) return;
    for (const TensorView& table : device_metadata->mask_function->tables()) {
      visit({"a table of mask", table, {}});
    }
  }
};

/// Where a problem's forward pass goes.
struct Outputs {
  MutableOperand out;
  MutableOperand lse;
  MutableOperand statistics;

  SequenceOutputs sequence(const Batch& batch, const Placement& placement) const;
};

}  // namespace rapt
