#include "mask/layout.hpp"

#include <map>

#include "base/text.hpp"

namespace rapt::mask {
namespace {

/// Blocks are numbered in 32 bits.
constexpr Index max_length = Index{1} << 36;
/// A line takes some 30 bytes. This many hold 1,024 planes of a million tokens.
constexpr Index max_lines = Index{1} << 25;

void check_size(std::string_view what, Index size, Index limit) {
  if (size < 0 || size > limit) {
    fail("a block mask cannot cover ", size, " ", what, ": the number must be from 0 to ", limit,
         ".");
  }
}

}  // namespace

Layout::Layout(expr::Uses uses, Index batch, Index heads, std::span<const Extent> extents)
    : uses_(uses), batch_(batch), heads_(heads) {
  check_size("sequences", batch, max_position);
  check_size("heads", heads, max_position);
  const Index planes_per_sequence = varies_with_head() ? heads : 1;
  const Index sequences_per_extent = varies_with_batch() && extents.size() == 1 ? batch : 1;

  std::map<std::array<Index, 3>, Index> first_lines;
  firsts_.reserve(extents.size());
  for (const Extent& extent : extents) {
    check_size("queries", extent.positions.size(), max_length);
    check_size("keys", extent.keys, max_length);
    Plane& plane = firsts_.emplace_back(Plane{extent, lines_});
    if (extents.size() > 1 && !varies_with_batch()) {
      const auto& [positions, keys] = extent;
      const auto [known, is_new] =
          first_lines.try_emplace({positions.begin, positions.end, keys}, lines_);
      plane.first_line = known->second;
      if (!is_new) continue;
    }
    Index lines = 0;
    if (__builtin_mul_overflow(plane.lines(), planes_per_sequence, &lines) ||
        __builtin_mul_overflow(lines, sequences_per_extent, &lines) || lines > max_lines - lines_) {
      fail("a block mask of ", batch, " sequences, ", heads, " heads, ", extent.positions.size(),
           " queries and ", extent.keys, " keys is too large: it would have more than ", max_lines,
           " rows and columns of 64 x 64 blocks. Cover fewer at a time. Sequences and heads cost "
           "nothing if the function does not use b and h.");
    }
    if (sequences_per_extent > 1) lines_per_sequence_ = lines / sequences_per_extent;
    lines_ += lines;
  }
}

expr::Region Layout::hull() const noexcept {
  expr::Region hull{{0, std::max<Index>(batch_, 1)}, {0, std::max<Index>(heads_, 1)}, {}, {}};
  for (const Plane& plane : firsts_) {
    const auto& [positions, keys] = plane.extent;
    if (positions.empty() || keys == 0) continue;
    if (hull.queries.empty()) hull.queries = positions;
    hull.queries = {std::min(hull.queries.begin, positions.begin),
                    std::max(hull.queries.end, positions.end)};
    hull.keys.end = std::max(hull.keys.end, keys);
  }
  return hull;
}

}  // namespace rapt::mask
