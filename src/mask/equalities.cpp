#include "mask/equalities.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <limits>
#include <numeric>
#include <utility>

#include "mask/evaluator.hpp"
#include "mask/hash.hpp"
#include "mask/poller.hpp"

namespace rapt::mask {
namespace {

/// Finding each one's matches walks the whole function.
constexpr std::size_t most_equalities = 32;

bool is_open(const expr::Bounds& truth) { return truth.low.integer != truth.high.integer; }

bool are_same(Range a, Range b) { return a.begin == b.begin && a.end == b.end; }

/// The runs of equal numbers that a node has along one side of a plane, cut at each block.
struct NumberRuns {
  std::vector<std::uint64_t> numbers;
  std::vector<std::uint32_t> ends;  ///< Of each block's numbers.

  NumberRuns(const expr::Graph& function, expr::Id node, const expr::Region& plane) {
    const Evaluator evaluator(
        {expr::pruned(function, node), plane, nullptr, expr::Faults::ignored});
    std::vector<std::byte> scratch(evaluator.scratch_bytes());
    const bool by_query = (function[node].uses & expr::uses_query) != 0;
    const Range tokens = by_query ? plane.queries : plane.keys;
    Poller poller;
    for (Index first = tokens.begin; first < tokens.end; first += block_size) {
      poller.count();
      const Range own = Range{first, first + block_size}.within(tokens);
      const Block block{plane.batches.begin, plane.heads.begin,
                        by_query ? own : Range{plane.queries.begin, plane.queries.begin + 1},
                        by_query ? plane.keys.begin : first};
      const Evaluator::Numbers found = evaluator.numbers(block, scratch.data());
      std::unique_copy(found.begin(), found.begin() + own.size(), std::back_inserter(numbers));
      ends.push_back(static_cast<std::uint32_t>(numbers.size()));
    }
  }
};

/// Finds a number's first place in a list, among the places that have been noted.
class FirstPlaces {
 public:
  static constexpr std::uint32_t none = std::numeric_limits<std::uint32_t>::max();

  explicit FirstPlaces(std::span<const std::uint64_t> numbers)
      : numbers_(numbers), slots_(std::bit_ceil(2 * numbers.size()), none) {}

  /// Storing the number's place in a slot that holds `none` notes it.
  std::uint32_t& slot_of(std::uint64_t number) {
    for (std::size_t probe = hash(std::as_bytes(std::span(&number, 1)));; ++probe) {
      std::uint32_t& slot = slots_[probe & (slots_.size() - 1)];
      if (slot == none || numbers_[slot] == number) return slot;
    }
  }

