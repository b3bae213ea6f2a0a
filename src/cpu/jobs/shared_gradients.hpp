// The gradients that several heads or sequences may add to: those of biases and of tables.
#pragma once

#include <span>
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

  /// Clearing and gathering are each cut into `parts` independent parts.
  void clear(Index part, Index parts, std::byte* workspace) const;
  void gather(Index part, Index parts, const std::byte* workspace) const;

  /// Points a sequence's gradients at one replica, if there are any.
  void redirect(SequenceGradients& gradients, const Placement& placement, Index replica,
                std::byte* workspace) const;

 private:
  struct Target {
    std::size_t bias;
    const MutableOperand* gradient;
    MutableOperand replica;  ///< The layout of a replica, if there are any.
    std::size_t offset;      ///< Within each replica.
  };

  const Problem& problem_;
  Index replicas_;
  std::vector<Target> targets_;
  std::size_t replica_bytes_ = 0;
};

/// Where the gradients of a score function's tables are summed: in the workspace, in float64, since
/// millions of pairs may add to one entry. Heads share the sums and replicas as in BiasGradients.
class TableGradients {
 public:
  /// Which units may add to the same entries.
  static Sharing sharing(const Problem& problem, const BackwardArrays& arrays);

  /// The entries of all the gradients that are wanted.
  static Index elements(const BackwardArrays& arrays);

  TableGradients(const BackwardArrays& arrays, Index replicas);

  bool wanted() const { return elements_ > 0; }
  std::size_t workspace_bytes() const { return replica_bytes_ * replicas_; }

  /// Each table's part of a replica.
  std::span<const Range> parts() const { return parts_; }

  /// Null if no gradient is wanted.
  double* sums(Index replica, std::byte* workspace) const;

  /// Clearing and gathering are each cut into `parts` independent parts.
  void clear(Index part, Index parts, std::byte* workspace) const;
  void gather(Index part, Index parts, std::byte* workspace) const;

 private:
  const BackwardArrays& arrays_;
  Index replicas_;
  Index elements_ = 0;
  std::size_t replica_bytes_;
  std::vector<Range> parts_;
};

}  // namespace rapt::cpu
