#pragma once

#include <vector>

#include "core/backward.hpp"

namespace rapt::cpu {

/// Where the biases' gradients are summed.
///
/// Usually that is the caller's arrays, and heads that share elements of them run in order. If that
/// leaves too little to run at once, and the shared gradients are small, they get replicas in the
/// workspace. Each replica serves a fixed part of the heads, and they are added up in order.
class BiasGradients {
 public:
  /// The size of the gradients that heads or sequences share.
  static Index shared_elements(const Problem& problem, const BackwardArrays& arrays);

  BiasGradients(const Problem& problem, const BackwardArrays& arrays, Index replicas);

  bool wanted() const { return !targets_.empty(); }
  bool replicated() const { return replica_bytes_ > 0; }
  std::size_t workspace_bytes() const { return replica_bytes_ * replicas_; }

  /// Each does one of `parts` independent parts of its work.
  void clear(Index part, Index parts, std::byte* workspace) const;
  void gather(Index part, Index parts, const std::byte* workspace) const;

  /// Points a sequence's gradients at one replica, if there are any.
  void redirect(SequenceGradients& gradients, const Placement& placement, Index replica,
                std::byte* workspace) const;

 private:
  struct Target {
    std::size_t bias;
    const MutableOperand* gradient;
    MutableOperand replica;  ///< Its layout, if it has replicas.
    std::size_t offset;      ///< Within each replica.
  };

  const Problem& problem_;
  Index replicas_;
  std::vector<Target> targets_;
  std::size_t replica_bytes_ = 0;
};

}  // namespace rapt::cpu
