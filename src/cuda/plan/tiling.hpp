// The sizes of a kernel's tiles: a pure function of the head sizes, the options and the GPU.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <optional>

#include "core/sequence.hpp"
#include "cuda/plan/counts.hpp"

namespace rapt::cuda {

struct KernelFamily;

/// The kernels that have a main loop.
enum class Loop : std::uint8_t {
  forward,
  decode,       ///< For up to 16 rows, with each tile's keys split among the warps.
  decode_wide,  ///< For more rows.
  query_gradients,
  key_gradients,
  all_gradients,  ///< With dQ too, in five products.
  chosen_weights,
  key_weights
};

constexpr bool is_forward(Loop loop) { return loop <= Loop::decode_wide; }
constexpr bool is_decoding(Loop loop) { return loop == Loop::decode || loop == Loop::decode_wide; }

constexpr bool owns_keys(Loop loop) {
  return loop == Loop::key_gradients || loop == Loop::all_gradients || loop == Loop::key_weights;
}

/// The part of a tiling that is tuned. device/layout/quad.hpp explains the terms.
struct TileShape {
  int warps = 0;  ///< Without those of a producer.
  int strips = 0;
  int tile = 0;  ///< The columns of one step of the main loop.

  // The rest is for kernels with a producer, and 0 for the others.
  int stages = 0;
  int registers = 0;         ///< Each consumer's. The producer has the rest.
  bool takes_turns = false;  ///< Whether the warpgroups play ping-pong.
  bool waits_late = false;   ///< Whether P·V, or dP, is still running during the softmax.

  bool is_persistent() const { return stages > 0; }

  auto operator<=>(const TileShape&) const = default;
};

struct Tiling : TileShape {
  const KernelFamily* family = nullptr;
  bool splits_columns = false;
  bool fuses_exponent = false;  ///< See device/score/exponent.hpp.
  /// The head sizes, padded. They are 0 in a family whose kernels serve every size.
  int key_width = 0;
  int value_width = 0;
  /// The channels that one block sums. Wider heads take several blocks, each with all the scores.
  int key_chunk = 0;
  int value_chunk = 0;
  bool parts_gradients = false;  ///< Whether dK and dV are two chunks, each of its whole width.
  int shared_bytes = 0;
  int resident_blocks = 2;  ///< How many should fit on a multiprocessor, which caps the registers.

  int block_rows() const { return (splits_columns ? 1 : warps) * strips * 16; }

  int chunks(Loop loop, HeadSizes sizes) const {
    if (sizes.value == 0) return 1;
    if (parts_gradients) return 2;
    const Index of_keys = is_forward(loop) ? 0 : blocks_for(sizes.key, key_chunk);
    const Index of_values =
        loop == Loop::query_gradients ? 0 : blocks_for(sizes.value, value_chunk);
    return static_cast<int>(std::max(of_keys, of_values));
  }

  auto operator<=>(const Tiling&) const = default;
};

/// Which inputs have tangents, in a kernel that runs its loop on dual numbers.
struct Motion {
  bool queries = false;
  bool keys = false;
  bool values = false;
  std::uint32_t biases = 0;  ///< A bit for each.
  bool tables = false;       ///< Whether the score function drifts.

  bool moves_logits() const { return queries || keys || biases != 0 || tables; }

  /// The tangent pass needs V only for the weights' tangents.
  bool reads_values(Loop loop) const { return !is_forward(loop) || moves_logits(); }

  auto operator<=>(const Motion&) const = default;
};

/// What a kernel needs registers and shared memory for, beside its head sizes.
struct Demands {
  DType sum_type;
  bool has_masks;
  bool has_score_terms;
  bool has_byte_cache = false;
  bool has_softcap = false;
  std::optional<Motion> motion{};

  bool is_plain() const {
    return !has_masks && !has_score_terms && !has_byte_cache && !has_softcap;
  }
};

}  // namespace rapt::cuda
