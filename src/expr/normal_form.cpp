#include "expr/normal_form.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/element.hpp"

namespace rapt::expr {
namespace {

/// A bool node, or nothing for one that is never true.
using Fault = std::optional<Id>;

Fault any_of(Graph& graph, Fault a, Fault b) {
  if (a && b) return graph.apply(Op::bit_or, {*a, *b});
  return a ? a : b;
}

/// The fault that a node takes from its operands. It never depends on a faulty operand's value.
Fault inherited_fault(Graph& graph, Id id, std::span<const Fault> faults) {
  const auto has_fault = [&](Id operand) { return faults[operand].has_value(); };
  if (std::ranges::none_of(graph[id].operands, has_fault)) return {};
  const Node node = graph[id];  // Adding a node may move the others.
  const auto fault = [&](int n) { return faults[node.operands[n]]; };
  if (node.op == Op::where) {
    if (!fault(1) && !fault(2)) return fault(0);
    const Id never = graph.constant(Type::boolean, {});
    return any_of(graph, fault(0),
                  graph.apply(Op::where, {node.operands[0], fault(1).value_or(never),
                                          fault(2).value_or(never)}));
  }
  Fault any;
  for (const Id operand : node.operands) any = any_of(graph, any, faults[operand]);
  if (!any || node.type != Type::boolean || (node.op != Op::bit_and && node.op != Op::bit_or)) {
    return any;
  }
  // One operand's fault counts only where the other leaves the result open.
  for (const int side : {0, 1}) {
    if (!fault(1 - side)) continue;
    const Id value = node.operands[side];
    const Id is_open = node.op == Op::bit_and ? value : graph.apply(Op::bit_not, {value});
    any = graph.apply(Op::bit_and, {*any, any_of(graph, fault(side), is_open).value_or(is_open)});
  }
  return any;
}

/// Tests a divisor or a read's indices, except for what their bounds rule out.
Fault test_operands(Graph& graph, Id id, std::span<const Bounds> bounds) {
  if (graph[id].op != Op::read && !divides_integers(graph[id])) return {};
  const Node node = graph[id];
  if (node.op != Op::read) {
    const Bounds& divisor = bounds[node.operands[1]];
    if (divisor.low.integer > 0 || divisor.high.integer < 0) return {};
    return graph.apply(Op::equal, {node.operands[1], graph.integer(0)});
  }
  Fault any;
  for (int axis = 0; axis < std::ssize(node.operands); ++axis) {
    const Id index = node.operands[axis];
    const Index size = graph.tables()[node.table].shape[axis];
    if (bounds[index].low.integer < -size) {
      any = any_of(graph, any, graph.apply(Op::less, {index, graph.integer(-size)}));
    }
    if (bounds[index].high.integer >= size) {
      any = any_of(graph, any, graph.apply(Op::less_equal, {graph.integer(size), index}));
    }
  }
  return any;
}

/// What a node gains, modulo 2^64, when p and j both grow by 1, if that is the same everywhere.
/// Any node that stays as it is has slope 0. Only integers have others.
using Slope = std::optional<std::uint64_t>;

bool holds_all(DType dtype, const Bounds& bounds) {
  if (dtype == DType::i64) return true;
  const bool is_signed = dtype <= DType::i64;
  return is_integer(dtype) && fits(bounds, 8 * size_of(dtype) - 1) &&
         (is_signed || bounds.low.integer >= 0);
}

/// The node's operands all have slopes, and not all of those are 0.
Slope slope_of(const Node& node, std::span<const Slope> slopes, std::span<const Bounds> bounds) {
  const Id x = node.operands.front();
  const Id y = node.operands.back();
  const std::uint64_t dx = slopes[x].value_or(0);
  const std::uint64_t dy = slopes[y].value_or(0);
  switch (node.op) {
    case Op::detach: return dx;
    case Op::convert: return holds_all(node.dtype, bounds[x]) ? Slope(dx) : std::nullopt;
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

std::vector<Variation> find_variations(const Graph& graph, std::span<const Bounds> bounds) {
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

    const bool with_query = (node.uses & uses_query) != 0;
    const bool with_key = (node.uses & uses_key) != 0;
    if (with_query && with_key) {
      const bool slides = slopes[id] == Slope(0) && all_operands([&](Id operand) {
                            return variations[operand] != Variation::by_pair;
                          });
      variations[id] = slides ? Variation::by_diagonal : Variation::by_pair;
    } else if (with_query || with_key) {
      variations[id] = with_query ? Variation::by_row : Variation::by_key;
    }
  }
  return variations;
}

}  // namespace

NormalForm::NormalForm(Graph function, const Region& region, TableExtremes* extremes, Faults faults)
    : graph(std::move(function)), answer(graph.size() - 1), bounds(graph.size()) {
  find_bounds(graph, region, extremes, bounds);
  if (faults == Faults::tracked) {
    fault = add_faults(graph, [this](Id id) { return test_operands(graph, id, bounds); });
  }
  for (Id id = answer + 1; id < graph.size(); ++id) {
    bounds.push_back(bounds_of(graph, id, region, extremes, bounds));
  }
  if (!may_fault(bounds)) fault.reset();
  variations = find_variations(graph, bounds);
}

std::optional<Id> add_faults(Graph& graph, const std::function<std::optional<Id>(Id)>& own_fault) {
  graph.allow_nodes(std::numeric_limits<Id>::max());
  std::vector<Fault> faults(graph.size());
  for (Id id = 0; id < std::ssize(faults); ++id) {
    const Fault inherited = inherited_fault(graph, id, faults);
    faults[id] = any_of(graph, inherited, own_fault(id));
  }
  return faults.back();
}

std::vector<bool> find_decisive(const Graph& graph) {
  std::vector<bool> decisive(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    const bool jumps = !is_real(node.type) || node.op == Op::floor || node.op == Op::round ||
                       node.op == Op::floor_divide || node.op == Op::remainder ||
                       (node.op == Op::convert && size_of(node.dtype) == 2);
    if ((node.uses & uses_score) != 0 || !(jumps || decisive[id])) continue;
    for (const Id operand : node.operands) decisive[operand] = true;
  }
  return decisive;
}

}  // namespace rapt::expr
