#pragma once

#include <optional>
#include <vector>

#include "rapt/options.hpp"
#include "rapt/tensor.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// What the forward pass wrote. It has one form on every back end, but run both passes on the same
/// one: the scores are recomputed, and large ones must round as they did for the saved maximum.
struct Saved {
  TensorView out;
  TensorView statistics;  ///< See Options::statistics.
  /// If it is given, it takes the place of `statistics`. It and `out` may then cover more keys than
  /// the call has, and an infinite lse marks an empty row. Its rounding is an error in the weights.
  std::optional<TensorView> lse{};
};

/// Gradients, each with the shape of the array that it is named for, and of any float type.
struct Gradients {
  /// Given.
  TensorView out;
  std::optional<TensorView> lse{};

  /// Wanted. Each is overwritten whole, and those left out are not computed.
  std::optional<MutableTensorView> q{};
  std::optional<MutableTensorView> k{};
  std::optional<MutableTensorView> v{};
  /// None, or one entry for each bias. A bias that broadcasts has its gradient summed in place,
  /// which needs float32, or float64 for float64 inputs.
  std::vector<std::optional<MutableTensorView>> bias{};
  std::optional<MutableTensorView> sinks{};
  /// None, or one entry for each of the score function's tables(). Only float tables have one.
  std::vector<std::optional<MutableTensorView>> tables{};

  /// Asks for the same bits at each run in the gradients of broadcast biases and of tables. On a
  /// GPU that costs a second pass of one kernel, and 16 bytes of workspace for each of their
  /// elements. All other gradients, and all on the CPU, are deterministic without it.
  bool deterministic = false;
};

/// The backward pass of rapt::attention, given the same inputs and options. It recomputes the
/// scores and the dropout, so it too needs memory only linear in the lengths. It writes neither
/// `options.lse` nor `options.statistics`.
void attention_backward(const TensorView& q, const TensorView& k, const TensorView& v,
                        const Saved& saved, const Gradients& gradients,
                        const Options& options = {});

/// The backward pass of rapt::attention_packed. Tokens that no sequence owns get zeros.
void attention_packed_backward(const TensorView& q, const TensorView& k, const TensorView& v,
                               const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                               const Saved& saved, const Gradients& gradients,
                               const Options& options = {});

}  // namespace rapt
#pragma GCC visibility pop
