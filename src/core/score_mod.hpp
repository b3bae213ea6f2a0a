#pragma once

#include <mutex>
#include <optional>

#include "expr/evaluate.hpp"
#include "expr/graph.hpp"

namespace rapt {

/// A problem's score function, and the faults that kernels meet in it.
struct ScoreMod {
  /// The graph's score and answer have the problem's sum type. Rebinding changes where its tables
  /// lie, so kernels look their addresses up each time that they run.
  expr::Graph graph;

  /// Notes a visible pair whose answer is faulty. Any thread may call it, and of all such pairs
  /// the first in the order (b, h, p, j) is kept.
  void report(const expr::Point& point) const noexcept;

  /// Returns the pair that was kept, if there is one, and forgets it.
  std::optional<expr::Point> take_fault() const noexcept;

  /// Throws for the pair that was kept, if there is one, and forgets it.
  void raise_fault() const;

 private:
  mutable std::mutex mutex_;
  mutable std::optional<expr::Point> fault_;
};

}  // namespace rapt
