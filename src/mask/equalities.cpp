#include "mask/equalities.hpp"

#include <algorithm>
#include <utility>

#include "mask/block.hpp"

namespace rapt::mask {
namespace {

/// Finding each one's matches walks the whole function.
constexpr std::size_t most_equalities = 32;

bool is_open(const expr::Bounds& truth) { return truth.low.integer != truth.high.integer; }

bool are_same(Range a, Range b) { return a.begin == b.begin && a.end == b.end; }

}  // namespace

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
