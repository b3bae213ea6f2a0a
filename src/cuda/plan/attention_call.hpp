// What all the passes share: a problem as the kernels' variant, and as their parameter.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/problem.hpp"
#include "core/tangent.hpp"
#include "cuda/jit/function_plan.hpp"
#include "cuda/plan/family.hpp"
#include "cuda/plan/queue.hpp"
#include "portable/calls.hpp"

namespace rapt::cuda {

/// Why no kernel can count this problem's tokens, heads or pages, if none can.
std::optional<std::string> size_refusal(const Problem& problem);

/// The kernel of a tile loop with these features, and the tiling that suits them.
Variant tiled_variant(Loop loop, Features features, DType sum_type, HeadSizes sizes,
                      const Target& target);

/// A call for weights ignores what stands in for v.
enum class Values : std::uint8_t { used, ignored };

/// A call refers to its problem, and reads the addresses there each time that it is used.
class AttentionCall {
 public:
  /// With `tangents`, to which it refers too, its kernels are those of the tangent passes.
  AttentionCall(const Problem& problem, const Target& target, Values values = Values::used,
                const TangentArrays* tangents = nullptr);

  const Problem& problem() const { return problem_; }
  const Target& target() const { return target_; }
  HeadSizes sizes() const { return sizes_; }  ///< Values that are ignored have no channels.

  bool has_sparse_mask() const { return mask_ || problem_.device_metadata->block_mask; }

  /// Of one KV head, in one sequence or in all that are packed.
  Index rows() const {
    return problem_.q.tensor.empty() ? 0 : problem_.batch.query_tokens * problem_.heads.group();
  }

  /// The types of the results are the caller's to set. `wanted_tables` is for a backward pass.
  Variant variant(Loop loop, const std::vector<bool>* wanted_tables = nullptr) const;

  /// Queues the check of the indices, if there are any, and returns all of the parameter that the
  /// passes have in common. `arguments` is empty. `table_sums` is as FunctionPlan takes it.
  gpu::Attention begin(Queue& queue, Arguments& arguments,
                       std::span<void* const> table_sums = {}) const;

  /// After `begin`, for a tangent pass. It queues a copy of any tangent that the family cannot read
  /// as it lies. The result is the caller's to finish, and to set among the arguments.
  gpu::Tangents describe_tangents(Queue& queue, Arguments& arguments) const;

  /// Sets the grid for blocks that own `block_rows` rows each, and returns their number.
  Index grid_over_rows(gpu::Attention& call, int block_rows, int chunks) const;

  /// Lays out a grid whose blocks own keys.
  Index grid_over_keys(gpu::Attention& call, int block_rows, int chunks) const;

  /// Lays out a grid of `slots` pieces for each KV head. The pieces are those of all sequences if
  /// `is_packed`.
  static Index grid(gpu::Attention& call, bool is_packed, Index slots, int chunks);

 private:
  void add_motion(Features& features, const std::vector<bool>* wanted_tables) const;

  const Problem& problem_;
  const TangentArrays* tangents_;
  Target target_;
  HeadSizes sizes_;
  bool has_wide_positions_;
  std::optional<expr::Graph> mask_;  ///< With its tables on the GPU.
  std::shared_ptr<const std::vector<Index>> mask_numbers_;
  std::optional<FunctionPlan> mask_plan_;
  std::optional<FunctionPlan> score_plan_;

  /// A part of the score function's expr::Linearisation.
  struct Derived {
    const expr::Graph* graph;
    FunctionPlan plan;
  };
  std::optional<Derived> slope_;
  std::optional<Derived> drift_;
};

}  // namespace rapt::cuda
