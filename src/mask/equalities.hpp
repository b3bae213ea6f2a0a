// Settles comparisons such as ids[p] == ids[j] where range analysis cannot. Unless the ids are in
// order, the bounds of nearly any two stretches of them overlap.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "expr/bounds.hpp"

namespace rapt::mask {

/// Where a number that varies with the query equals one that varies with the key. Finding that
/// takes time and memory in step with the plane's sides, whatever the numbers are.
class Matches {
 public:
  /// Runs of equal numbers are counted in 32 bits.
  static constexpr Index most_tokens = Index{1} << 31;

  /// The node `of_query` does not use the key, nor `of_key` the query. `plane` has one sequence
  /// and head, and its keys start at a block.
  Matches(const expr::Graph& function, expr::Id of_query, expr::Id of_key,
          const expr::Region& plane);

  /// Takes whole blocks of the plane. The answer is exact, except that faulty values and NaN may
  /// match.
  bool any_in(Range positions, Range keys) const;

 private:
  /// Stands for one of the numbers that the queries have.
  using Label = std::uint32_t;

  struct Row {
    std::uint32_t end;  ///< Of its labels, which begin where those of the row above end.
    Range columns;      ///< Every match lies within them.
  };

  std::span<const Label> labels_of(Index row) const;
  std::span<const std::uint32_t> columns_of(Label label) const;

  Index first_position_;
  std::vector<Row> rows_;
  std::vector<Label> labels_;           ///< One for each run of equal numbers in each row.
  std::vector<std::uint32_t> starts_;   ///< Each label's first column, and then their number.
  std::vector<std::uint32_t> columns_;  ///< Those that hold each label's number, in rising order.
};

/// An equality's matches are found only once their lack has cost about as much as finding them
/// would, so a mask that range analysis serves well pays nothing.
class Equalities {
 public:
  /// The function must outlive this object.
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
