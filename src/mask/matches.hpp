// Where a number that varies with the query is equal to one that varies with the key.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "expr/bounds.hpp"

namespace rapt::mask {

/// It takes time and memory in step with the plane's sides, whatever the numbers are.
class Matches {
 public:
  /// Runs of equal numbers are counted in 32 bits.
  static constexpr Index most_tokens = Index{1} << 31;

  /// The node `of_query` does not use the key, nor `of_key` the query. `plane` has one sequence
  /// and head, and its keys start at a block.
  Matches(const expr::Graph& function, expr::Id of_query, expr::Id of_key,
          const expr::Region& plane);

  /// For whole blocks of the plane. It is exact, except that faulty values and NaN may match.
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

}  // namespace rapt::mask
