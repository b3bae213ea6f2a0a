// The functions of graph.hpp that make one graph from another.
#include <vector>

#include "expr/graph.hpp"

namespace rapt::expr {
namespace {

constexpr Id none = -1;

/// Builds a score function's float64 twin, a node at a time.
class Widening {
 public:
  explicit Widening(const Graph& function) : function_(function), wide_(function.size(), none) {
    // The limit is on what users write. Each of their nodes may gain a conversion.
    graph_.allow_nodes(2 * function.size() + max_nodes);
    for (const TensorView& table : function.tables()) graph_.add_table(table);
    for (const Node& node : function.nodes()) twins_.push_back(twin_of(node));
  }

  Graph finish() {
    const Id answer = wide(function_.size() - 1);
    return pruned(graph_, answer);
  }

 private:
  static bool converts_to_float32(const Node& node) {
    return node.op == Op::convert && node.dtype == DType::f32;
  }

  Id twin_of(const Node& node) {
    if (node.op == Op::score) return graph_.score(Type::f64);
    const bool widens = (node.uses & uses_score) != 0;
    if (widens && converts_to_float32(node)) return as_float64(twins_[node.operands[0]]);
    std::vector<Id> operands;
    operands.reserve(node.operands.size());
    for (const Id operand : node.operands) {
      const bool is_narrow = function_[operand].type == Type::f32;
      operands.push_back(widens && is_narrow ? wide(operand) : twins_[operand]);
    }
    return graph_.copy(node, operands);
  }

  /// One of the function's values as a float64, from before any rounding to float32.
  Id wide(Id id) {
    if (wide_[id] == none) {
      const Node& node = function_[id];
      const bool was_rounded = converts_to_float32(node) && graph_[twins_[id]].type == Type::f32;
      wide_[id] = as_float64(twins_[was_rounded ? node.operands[0] : id]);
    }
    return wide_[id];
  }

  Id as_float64(Id twin) {
    return graph_[twin].type == Type::f64 ? twin : graph_.convert(twin, DType::f64);
  }

  const Graph& function_;
  Graph graph_;
  std::vector<Id> twins_;
  std::vector<Id> wide_;
};

}  // namespace

Graph pruned(const Graph& graph, Id answer) {
  std::vector<bool> needed(answer + 1);
  needed[answer] = true;
  for (Id id = answer; id >= 0; --id) {
    if (!needed[id]) continue;
    for (const Id operand : graph[id].operands) needed[operand] = true;
  }
  Graph result;
  result.tables_ = graph.tables_;
  result.nodes_.reserve(answer + 1);
  std::vector<Id> places(answer + 1, none);
  for (Id id = 0; id <= answer; ++id) {
    if (!needed[id]) continue;
    places[id] = result.size();
    for (Id& operand : result.nodes_.emplace_back(graph[id]).operands) operand = places[operand];
  }
  result.allow_nodes(result.size() + max_nodes);
  return result;
}

Graph for_scores_of(Type type, const Graph& function) {
  if (type == Type::f64) return Widening(function).finish();
  Graph result = pruned(function, function.size() - 1);
  if (result.result().type != type) result.convert(result.size() - 1, dtype_of(type));
  return result;
}

}  // namespace rapt::expr
