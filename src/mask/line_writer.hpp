// Collects a mask's lines and patterns as the survey finds them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "mask/block.hpp"
#include "mask/layout.hpp"

namespace rapt::mask {

struct OwnedLines {
  std::vector<std::uint32_t> starts{0};
  std::vector<Run> runs;
  std::vector<Pattern> patterns;
  bool some_unstored = false;
  Index evaluated_blocks = 0;  ///< How many blocks range analysis left undecided.

  Lines view() const noexcept { return {starts, runs, patterns, some_unstored}; }
};

/// Adds blocks up to `end` to a line, which never has equal runs side by side.
inline void extend(std::vector<Run>& line, Index end, Content content) {
  if (line.empty() || line.back().content != content) line.push_back({0, content});
  line.back().end = static_cast<std::uint32_t>(end);
}

/// Takes the rows of each plane, and derives its columns from them.
class LineWriter {
 public:
  Index lines() const noexcept { return static_cast<Index>(lines_.starts.size()) - 1; }
  std::size_t run_bytes() const noexcept { return lines_.runs.size() * sizeof(Run); }

  void begin_plane(const Plane& plane);
  /// The row's runs reach the plane's last column. Throws ArgumentError once there are too many in
  /// all.
  void add_row(std::span<const Run> row);
  std::span<const Run> last_row() const noexcept { return last_row_; }
  void end_plane();

  /// The result has no patterns yet.
  OwnedLines take() && noexcept { return std::move(lines_); }

 private:
  /// A run that has ended in a column.
  struct Ending {
    std::uint32_t column;
    Run run;
  };

  /// Notes the columns in which `row` is of another kind than the last row.
  void end_column_runs(std::span<const Run> row);

  OwnedLines lines_;
  Plane plane_{};
  std::uint32_t rows_ = 0;
  std::vector<Run> last_row_;
  std::vector<Ending> endings_;
};

/// The patterns of partial blocks, each once, in the order in which they were met.
class PatternCache {
 public:
  explicit PatternCache(std::size_t bytes) noexcept : capacity_(bytes / sizeof(Pattern)) {}

  /// Gives `unstored_block` for a new pattern once the cache is full.
  Content add(const Pattern& pattern);

  std::vector<Pattern> take() && noexcept { return std::move(patterns_); }

 private:
  struct Slot {
    std::uint32_t hash = 0;
    Content content = hidden_block;  ///< `hidden_block` marks a free slot.
  };

  void grow();

  std::size_t capacity_;
  std::vector<Pattern> patterns_;
  std::vector<Slot> slots_;  ///< Open addressing: a power of two, and at most half in use.
};

}  // namespace rapt::mask
