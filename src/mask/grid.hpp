// A block mask as lookups see it.
#pragma once

#include <optional>

#include "mask/block.hpp"
#include "mask/evaluator.hpp"
#include "mask/layout.hpp"

namespace rapt::mask {

/// The lines and the function's tables belong to whoever made the grid. They may come from outside
/// unchecked, so nothing in them is trusted as an index.
class Grid {
 public:
  /// The function is needed only if some blocks are unstored.
  Grid(Layout layout, const Lines& lines, const expr::Graph& function)
      : layout_(std::move(layout)), lines_(lines) {
    const expr::Region hull = layout_.hull();
    if (!lines.some_unstored || hull.queries.empty()) return;
    evaluator_.emplace(expr::NormalForm(function, hull, nullptr, expr::Faults::ignored));
  }

  const Layout& layout() const noexcept { return layout_; }
  const Lines& lines() const noexcept { return lines_; }
  const Evaluator* evaluator() const noexcept { return evaluator_ ? &*evaluator_ : nullptr; }

  std::span<const Run> line(Index number) const noexcept {
    const std::size_t end = std::min<std::size_t>(lines_.starts[number + 1], lines_.runs.size());
    const std::size_t begin = std::min<std::size_t>(lines_.starts[number], end);
    return lines_.runs.subspan(begin, end - begin);
  }

  /// Null unless the content names a stored pattern.
  const Pattern* pattern(Content content) const noexcept {
    const bool stored =
        content >= first_pattern && content - first_pattern < lines_.patterns.size();
    return stored ? &lines_.patterns[content - first_pattern] : nullptr;
  }

 private:
  Layout layout_;
  Lines lines_;
  std::optional<Evaluator> evaluator_;
};

}  // namespace rapt::mask
