// What a block mask covers, and where the lines of each sequence and head are kept.
#pragma once

#include <span>
#include <vector>

#include "expr/bounds.hpp"
#include "mask/block.hpp"
#include "mask/build.hpp"

namespace rapt::mask {

/// The blocks of one sequence and head. They start at its first position, and the last row and
/// column may be ragged. Its lines are its rows, and then its columns.
struct Plane {
  Extent extent;
  Index first_line;

  Index rows() const noexcept { return blocks_in(extent.positions.size()); }
  Index columns() const noexcept { return blocks_in(extent.keys); }
  /// A single row answers for its columns, which keeps a decoding step's mask small.
  bool has_columns() const noexcept { return rows() > 1; }
  Index lines() const noexcept { return rows() + (has_columns() ? columns() : 0); }
};

/// Sequences and heads that the function cannot tell apart share a plane.
class Layout {
 public:
  /// Takes one extent for all sequences, or one each. Throws ArgumentError for sizes that are
  /// negative or too large.
  Layout(expr::Uses uses, Index batch, Index heads, std::span<const Extent> extents);

  Index batch() const noexcept { return batch_; }
  Index heads() const noexcept { return heads_; }
  bool varies_with_batch() const noexcept { return (uses_ & expr::uses_batch) != 0; }
  bool varies_with_head() const noexcept { return (uses_ & expr::uses_head) != 0; }
  bool has_one_extent() const noexcept { return firsts_.size() == 1; }
  /// Whether the sequences differ, by their number or by their extent.
  bool tells_sequences_apart() const noexcept { return varies_with_batch() || !has_one_extent(); }

  Index lines() const noexcept { return lines_; }

  /// Holds every pair that is covered. Its queries or keys are empty if there are none.
  expr::Region hull() const noexcept;

  Plane plane(Index batch, Index head) const noexcept {
    Plane plane = firsts_[has_one_extent() ? 0 : batch];
    plane.first_line += batch * lines_per_sequence_;
    if (varies_with_head()) plane.first_line += head * plane.lines();
    return plane;
  }

 private:
  expr::Uses uses_;
  Index batch_;
  Index heads_;
  std::vector<Plane> firsts_;     ///< The first head's plane, for each extent.
  Index lines_per_sequence_ = 0;  ///< Where sequences share an extent and nothing else.
  Index lines_ = 0;
};

}  // namespace rapt::mask
