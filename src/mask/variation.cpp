#include "mask/variation.hpp"

#include <algorithm>
#include <optional>

#include "base/element.hpp"

namespace rapt::mask {
namespace {

using expr::Bounds;
using expr::Id;
using expr::Node;
using expr::Op;
using expr::Type;

/// What a node gains, modulo 2^64, when p and j both grow by 1, if that is the same everywhere.
/// Any node that stays as it is has slope 0. Only integers have others.
using Slope = std::optional<std::uint64_t>;

bool holds(DType dtype, const Bounds& bounds) {
  if (dtype == DType::i64) return true;
  const bool is_signed = dtype <= DType::i64;
  return is_integer(dtype) && fits(bounds, 8 * size_of(dtype) - 1) &&
         (is_signed || bounds.low.integer >= 0);
}

/// For a node whose operands all have slopes, and not all 0.
Slope slope_of(const Node& node, std::span<const Slope> slopes, std::span<const Bounds> bounds) {
  const Id x = node.operands.front();
  const Id y = node.operands.back();
  const std::uint64_t dx = slopes[x].value_or(0);
  const std::uint64_t dy = slopes[y].value_or(0);
  switch (node.op) {
    case Op::detach: return dx;
    case Op::convert: return holds(node.dtype, bounds[x]) ? Slope(dx) : std::nullopt;
    case Op::negate: return 0 - dx;
    case Op::add: return dx + dy;
    case Op::subtract: return dx - dy;
    case Op::multiply:
      if (is_settled(Type::integer, bounds[x])) return bounds[x].low.integer * dy;
      if (is_settled(Type::integer, bounds[y])) return bounds[y].low.integer * dx;
      return std::nullopt;
    case Op::equal:
    case Op::not_equal:
    case Op::less:
    case Op::less_equal:
      // The operands' difference stays as it is, and decides the answer unless it wraps.
      return dx == dy && fits(bounds[x], 62) && fits(bounds[y], 62) ? Slope(0) : std::nullopt;
    default: return std::nullopt;
  }
}

}  // namespace

std::vector<Variation> find_variations(const expr::Graph& graph, std::span<const Bounds> bounds) {
  std::vector<Variation> variations(graph.size());
  std::vector<Slope> slopes(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto all_operands = [&](const auto& test) {
      return std::all_of(node.operands.begin(), node.operands.end(), test);
    };
    if (node.op == Op::query || node.op == Op::key) {
      slopes[id] = 1;
    } else if (all_operands([&](Id operand) { return slopes[operand] == Slope(0); })) {
      slopes[id] = 0;
    } else if (all_operands([&](Id operand) { return slopes[operand].has_value(); })) {
      slopes[id] = slope_of(node, slopes, bounds);
    }

    const bool uses_query = (node.uses & expr::uses_query) != 0;
    const bool uses_key = (node.uses & expr::uses_key) != 0;
    if (uses_query && uses_key) {
      const bool slides = slopes[id] == Slope(0) && all_operands([&](Id operand) {
                            return variations[operand] != Variation::by_pair;
                          });
      variations[id] = slides ? Variation::by_diagonal : Variation::by_pair;
    } else if (uses_query || uses_key) {
      variations[id] = uses_query ? Variation::by_row : Variation::by_key;
    }
  }
  return variations;
}

}  // namespace rapt::mask
