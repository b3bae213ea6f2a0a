// What is fixed when a kernel is compiled. Lengths, strides and tables are no part of it.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cuda/jit/compiler.hpp"
#include "cuda/plan/tiling.hpp"
#include "rapt/dtype.hpp"

namespace rapt::cuda {

/// Each is the function of this name in src/cuda/device. With a Motion, the name ends in
/// `_tangent`.
enum class Routine : std::uint8_t {
  forward,
  decode,
  decode_wide,
  query_gradients,
  key_gradients,
  all_gradients,
  chosen_weights,
  key_weights,
  finish_query_sums,
  merge_splits,
  schedule,
  merge_parts,
  place,
  prepare_rows,
  finish_tangent_rows,
  sum_sinks,
  fill,
  gather,
  store_list,
  check_append,
  append,
  check_write,
  write
};

/// What a kernel with a tile loop is specialised for. Device code finds each as `variant::` its
/// name.
struct Features {
  DType query_type = DType::f32;
  DType key_type = DType::f32;  ///< The values have this type too.
  DType grad_out_type = DType::f32;
  DType result_type = DType::f32;         ///< Of out, dQ, dK or weights.
  DType second_result_type = DType::f32;  ///< Of dV.
  DType saved_type = DType::f32;          ///< Of the out that a tangent pass reads.
  bool is_paged = false;
  DType page_type = DType::i32;
  bool converts_float8 = false;  ///< Whether the GPU has an instruction to widen this cache.
  bool scales_keys = false;      ///< Whether K has token scales.
  bool scales_values = false;
  bool maps_queries = false;  ///< Whether TMA copies tiles of q and dO.
  bool maps_keys = false;     ///< Whether it copies k and v.

  bool has_key_mask = false;
  DType key_mask_type = DType::boolean;
  bool has_mask_array = false;
  bool has_new_token_mask = false;
  bool has_blocks = false;
  bool has_mask_function = false;
  bool mask_may_fault = false;
  bool mask_reads_tables = false;

  bool has_softcap = false;
  bool has_alibi = false;
  int biases = 0;
  std::uint32_t bias_types = 0;           ///< Four bits for each.
  std::uint32_t bias_gradient_types = 0;  ///< Four bits for each, which are 0 if it is not wanted.
  bool has_exact_sums = false;            ///< For the gradients of shared biases and of tables.
  bool has_score_function = false;
  bool score_reads_tables = false;
  bool has_dropout = false;

  std::optional<Motion> motion{};  ///< Given in the kernels of the tangent passes.

  bool has_wide_positions = false;  ///< Whether p may need more than 32 bits.

  /// The functions' sources, from jit/function_text.hpp, or null where there is no function.
  const std::string* mask_source = nullptr;
  const std::string* score_source = nullptr;
  const std::string* slope_source = nullptr;  ///< These two are an expr::Linearisation.
  const std::string* drift_source = nullptr;

  /// Whether anything but the band hides pairs before their scores are known.
  bool has_masks() const {
    return has_key_mask || has_mask_array || has_new_token_mask || has_blocks || has_mask_function;
  }

  auto operator<=>(const Features&) const = default;
};

struct Variant {
  Routine routine;
  DType sum_type = DType::f32;
  Tiling tiling{};
  Features features{};

  // These follow from the parameter, so a Queue sets them.
  int batch_axes = 0;      ///< 0 unless there are several.
  int argument_words = 0;  ///< The room for the kernel arguments whose number varies.

  Loop loop() const { return static_cast<Loop>(routine); }  ///< If it has one.

  /// Whether its parameter ends with a gpu::Hopper.
  bool is_for_hopper() const {
    return tiling.is_persistent() || routine == Routine::finish_query_sums;
  }

  int threads() const;
  int shared_bytes() const;

  auto operator<=>(const Variant&) const = default;
};

std::string_view name_of(Routine routine);

Source source_of(const Variant& variant);

}  // namespace rapt::cuda
