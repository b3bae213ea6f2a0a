// The sizes of a kernel's tiles: a pure function of the head sizes, the options and the GPU.
#pragma once

#include <compare>
#include <cstdint>

#include "core/sequence.hpp"
#include "cuda/runtime/gpu.hpp"

namespace rapt::cuda {

/// What a back end runs on.
struct Target {
  Limits limits;
  bool has_tensor_cores;
};

enum class Loop : std::uint8_t {
  forward,
  decode,
  query_gradients,
  key_gradients,
  chosen_weights,
  key_weights
};

constexpr bool is_forward(Loop loop) { return loop == Loop::forward || loop == Loop::decode; }

constexpr bool owns_keys(Loop loop) {
  return loop == Loop::key_gradients || loop == Loop::key_weights;
}

/// device/layout/fragment.hpp explains the terms.
struct Tiling {
  bool has_tensor_cores = false;
  int warps = 0;
  int strips = 0;
  int tile = 0;
  /// The head sizes, padded. Without tensor cores they are 0, as a kernel serves every size.
  int key_width = 0;
  int value_width = 0;
  /// The channels that one block sums. Wider heads take several blocks, each with all the scores.
  int key_chunk = 0;
  int value_chunk = 0;
  int shared_bytes = 0;

  int block_rows() const { return warps * strips * 16; }
  int chunks(Loop loop, HeadSizes sizes) const;

  auto operator<=>(const Tiling&) const = default;
};

/// What a kernel needs registers and shared memory for, beside its head sizes.
struct Demands {
  DType sum_type;
  bool has_masks;
  bool has_score_terms;
};

/// A value size of 0 gives a kernel without values.
Tiling tiling_for(Loop loop, HeadSizes sizes, const Demands& demands, const Target& target);

}  // namespace rapt::cuda
