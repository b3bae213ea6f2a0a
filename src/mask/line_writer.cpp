#include "mask/line_writer.hpp"

#include <utility>

#include "base/text.hpp"
#include "mask/hash.hpp"

namespace rapt::mask {
namespace {

/// So many runs take 1 GiB.
constexpr std::size_t max_runs = std::size_t{1} << 27;

}  // namespace

void LineWriter::begin_plane(const Plane& plane) {
  plane_ = plane;
  rows_ = 0;
  endings_.clear();
}

void LineWriter::add_row(std::span<const Run> row) {
  if (rows_ > 0) end_column_runs(row);
  ++rows_;
  last_row_.assign(row.begin(), row.end());
  if (!row.empty() && row.back().content == hidden_block) row = row.first(row.size() - 1);
  if (lines_.runs.size() + endings_.size() + row.size() > max_runs) {
    fail("the mask changes between hidden, partial and full blocks more than ", max_runs,
         " times, which is too many to store. Cover fewer sequences, heads or tokens at a time.");
  }
  for (const Run& run : row) lines_.some_unstored |= run.content == unstored_block;
  lines_.runs.insert(lines_.runs.end(), row.begin(), row.end());
  lines_.starts.push_back(static_cast<std::uint32_t>(lines_.runs.size()));
}

void LineWriter::end_column_runs(std::span<const Run> row) {
  std::uint32_t column = 0;
  for (std::size_t above = 0, below = 0; above < last_row_.size();) {
    const std::uint32_t end = std::min(last_row_[above].end, row[below].end);
    // Columns name no patterns.
    const Content kind = std::min(last_row_[above].content, unstored_block);
    if (kind != std::min(row[below].content, unstored_block)) {
      for (; column < end; ++column) endings_.push_back({column, {rows_, kind}});
    }
    column = end;
    if (last_row_[above].end == end) ++above;
    if (row[below].end == end) ++below;
  }
}

void LineWriter::end_plane() {
  if (!plane_.has_columns()) return;
  const Run beyond{static_cast<std::uint32_t>(plane_.columns()), hidden_block};
  end_column_runs({&beyond, 1});

  // A counting sort by column, whose cursors end as the starts of the lines that follow.
  lines_.starts.resize(lines_.starts.size() + plane_.columns());
  const std::span<std::uint32_t> cursors = std::span(lines_.starts).last(plane_.columns());
  for (const Ending& ending : endings_) ++cursors[ending.column];
  auto total = static_cast<std::uint32_t>(lines_.runs.size());
  for (std::uint32_t& cursor : cursors) cursor = std::exchange(total, total + cursor);
  lines_.runs.resize(total);
  for (const Ending& ending : endings_) lines_.runs[cursors[ending.column]++] = ending.run;
}

Content PatternCache::add(const Pattern& pattern) {
  if (2 * patterns_.size() >= slots_.size()) grow();
  const auto key = static_cast<std::uint32_t>(hash(std::as_bytes(std::span(pattern))));
  for (std::size_t probe = key;; ++probe) {
    Slot& slot = slots_[probe & (slots_.size() - 1)];
    if (slot.content == hidden_block) {
      if (patterns_.size() == capacity_) return unstored_block;
      patterns_.push_back(pattern);
      slot = {key, static_cast<Content>(first_pattern + patterns_.size() - 1)};
      return slot.content;
    }
    if (slot.hash == key && patterns_[slot.content - first_pattern] == pattern) return slot.content;
  }
}

void PatternCache::grow() {
  const std::size_t size = std::max<std::size_t>(2 * slots_.size(), 32);
  for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(size))) {
    if (slot.content == hidden_block) continue;
    std::size_t probe = slot.hash;
    while (slots_[probe & (size - 1)].content != hidden_block) ++probe;
    slots_[probe & (size - 1)] = slot;
  }
}

}  // namespace rapt::mask
