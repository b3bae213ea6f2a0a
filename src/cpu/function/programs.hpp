#pragma once

#include <forward_list>
#include <memory>
#include <span>
#include <vector>

#include "core/tangent.hpp"
#include "cpu/function/lower.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// Owns what a job's `Functions` point to.
class Programs {
 public:
  /// Serves a forward pass.
  Programs(const Problem& problem, KernelShape shape, RowOrder order = RowOrder::regular);
  /// Serves a tangent pass.
  Programs(const Problem& problem, KernelShape shape, const TangentArrays& tangents);
  /// Serves a backward pass or, with `tangents`, its tangent. `sums` has each table's part of the
  /// gradients' sums, which is empty if its gradient is not wanted.
  Programs(const Problem& problem, KernelShape shape, std::span<const Range> sums,
           const TangentArrays* tangents);

  Programs(const Programs&) = delete;
  Programs& operator=(const Programs&) = delete;
  ~Programs() = default;

  const Functions& functions() const { return functions_; }

 private:
  struct Owned {
    std::shared_ptr<const Listing> listing;
    Program program{};
  };

  /// Adds the score function's own program, with the places of any tangents of its tables.
  void start(const Problem& problem, KernelShape shape, RowOrder order,
             const TangentArrays* tangents);

  /// Adds the program of `graph` or, if `wanted` tells which tables have gradients, of its
  /// derivative.
  const Program* add(const expr::Graph& graph, const std::vector<bool>* wanted = nullptr);

  Setting setting_{};
  std::vector<TablePlace> tables_;
  std::forward_list<Owned> owned_;
  Functions functions_{};
};

}  // namespace rapt::cpu