 private:
  std::span<const std::uint64_t> numbers_;
  std::vector<std::uint32_t> slots_;  ///< Open addressing, and at most half in use.
};

}  // namespace

Matches::Matches(const expr::Graph& function, expr::Id of_query, expr::Id of_key,
                 const expr::Region& plane)
    : first_position_(plane.queries.begin) {
  Poller poller;
  const NumberRuns queries(function, of_query, plane);
  FirstPlaces places(queries.numbers);
  labels_.reserve(queries.numbers.size());
  for (const std::uint64_t number : queries.numbers) {
    poller.count();
    Label& label = places.slot_of(number);
    if (label == FirstPlaces::none) label = static_cast<Label>(labels_.size());
    labels_.push_back(label);
  }

  // A counting sort of the keys' runs by label. It fills each label's columns from the last, so its
  // cursors end as the starts.
  const NumberRuns keys(function, of_key, plane);
  std::vector<Label> key_labels;
  key_labels.reserve(keys.numbers.size());
  starts_.resize(labels_.size() + 1);
  for (const std::uint64_t number : keys.numbers) {
    poller.count();
    const Label label = key_labels.emplace_back(places.slot_of(number));
    if (label != FirstPlaces::none) ++starts_[label];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  columns_.resize(starts_.back());
  for (Index block = std::ssize(keys.ends) - 1; block >= 0; --block) {
    poller.count();
    const auto column = static_cast<std::uint32_t>(plane.keys.begin / block_size + block);
    for (Index run = block == 0 ? 0 : keys.ends[block - 1]; run < keys.ends[block]; ++run) {
      if (key_labels[run] != FirstPlaces::none) columns_[--starts_[key_labels[run]]] = column;
    }
  }

  for (const std::uint32_t end : queries.ends) {
    poller.count();
    Range& around = rows_.emplace_back(Row{end, {max_position, 0}}).columns;
    for (const Label label : labels_of(std::ssize(rows_) - 1)) {
      const std::span<const std::uint32_t> own = columns_of(label);
      if (own.empty()) continue;
      around = {std::min<Index>(around.begin, own.front()),
                std::max(around.end, Index{own.back()} + 1)};
    }
  }
}

std::span<const Matches::Label> Matches::labels_of(Index row) const {
  return std::span(labels_).first(rows_[row].end).subspan(row == 0 ? 0 : rows_[row - 1].end);
}

std::span<const std::uint32_t> Matches::columns_of(Label label) const {
  return std::span(columns_).first(starts_[label + 1]).subspan(starts_[label]);
}

bool Matches::any_in(Range positions, Range keys) const {
  const Range columns{keys.begin / block_size, blocks_in(keys.end)};
  const auto occurs = [&](Label label) {
    const std::span<const std::uint32_t> own = columns_of(label);
    const auto next = std::lower_bound(own.begin(), own.end(), columns.begin);
    return next != own.end() && *next < columns.end;
  };
  const Index end = blocks_in(positions.end - first_position_);
  for (Index row = (positions.begin - first_position_) / block_size; row < end; ++row) {
    if (rows_[row].columns.within(columns).empty()) continue;
    if (std::ranges::any_of(labels_of(row), occurs)) return true;
  }
  return false;
}

Equalities::Equalities(const expr::Graph& function) : function_(function) {
  using expr::Id;
  using expr::Op;
  const auto axes_of = [&](Id id) {
    return function[id].uses & (expr::uses_query | expr::uses_key);
  };
  std::vector<bool> is_from_table(function.size());
  for (Id id = 0; id < function.size() && equalities_.size() < most_equalities; ++id) {
    const expr::Node& node = function[id];
    is_from_table[id] = (node.op == Op::read && axes_of(id) != 0) ||
                        std::ranges::any_of(node.operands, [&](Id operand) -> bool {
                          return is_from_table[operand];
                        });
    if ((node.op != Op::equal && node.op != Op::not_equal) || !is_from_table[id]) continue;
    Id of_query = node.operands.front();
    Id of_key = node.operands.back();
    if (axes_of(of_query) == expr::uses_key) std::swap(of_query, of_key);
    if (axes_of(of_query) == expr::uses_query && axes_of(of_key) == expr::uses_key &&
        function[of_key].type != expr::Type::boolean) {
      equalities_.push_back({id, of_query, of_key});
    }
  }
}

void Equalities::begin_plane(const expr::Region& plane) {
  const bool has_moved =
      !are_same(plane.queries, plane_.queries) || !are_same(plane.keys, plane_.keys);
  const int changed = (are_same(plane.batches, plane_.batches) ? 0 : expr::uses_batch) |
                      (are_same(plane.heads, plane_.heads) ? 0 : expr::uses_head);
  plane_ = plane;
  for (Equality& equality : equalities_) {
    if (!has_moved && (function_[equality.node].uses & changed) == 0) continue;
    equality.wasted_blocks = 0;
    equality.matches.reset();
  }
}

void Equalities::tighten(const expr::Region& region, expr::TableExtremes& extremes,
                         std::span<expr::Bounds> bounds) const {
  // The nodes from this one on have yet to hear of an equality that was settled.
  expr::Id stale = function_.size();
  const auto refresh_before = [&](expr::Id end) {
    for (; stale < end; ++stale) {
      bounds[stale] = expr::bounds_of(function_, stale, region, &extremes, bounds);
    }
  };
  for (const Equality& equality : equalities_) {
    if (!equality.matches) continue;
    refresh_before(equality.node + 1);
    expr::Bounds& truth = bounds[equality.node];
    if (!is_open(truth) || equality.matches->any_in(region.queries, region.keys)) continue;
    truth.low = truth.high = {.integer = function_[equality.node].op == expr::Op::equal ? 0 : 1};
    stale = equality.node + 1;
  }
  refresh_before(function_.size());
}

void Equalities::note_waste(std::span<const expr::Bounds> bounds) {
  const Index tokens = plane_.queries.size() + plane_.keys.size();
  if (tokens > Matches::most_tokens) return;
  // A block takes about as long to judge and evaluate as eight blocks' sides take to match.
  const Index affordable = 16 + tokens / (8 * block_size);
  for (Equality& equality : equalities_) {
    if (equality.matches || !is_open(bounds[equality.node])) continue;
    if (++equality.wasted_blocks < affordable) continue;
    equality.matches.emplace(function_, equality.of_query, equality.of_key, plane_);
  }
}

}  // namespace rapt::mask
