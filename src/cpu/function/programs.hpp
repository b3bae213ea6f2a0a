#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/problem.hpp"
#include "cpu/function/lower.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// Owns what a job's `Functions` point to.
class Programs {
 public:
  /// Serves a forward pass.
  Programs(const Problem& problem, KernelShape shape, RowOrder order = RowOrder::regular);
  /// Serves a backward pass. `sums` has each table's part of the gradients' sums, which is empty if
  /// its gradient is not wanted.
  Programs(const Problem& problem, KernelShape shape, std::span<const Range> sums);

  Programs(const Programs&) = delete;
  Programs& operator=(const Programs&) = delete;
  ~Programs() = default;

  const Functions& functions() const { return functions_; }

 private:
  struct Owned {
    std::shared_ptr<const Listing> listing;
    Program program{};
  };

  const Program* keep(Owned& owned, std::shared_ptr<const Listing> listing, Index group) const;

  std::vector<TablePlace> tables_;
  Owned score_;
  Owned derivative_;
  Functions functions_{};
};

}  // namespace rapt::cpu
