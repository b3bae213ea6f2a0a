#include "cuda/plan/tiling_table.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <map>
#include <memory>
#include <vector>

#include "base/text.hpp"
#include "cuda/plan/family.hpp"
#include "cuda/plan/named_variant.hpp"

namespace rapt::cuda {
namespace {

using ShapesByKey = std::map<TilingKey, TileShape>;

/// The pieces between separators, without the empty ones.
std::vector<std::string_view> split_at(std::string_view whole, std::string_view separators) {
  std::vector<std::string_view> pieces;
  for (std::size_t start = 0; start < whole.size();) {
    const std::size_t end = std::min(whole.find_first_of(separators, start), whole.size());
    if (end > start) pieces.push_back(whole.substr(start, end - start));
    start = end + 1;
  }
  return pieces;
}

[[noreturn]] void refuse_row(std::string_view line) {
  fail("a row of the tiling table is '", line,
       "'; expected an architecture, a kernel, two head sizes, one of plain, masks and "
       "score_terms, and then warps, strips and a tile; for sm90, also stages, registers, and 0 or "
       "1 "
       "for each of ping-pong and the late wait");
}

ShapesByKey parse_tiling_table(std::string_view rows) {
  constexpr std::array<std::string_view, 3> extras_names = {"plain", "masks", "score_terms"};
  ShapesByKey shapes;
  for (const std::string_view line : split_at(rows, "\r\n")) {
    const std::vector<std::string_view> words = split_at(line.substr(0, line.find('#')), " \t");
    if (words.empty()) continue;
    const bool is_sm90 = words.size() == 12;
    if (words.size() != 8 && !is_sm90) refuse_row(line);
    const auto number = [&](int column) {
      int value = 0;
      const char* const first = std::to_address(words[column].begin());
      const char* const end = first + words[column].size();
      const auto [last, error] = std::from_chars(first, end, value);
      if (error != std::errc() || last != end) refuse_row(line);
      return value;
    };
    const auto flag = [&](int column) {
      if (words[column] != "0" && words[column] != "1") refuse_row(line);
      return words[column] == "1";
    };
    const auto extras = std::ranges::find(extras_names, words[4]) - extras_names.begin();
    if (extras == std::ssize(extras_names)) refuse_row(line);
    const TilingKey key{.architecture = number(0),
                        .loop = loop_named(words[1]),
                        .key_width = number(2),
                        .value_width = number(3),
                        .extras = static_cast<Extras>(extras),
                        .family = is_sm90 ? &sm90_family : &sm80_family};
    TileShape shape{.warps = number(5), .strips = number(6), .tile = number(7)};
    if (is_sm90) {
      shape.stages = number(8);
      shape.registers = number(9);
      shape.takes_turns = flag(10);
      shape.waits_late = flag(11);
    }
    if (!shapes.emplace(key, shape).second) {
      fail("the tiling table has a second row for one kernel, '", line, "'; expected one");
    }
  }
  return shapes;
}

/// No table is ever destroyed, since another thread may be reading it.
struct TableInUse {
  ShapesByKey shapes;
  const TableInUse* replaced = nullptr;
};

std::atomic<const TableInUse*>& table_in_use() {
  static std::atomic<const TableInUse*> table =
      new TableInUse{parse_tiling_table(embedded_tiling_table())};
  return table;
}

}  // namespace

std::optional<TileShape> tabled_shape(const TilingKey& key) {
  const ShapesByKey& shapes = table_in_use().load()->shapes;
  const auto row = shapes.find(key);
  return row == shapes.end() ? std::nullopt : std::optional(row->second);
}

void use_tiling_table(std::string_view rows) {
  auto* const table = new TableInUse{parse_tiling_table(rows)};
  table->replaced = table_in_use().exchange(table);
}

}  // namespace rapt::cuda
