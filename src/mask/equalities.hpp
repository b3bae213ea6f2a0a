// Settles comparisons such as ids[p] == ids[j] where range analysis cannot. Unless the ids are in
// order, the bounds of nearly any two stretches of them overlap.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "expr/bounds.hpp"
#include "mask/matches.hpp"

namespace rapt::mask {

/// An equality's matches are found only once their lack has cost about as much as finding them
/// would, so a mask that range analysis serves well pays nothing.
class Equalities {
 public:
  /// The function must outlive it.
  explicit Equalities(const expr::Graph& function);

  /// Later regions are whole blocks of this one, which has one sequence and head.
  void begin_plane(const expr::Region& plane);

  /// Improves each node's bounds over the region.
  void tighten(const expr::Region& region, expr::TableExtremes& extremes,
               std::span<expr::Bounds> bounds) const;

  /// A block with these bounds has been evaluated, only to be found hidden or full.
  void note_waste(std::span<const expr::Bounds> bounds);

 private:
  struct Equality {
    expr::Id node;
    expr::Id of_query;
    expr::Id of_key;
    Index wasted_blocks = 0;
    std::optional<Matches> matches{};
  };

  const expr::Graph& function_;
  std::vector<Equality> equalities_;  ///< In the order of their nodes.
  expr::Region plane_{};
};

}  // namespace rapt::mask
