#include "expr/derivative.hpp"

#include <algorithm>
#include <numbers>

namespace rapt::expr {
namespace {

constexpr Id none = -1;

/// No rule adds more nodes than this.
constexpr Id nodes_per_rule = 24;

/// Which nodes pass a gradient on to the score or to a wanted table.
std::vector<bool> find_active(const Graph& function, const std::vector<bool>& wanted) {
  std::vector<bool> active;
  for (const Node& node : function.nodes()) {
    const bool is_flat = !is_real(node.type) || node.op == Op::detach || node.op == Op::floor ||
                         node.op == Op::round || node.op == Op::floor_divide;
    const bool is_source = node.op == Op::score || (node.op == Op::read && wanted[node.table]);
    const bool follows = std::ranges::any_of(node.operands, [&](Id id) { return active[id]; });
    active.push_back(!is_flat && (is_source || follows));
  }
  return active;
}

/// The rule for one node y = f(a, b), whose gradient is g.
class Rule {
 public:
  Rule(Graph& graph, const Node& node, Id y, Id g)
      : graph_(graph), node_(node), y_(y), g_(g), a_(node.operands[0]), b_(node.operands.back()) {}

  /// The gradient of operand number `side`.
  Id gradient(int side) {
    const Id own = node_.operands[side];
    const Id other = side == 0 ? b_ : a_;
    switch (node_.op) {
      case Op::convert: return graph_.convert(g_, dtype_of(graph_[a_].type));
      case Op::where: return side == 1 ? where(a_, g_, real(0)) : where(a_, real(0), g_);
      case Op::negate: return minus(g_);
      case Op::add: return g_;
      case Op::subtract: return side == 0 ? g_ : minus(g_);
      case Op::abs:
        return where(less(real(0), a_), g_, where(less(a_, real(0)), minus(g_), real(0)));
      case Op::minimum: return unless_beaten(less(other, own));
      case Op::maximum: return unless_beaten(less(own, other));
      case Op::multiply: return apply(Op::chain, g_, other);
      case Op::chain: {
        // An untaken branch has a factor of 0, and in a second derivative its gradient may be NaN.
        const Id gradient = apply(Op::chain, g_, other);
        return side == 0 ? gradient : where(apply(Op::equal, a_, real(0)), real(0), gradient);
      }
      default: return apply(Op::chain, g_, side == 0 ? slope_along_a() : slope_along_b());
    }
  }

 private:
  Id slope_along_a() {
    constexpr double ln_2 = std::numbers::ln2;
    switch (node_.op) {
      case Op::divide: return inverse(b_);
      // An exponent of 0 gives a slope of 0 at any base, but that slope still moves with it.
      case Op::power: return apply(Op::chain, b_, apply(Op::power, a_, plus(b_, -1)));
      case Op::sqrt: return inverse(times(y_, real(2)));
      case Op::exp: return y_;
      case Op::exp2: return times(y_, real(ln_2));
      case Op::expm1: return plus(y_, 1);
      case Op::log: return inverse(a_);
      case Op::log2: return inverse(times(a_, real(ln_2)));
      case Op::log1p: return inverse(plus(a_, 1));
      case Op::tanh: return apply(Op::subtract, real(1), times(y_, y_));
      case Op::sigmoid: return times(y_, apply(Op::subtract, real(1), y_));
      case Op::erf:
        return times(apply(Op::exp, minus(times(a_, a_))), real(2 * std::numbers::inv_sqrtpi));
      case Op::sin: return apply(Op::cos, a_);
      case Op::cos: return minus(apply(Op::sin, a_));
      case Op::atan: return inverse(plus(times(a_, a_), 1));
      default: return real(1);  // A remainder.
    }
  }

  Id slope_along_b() {
    if (node_.op == Op::divide) return minus(apply(Op::divide, y_, b_));
    if (node_.op == Op::remainder) return minus(apply(Op::floor_divide, a_, b_));
    const Id is_level =
        apply(Op::bit_and, apply(Op::equal, a_, real(0)), apply(Op::less_equal, real(0), b_));
    return where(is_level, real(0), times(y_, apply(Op::log, a_)));
  }

