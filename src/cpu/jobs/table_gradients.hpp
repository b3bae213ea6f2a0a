#pragma once

#include <span>
#include <vector>

#include "core/backward.hpp"

namespace rapt::cpu {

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

  /// Each does one of `parts` independent parts of its work.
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
