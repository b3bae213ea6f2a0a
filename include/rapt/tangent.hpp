// Forward-mode derivatives of both passes. With the backward pass they give every first and second
// derivative that a scalar loss has, in memory linear in the lengths.
#pragma once

#include <optional>
#include <vector>

#include "rapt/backward.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// A direction in which the inputs move, and how the results then do.
struct Tangents {
  /// Each has the shape and the type of its input. One that is left out is zero, and costs nothing.
  std::optional<TensorView> q{};
  std::optional<TensorView> k{};
  std::optional<TensorView> v{};
  std::vector<std::optional<TensorView>> bias{};  ///< None, or one entry for each bias.
  std::optional<TensorView> sinks{};
  std::vector<std::optional<TensorView>> tables{};  ///< None, or one for each table of score_mod.

  /// attention_tangent writes these two, and attention_backward_tangent reads them.
  MutableTensorView out;  ///< Of any float type.
  MutableTensorView lse;  ///< Of the lse's type.
};

/// The Jacobian-vector product of rapt::attention, given the same inputs and options. A row that
/// sees no key gets zeros. `saved` must have statistics, and not an lse.
void attention_tangent(const TensorView& q, const TensorView& k, const TensorView& v,
                       const Saved& saved, const Tangents& tangents, const Options& options = {});

/// Writes the tangents of the gradients that rapt::attention_backward would write, while
/// `gradients.out` and `gradients.lse` stay as they are. That is a Hessian-vector product. As a
/// Hessian is symmetric, it is also the backward pass of a backward pass, or of a tangent pass.
void attention_backward_tangent(const TensorView& q, const TensorView& k, const TensorView& v,
                                const Saved& saved, const Tangents& tangents,
                                const Gradients& gradients, const Options& options = {});

/// The same two for rapt::attention_packed.
void attention_packed_tangent(const TensorView& q, const TensorView& k, const TensorView& v,
                              const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                              const Saved& saved, const Tangents& tangents,
                              const Options& options = {});
void attention_packed_backward_tangent(const TensorView& q, const TensorView& k,
                                       const TensorView& v, const TensorView& cu_seqlens_q,
                                       const TensorView& cu_seqlens_k, const Saved& saved,
                                       const Tangents& tangents, const Gradients& gradients,
                                       const Options& options = {});

}  // namespace rapt
#pragma GCC visibility pop