  Id unless_beaten(Id is_beaten) {
    return where(is_beaten, real(0), where(apply(Op::equal, a_, b_), times(g_, real(0.5)), g_));
  }

  template <class... Ids>
  Id apply(Op op, Ids... operands) {
    return graph_.apply(op, {operands...});
  }
  Id real(double x) {
    return graph_.convert(graph_.constant(Type::f64, {.real = x}), dtype_of(node_.type));
  }
  Id where(Id condition, Id x, Id y) { return apply(Op::where, condition, x, y); }
  Id less(Id x, Id y) { return apply(Op::less, x, y); }
  Id minus(Id x) { return apply(Op::negate, x); }
  Id plus(Id x, double y) { return apply(Op::add, x, real(y)); }
  Id times(Id x, Id y) { return apply(Op::multiply, x, y); }
  Id inverse(Id x) { return apply(Op::divide, real(1), x); }

  Graph& graph_;
  const Node& node_;
  Id y_;
  Id g_;
  Id a_;
  Id b_;
};

/// The gradient of the answer is 1 if it `is_unit`, and otherwise a second score.
Derivative backpropagate(const Graph& function, const std::vector<bool>& wanted, bool is_unit) {
  Derivative result{.graph = function, .grad_out = none, .by_score = none, .by_reads = {}};
  Graph& graph = result.graph;
  graph.allow_nodes(2 * nodes_per_rule * (function.size() + 1));
  const auto add_to = [&graph](Id& sum, Id term) {
    sum = sum == none ? term : graph.apply(Op::add, {sum, term});
  };

  const Type type = function.result().type;
  const std::vector<bool> active = find_active(function, wanted);
  std::vector<Id> gradients(function.size(), none);
  gradients.back() = result.grad_out =
      is_unit ? graph.constant(type, {.real = 1}) : graph.score(type);
  for (Id id = function.size() - 1; id >= 0; --id) {
    const Node& node = function[id];
    if (!active[id] || gradients[id] == none) continue;
    if (node.op == Op::score) {
      add_to(result.by_score, gradients[id]);
    } else if (node.op == Op::read) {
      result.by_reads.push_back({.read = id, .gradient = gradients[id]});
    } else {
      Rule rule(graph, node, id, gradients[id]);
      for (int side = 0; side < std::ssize(node.operands); ++side) {
        const Id operand = node.operands[side];
        if (active[operand]) add_to(gradients[operand], rule.gradient(side));
      }
    }
  }
  if (result.by_score == none) result.by_score = graph.constant(type, {});
  return result;
}

}  // namespace

Derivative differentiate(const Graph& function, const std::vector<bool>& wanted) {
  return backpropagate(function, wanted, false);
}

/// A function has one answer, so one backward sweep gives all its partial derivatives.
Linearisation linearise(const Graph& function,
                        std::span<const std::optional<TensorView>> tangents) {
  std::vector<bool> moves(function.tables().size());
  for (std::size_t n = 0; n < tangents.size(); ++n) moves[n] = tangents[n].has_value();
  Derivative partials = backpropagate(function, moves, true);
  Graph& graph = partials.graph;
  std::vector<int> tangent_tables;
  for (const auto& tangent : tangents) {
    tangent_tables.push_back(tangent ? graph.add_table(*tangent) : none);
  }

  const DType type = dtype_of(function.result().type);
  Id drift = none;
  for (const auto& [read, partial] : partials.by_reads) {
    const Node& node = function[read];
    const Id tangent = graph.read(tangent_tables[node.table], node.operands);
    const Id term = graph.convert(graph.apply(Op::chain, {partial, tangent}), type);
    drift = drift == none ? term : graph.apply(Op::add, {drift, term});
  }
  Linearisation result{.slope = pruned(graph, partials.by_score), .drift = {}};
  if (drift != none) result.drift = pruned(graph, drift);
  return result;
}

}  // namespace rapt::expr
