#pragma once

#include <span>
#include <vector>

#include "expr/graph.hpp"

namespace rapt::expr {

struct Bounds;

/// The least and greatest entries in parts of a graph's tables, which must not change meanwhile.
///
/// At first it reads the entries asked about. Once that has cost as much as summarising the table
/// would, it does so, in about half a byte for each entry. So it serves one thread at a time.
class TableExtremes {
 public:
  explicit TableExtremes(std::span<const TensorView> tables);
  explicit TableExtremes(const Graph& graph) : TableExtremes(graph.tables()) {}
  TableExtremes(TableExtremes&& other) noexcept;
  TableExtremes& operator=(TableExtremes&& other) noexcept;
  ~TableExtremes();

  /// `box` has a range for each axis, which is inside the table and not empty. The answer is exact
  /// for a box that extends along one axis, and for a square whose side is a power of two and
  /// divides its place. Otherwise it may take in nearby entries. With a NaN among the entries, the
  /// upper bound is infinity.
  Bounds within(int table, std::span<const Range> box);

 private:
  class Summary;

  std::vector<Summary> summaries_;
};

}  // namespace rapt::expr
