#include "mask/kinds.hpp"

#include <bit>
#include <vector>

#include "mask/lookup.hpp"
#include "mask/poller.hpp"

namespace rapt::mask {
namespace {

/// One row of the wanted blocks, which are called cells here, and what each has been found to hold.
class CellRow {
 public:
  CellRow(const Grid& grid, Index batch, Index head, Index keys_per_cell)
      : grid_(grid),
        batch_(batch),
        head_(head),
        keys_(grid.layout().plane(batch, head).extent.keys),
        width_(keys_per_cell),
        found_(blocks_in(keys_, width_)),
        scratch_(scratch_bytes(grid)) {}

  /// Takes in some positions of one row of the grid's blocks.
  void add(Range positions) {
    const Rows rows{batch_, {head_, head_ + 1}, positions};
    for (Index key = 0; key < keys_;) {
      poller_.count();
      if (found_[key / width_] == both) {
        key = end_of_cell_at(key);
        continue;
      }
      const Stretch stretch = stretch_from(grid_, rows, key);
      if (stretch.visibility == Visibility::partial) {
        key = add_partial(positions, key);
        continue;
      }
      const std::uint8_t found = stretch.visibility == Visibility::full ? seen : unseen;
      const Index end = blocks_in(stretch.end, width_);
      for (Index cell = key / width_; cell < end; ++cell) found_[cell] |= found;
      key = stretch.end;
    }
  }

  /// Appends the row, and starts afresh.
  void finish(std::vector<BlockKind>& kinds) {
    poller_.count(1 + std::ssize(found_) / 1024);
    kinds.resize(kinds.size() + found_.size());
    auto next = kinds.end() - std::ssize(found_);
    for (std::uint8_t& found : found_) {
      *next++ = found == both   ? BlockKind::partial
                : found == seen ? BlockKind::full
                                : BlockKind::hidden;
      found = 0;
    }
  }

 private:
  static constexpr std::uint8_t seen = 1;
  static constexpr std::uint8_t unseen = 2;
  static constexpr std::uint8_t both = seen | unseen;

  Index end_of_cell_at(Index key) const {
    const Index begin = key - key % width_;
    return begin + std::min(width_, keys_ - begin);
  }

  /// Up to 64 keys from `first`. Returns the next.
  Index add_partial(Range positions, Index first) {
    Pattern words;
    read_rows(grid_, batch_, head_, positions, first, words.data(), scratch_.data());
    Word some = 0;
    Word all = ~Word{0};
    for (const Word word : std::span(words).first(positions.size())) {
      some |= word;
      all &= word;
    }
    const Index end = std::min(first - first % block_size + block_size, keys_);
    for (Index key = first; key < end; key = end_of_cell_at(key)) {
      const Word cell =
          first_bits(std::min(end_of_cell_at(key), end) - first) & ~first_bits(key - first);
      found_[key / width_] |= ((some & cell) != 0 ? seen : 0) | ((~all & cell) != 0 ? unseen : 0);
    }
    return end;
  }

  const Grid& grid_;
  Index batch_;
  Index head_;
  Index keys_;
  Index width_;
  std::vector<std::uint8_t> found_;
  std::vector<std::byte> scratch_;
  Poller poller_;
};

}  // namespace

void find_kinds(const Grid& grid, Index batch, Index head, Index queries, Index keys,
                std::vector<BlockKind>& kinds) {
  const Range positions = grid.layout().plane(batch, head).extent.positions;
  CellRow row(grid, batch, head, keys);
  for (Index done = 0; done < positions.size(); row.finish(kinds)) {
    for (const Index end = done + std::min(queries, positions.size() - done); done < end;) {
      const Index first = done;
      done = std::min(end, done - done % block_size + block_size);
      row.add({positions.begin + first, positions.begin + done});
    }
  }
}

std::string draw(const Grid& grid, Index batch, Index head, int cells) {
  const auto [positions, keys] = grid.layout().plane(batch, head).extent;
  const Index least = blocks_in(std::max(positions.size(), keys), cells);
  const auto side = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(least)));
  const Index columns = blocks_in(keys, side);
  std::vector<BlockKind> kinds;
  find_kinds(grid, batch, head, side, side, kinds);

  std::string picture;
  for (std::size_t first = 0; first < kinds.size(); first += columns) {
    if (first > 0) picture += '\n';
    for (const BlockKind kind : std::span(kinds).subspan(first, columns)) {
      picture += kind == BlockKind::full ? "██" : kind == BlockKind::partial ? "░░" : "· ";
    }
  }
  return picture;
}

}  // namespace rapt::mask
