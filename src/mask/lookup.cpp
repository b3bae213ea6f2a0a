#include "mask/lookup.hpp"

#include <limits>

#include "base/float_mode.hpp"
#include "mask/grid.hpp"

namespace rapt::mask {
namespace {

constexpr std::uint32_t no_end = std::numeric_limits<std::uint32_t>::max();

/// Past this many rows of blocks, it is quicker to ask each column.
constexpr Index many_rows = 16;

/// The first run that ends after `block`. That holds even if the runs are out of order.
std::size_t search(std::span<const Run> line, Index block) {
  std::size_t low = 0;
  for (std::size_t high = line.size(); low < high;) {
    const std::size_t middle = (low + high) / 2;
    if (line[middle].end > block) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

Run run_at(std::span<const Run> line, Index block) {
  const std::size_t found = search(line, block);
  return found < line.size() ? line[found] : Run{no_end, hidden_block};
}

/// The blocks that hold these offsets, which are not negative.
Range blocks_of(Range offsets) { return {offsets.begin / block_size, blocks_in(offsets.end)}; }

/// The lines that some rows cross.
class Band {
 public:
  Band(const Grid& grid, const Rows& rows)
      : grid_(grid),
        plane_(grid.layout().plane(rows.batch, rows.heads.begin)),
        planes_(grid.layout().varies_with_head() ? rows.heads.size() : 1),
        rows_(blocks_of({rows.positions.begin - origin(), rows.positions.end - origin()})) {}

  Index origin() const { return plane_.extent.positions.begin; }
  Index keys() const { return plane_.extent.keys; }
  Range rows() const { return rows_; }

  /// The stretch's end counts columns.
  Stretch stretch_from(Index column) const {
    Index shortest = no_end;
    // For each of hidden, full and partial, how far some row keeps it up.
    std::array<Index, 3> longest{};
    for (Index plane = 0; plane < planes_; ++plane) {
      for (Index row = rows_.begin; row < rows_.end; ++row) {
        const Run run = run_at(line(plane, row), column);
        Index& reach = longest[std::min(run.content, unstored_block)];
        reach = std::max<Index>(reach, run.end);
        shortest = std::min<Index>(shortest, run.end);
      }
    }
    const Index mixed =
        std::max(longest[unstored_block], std::min(longest[hidden_block], longest[full_block]));
    if (mixed > 0) return {Visibility::partial, mixed};
    return {longest[full_block] > 0 ? Visibility::full : Visibility::hidden, shortest};
  }

  /// Widens `found` to hold the band's rows that are not hidden in this column.
  void add_rows_seeing(Index column, Range& found) const {
    for (Index plane = 0; plane < planes_; ++plane) {
      const std::span<const Run> runs = line(plane, plane_.rows() + column);
      // Neighbouring runs differ, so a hidden one is never next to another.
      const std::size_t first = search(runs, rows_.begin);
      if (first == runs.size()) continue;
      const Index begin = runs[first].content == hidden_block ? runs[first].end : rows_.begin;
      const std::size_t last = search(runs, rows_.end - 1);
      const bool ends_hidden = last == runs.size() || runs[last].content == hidden_block;
      const Index end = !ends_hidden ? rows_.end : last > 0 ? runs[last - 1].end : 0;
      const Range seeing = Range{begin, end}.within(rows_);
      if (seeing.empty()) continue;
      if (found.empty()) found = seeing;
      found = {std::min(found.begin, seeing.begin), std::max(found.end, seeing.end)};
    }
  }

 private:
  std::span<const Run> line(Index plane, Index number) const {
    return grid_.line(plane_.first_line + plane * plane_.lines() + number);
  }

  const Grid& grid_;
  Plane plane_;
  Index planes_;
  Range rows_;
};

/// Calls `use(n, word)` for the rows `wanted`, counted from the first, of one block.
template <class Use>
void read_block(const Grid& grid, Content content, const Block& block, Range wanted,
                std::byte* scratch, const Use& use) {
  const Word* words = nullptr;
  if (const Pattern* pattern = grid.pattern(content)) {
    words = pattern->data() + wanted.begin;
  } else if (content == unstored_block && grid.evaluator() != nullptr) {
    // The answer must be the one that the builder got, though kernels flush subnormals.
    const FloatMode mode(Subnormals::keep);
    Block part = block;
    part.positions = {block.positions.begin + wanted.begin, block.positions.begin + wanted.end};
    words = grid.evaluator()->evaluate(part, {}, scratch).seen;
  }
  if (words != nullptr) {
    for (Index n = 0; n < wanted.size(); ++n) use(n, words[n]);
  } else {
    for (Index n = 0; n < wanted.size(); ++n) use(n, all_bits_if(content == full_block));
  }
}

}  // namespace

Stretch stretch_from(const Grid& grid, const Rows& rows, Index key) noexcept {
  const Band band(grid, rows);
  if (key >= band.keys()) return {Visibility::hidden, std::max(max_position, key + 1)};
  const Stretch stretch = band.stretch_from(key / block_size);
  return {stretch.visibility, std::min(stretch.end * block_size, band.keys())};
}

Index count_keys(const Grid& grid, const Rows& rows, Range keys) noexcept {
  const Band band(grid, rows);
  keys = keys.within({0, band.keys()});
  const Range columns = blocks_of(keys);
  Index count = 0;
  for (Index column = columns.begin; column < columns.end;) {
    Stretch stretch{Visibility::partial, column + 1};
    if (band.rows().size() > many_rows) {
      Range seeing{};
      band.add_rows_seeing(column, seeing);
      if (seeing.empty()) stretch.visibility = Visibility::hidden;
    } else {
      stretch = band.stretch_from(column);
    }
    if (stretch.visibility != Visibility::hidden) {
      count += Range{column * block_size, stretch.end * block_size}.within(keys).size();
    }
    column = stretch.end;
  }
  return count;
}

Range positions_around(const Grid& grid, const Rows& rows, Range keys) noexcept {
  const Band band(grid, rows);
  Range found{};
  if (band.rows().size() == 1) {
    if (count_keys(grid, rows, keys) > 0) found = band.rows();
  } else {
    const Range columns = blocks_of(keys.within({0, band.keys()}));
    for (Index column = columns.begin; column < columns.end; ++column) {
      band.add_rows_seeing(column, found);
    }
  }
  return Range{band.origin() + found.begin * block_size, band.origin() + found.end * block_size}
      .within(rows.positions);
}

bool varies_with_head(const Grid& grid) noexcept { return grid.layout().varies_with_head(); }

std::size_t scratch_bytes(const Grid& grid) noexcept {
  return grid.evaluator() != nullptr ? grid.evaluator()->scratch_bytes() : 0;
}

void read_rows(const Grid& grid, Index batch, Index head, Range positions, Index first_key,
               std::uint64_t* seen, std::byte* scratch) noexcept {
  const Plane plane = grid.layout().plane(batch, head);
  const Index origin = plane.extent.positions.begin;
  const Index column = first_key / block_size;
  const Index shift = first_key % block_size;
  const Word covered = first_bits(plane.extent.keys - first_key);

  // The rows lie in one or two rows of blocks, and the keys in one or two columns.
  for (Index position = positions.begin; position < positions.end;) {
    const Index row = (position - origin) / block_size;
    const Index top = origin + row * block_size;
    const Range wanted{position - top, std::min(positions.end - top, block_size)};
    const std::span<const Run> line = grid.line(plane.first_line + row);
    const auto read = [&](Index at, const auto& use) {
      const Block block{batch, head, {top, top + block_size}, at * block_size};
      const Content content = at < plane.columns() ? run_at(line, at).content : hidden_block;
      read_block(grid, content, block, wanted, scratch, use);
    };
    read(column, [=](Index n, Word word) { seen[n] = (word >> shift) & covered; });
    if (shift != 0) {
      read(column + 1,
           [=](Index n, Word word) { seen[n] |= (word << (block_size - shift)) & covered; });
    }
    position += wanted.size();
    seen += wanted.size();
  }
}

}  // namespace rapt::mask
