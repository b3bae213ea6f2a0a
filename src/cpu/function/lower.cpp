#include "cpu/function/lower.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <optional>

#include "cpu/function/tables.hpp"
#include "expr/decisive.hpp"
#include "expr/signature.hpp"

namespace rapt::cpu {
namespace {

using expr::Id;
using expr::Node;
using expr::Op;
using expr::Type;

/// An integer as query · p + key · j + rest, where `rest` is uniform.
struct Linear {
  int query;
  int key;
  Value rest;
};

/// A node, as steps.
struct Lowered {
  Value value;
  std::optional<Value> fault{};  ///< Absent if it is always sound.
  std::optional<Linear> linear{};
};

class Lowering {
 public:
  Lowering(const expr::Graph& graph, const Setting& setting, Id upstream)
      : graph_(graph),
        setting_(setting),
        upstream_(upstream),
        bounds_(graph.size()),
        decisive_(find_decisive(graph)) {
    // Tables may change between two runs of a plan, so nothing is assumed of their entries.
    expr::find_bounds(graph, setting.region, nullptr, bounds_);
    for (Id id = 0; id < graph.size(); ++id) {
      Lowered node{.value = value_of(id), .fault = fault_of(id), .linear = {}};
      if (graph[id].type == Type::integer) look_for_distance(id, node);
      nodes_.push_back(node);
    }
  }

  void check(Id id) {
    if (const auto fault = nodes_[id].fault) {
      out_.effect(Code::check, {out_.convert(*fault, Lane::i32)});
    }
  }

  void add_to_gradient(const expr::Derivative::Term& term) {
    const Lane sums = setting_.shape.real_bytes == 8 ? Lane::f64 : Lane::f32;
    entry_of(graph_[term.read]).add_to_gradient(out_.convert(nodes_[term.gradient].value, sums));
  }

  Listing finish(Id answer) && { return std::move(out_).finish(nodes_[answer].value); }

 private:
  /// Integers take half the room where they fit it, and their negatives too.
  Lane lane_of(Id id) const {
    if (is_real(graph_[id].type)) return graph_[id].type == Type::f32 ? Lane::f32 : Lane::f64;
    constexpr Index most = std::numeric_limits<std::int32_t>::max();
    const bool fits = bounds_[id].low.integer >= -most && bounds_[id].high.integer <= most;
    return fits ? Lane::i32 : Lane::i64;
  }

  /// One that holds a node and its operands.
  Lane common_lane(Id id) const {
    Lane lane = lane_of(id);
    for (const Id operand : graph_[id].operands) lane = std::max(lane, lane_of(operand));
    return lane;
  }

  /// A node's value in `lane`, with 1 for true.
  Value number(Id id, Lane lane) {
    const Value x = nodes_[id].value;
    return out_.convert(graph_[id].type == Type::boolean ? out_.emit(Code::bit_and, x, 1) : x,
                        lane);
  }

  std::optional<expr::Value> constant_of(Id id) const {
    const expr::Bounds& x = bounds_[id];
    const bool is_single = x.low.integer == x.high.integer && x.low.real == x.high.real;
    if (graph_[id].uses != 0 || !is_single || x.may_be_nan || x.may_fault) return std::nullopt;
    return x.low;
  }

  Entry entry_of(const Node& read) {
    Entry entry(out_, graph_.tables()[read.table], read.table);
    for (const Id index : read.operands) entry.add_index(nodes_[index].value, bounds_[index]);
    return entry;
  }

  Value value_of(Id id) {
    const Node& node = graph_[id];
    const Lane lane = lane_of(id);
    switch (node.op) {
      case Op::batch: return out_.source(Code::batch, Level::uniform, lane);
      case Op::head:
        return setting_.group == 1 ? out_.source(Code::first_head, Level::uniform, lane)
                                   : out_.source(Code::head, Level::row, lane);
      case Op::query: return out_.source(Code::query, Level::row, lane);
      case Op::key: return out_.source(Code::key, Level::key, lane);
      case Op::score:
        return out_.source({}, id == upstream_ ? Level::upstream : Level::score, lane);
      case Op::constant:
        if (is_real(node.type)) return out_.real(node.value.real, lane);
        return out_.integer(node.type == Type::boolean ? -node.value.integer : node.value.integer,
                            lane);
      case Op::read: return entry_of(node).read();
      case Op::convert: return converted(id);
      case Op::detach: return nodes_[node.operands[0]].value;
      case Op::where:
        return out_.select(nodes_[node.operands[0]].value,
                           out_.convert(nodes_[node.operands[1]].value, lane),
                           nodes_[node.operands[2]].value);
      default: return operation(id);
    }
  }

  Value converted(Id id) {
    const Node& node = graph_[id];
    const Id from = node.operands[0];
    if (node.type == Type::boolean) {
      const Value x = nodes_[from].value;
      return negation(out_.compare(Code::equal, x, out_.integer(0, x.bits().lane).read_as(x.lane)));
    }
    if (node.type == Type::integer) {
      const Lane lane = node.dtype == DType::i64 ? lane_of(id) : lane_of(from);
      return wrap_to(out_, number(from, is_real(lane) ? Lane::i64 : lane), node.dtype);
    }
    const Value x = number(from, lane_of(id));
    if (node.dtype == DType::f16) return out_.emit(Code::round_to_float16, x);
    return node.dtype == DType::bf16 ? out_.emit(Code::round_to_bfloat16, x) : x;
  }

  Value operation(Id id) {
    const Node& node = graph_[id];
    const Lane lane = common_lane(id);
    const bool is_logic = node.type == Type::boolean && node.op >= Op::bit_not;
    const auto operand = [&](Id x) { return is_logic ? nodes_[x].value : number(x, lane); };
    const Value a = operand(node.operands.front());
    const Value b = operand(node.operands.back());
    switch (node.op) {
      case Op::equal: return out_.compare(Code::equal, a, b);
      case Op::not_equal: return negation(out_.compare(Code::equal, a, b));
      case Op::less: return out_.compare(Code::less, a, b);
      case Op::less_equal: return out_.compare(Code::less_equal, a, b);
      case Op::bit_not: return negation(a);
      case Op::bit_and: return out_.emit(Code::bit_and, a, b);
      case Op::bit_or: return out_.emit(Code::bit_or, a, b);
      case Op::bit_xor: return out_.emit(Code::bit_xor, a, b);
      case Op::add: return out_.emit(Code::add, a, b);
      case Op::subtract: return out_.emit(Code::subtract, a, b);
      case Op::multiply: return out_.emit(Code::multiply, a, b);
      case Op::minimum: return out_.emit(Code::minimum, a, b);
      case Op::maximum: return out_.emit(Code::maximum, a, b);
      default: return is_real(node.type) ? on_reals(id, a, b) : on_integers(id, a, b);
    }
  }

  Value on_integers(Id id, Value a, Value b) {
    const Op op = graph_[id].op;
    const Value minus_a = out_.emit(Code::subtract, out_.integer(0, a.lane), a);
    switch (op) {
      case Op::shift_left: return out_.emit(Code::shift_left, a, b);
      case Op::shift_right: return out_.emit(Code::shift_right, a, b);
      case Op::negate: return minus_a;
      case Op::abs: return out_.emit(Code::maximum, a, minus_a);
      case Op::power: return raised(id, a, b);
      default: return divided(id, a, b);
    }
  }

  /// An integer quotient or remainder.
  Value divided(Id id, Value a, Value b) {
    const Node& node = graph_[id];
    const bool is_quotient = node.op == Op::floor_divide;
    const Index divisor = constant_of(node.operands[1]).value_or(expr::Value{}).integer;
    if (is_quotient && graph_[node.operands[0]].op == Op::head && divisor % setting_.group == 0 &&
        divisor > 0) {
      a = out_.source(Code::first_head, Level::uniform, a.lane);  // The group's heads agree.
    }
    if (const auto bits = static_cast<std::uint64_t>(divisor);
        divisor > 0 && std::has_single_bit(bits)) {
      return is_quotient ? out_.emit(Code::shift_right, a, std::countr_zero(bits))
                         : out_.emit(Code::bit_and, a, divisor - 1);
    }
    if (is_wide(a.lane)) return exactly(id, a, b);
    // Vectors cannot divide integers, but a double's rounding carries no such quotient to another.
    const Value ratio = out_.emit(Code::divide, out_.convert(a, Lane::f64), b);
    const Value quotient = out_.convert(out_.emit(Code::floor, ratio), a.lane);
    if (is_quotient) return quotient;
    return out_.emit(Code::subtract, a, out_.emit(Code::multiply, quotient, b));
  }

  Value on_reals(Id id, Value a, Value b) {
    const Node& node = graph_[id];
    const Value sign = out_.real(-0.0, a.lane).bits();
    switch (node.op) {
      case Op::negate: return out_.emit(Code::bit_xor, a.bits(), sign).read_as(a.lane);
      case Op::abs: return out_.emit(Code::bit_and, a.bits(), negation(sign)).read_as(a.lane);
      case Op::floor: return out_.emit(Code::floor, a);
      case Op::round: return out_.emit(Code::round, a);
      case Op::sqrt: return out_.emit(Code::sqrt, a);
      case Op::chain: return out_.emit(Code::chain, a, b);
      case Op::floor_divide:
      case Op::remainder: return exactly(id, a, b);
      case Op::power: return raised(id, a, b);
      case Op::divide: return out_.emit(Code::divide, a, b);
      default: return elementary(id, a, b);
    }
  }

  Value raised(Id id, Value a, Value b) {
    const expr::Value power = constant_of(graph_[id].operands[1]).value_or(expr::Value{});
    const auto is = [&](int n) { return power.integer == n || power.real == n; };
    if (is(2)) return out_.emit(Code::multiply, a, a);
    if (is(3) && !decisive_[id]) {
      return out_.emit(Code::multiply, out_.emit(Code::multiply, a, a), a);
    }
    return elementary(id, a, b);
  }

  Value elementary(Id id, Value a, Value b) {
    const bool is_single = a.lane == Lane::f32 && setting_.shape.real_bytes == 4;
    if (!is_single || decisive_[id]) return exactly(id, a, b);
    return out_.emit(Code::estimate, a.lane, {a, b}, 0, graph_[id].op);
  }

  Value exactly(Id id, Value a, Value b) {
    const Node& node = graph_[id];
    const Lane wide = is_real(node.type) ? Lane::f64 : Lane::i64;
    const Value result =
        out_.emit(Code::exact, wide, {out_.convert(a, wide), out_.convert(b, wide)},
                  static_cast<int>(node.type), node.op);
    return out_.convert(result, a.lane);
  }

  Value negation(Value x) { return out_.emit(Code::bit_xor, x, -1); }

  std::optional<Value> either(std::optional<Value> a, std::optional<Value> b) {
    if (a && b) return out_.emit(Code::bit_or, *a, *b);
    return a ? a : b;
  }

  /// Operand `side`'s fault, where `matters` holds.
  std::optional<Value> fault_where(Value matters, const Node& node, int side) {
    const std::optional<Value> fault = nodes_[node.operands[side]].fault;
    if (!fault) return std::nullopt;
    return out_.emit(Code::bit_and, *fault, matters);
  }

  std::optional<Value> fault_of(Id id) {
    const Node& node = graph_[id];
    if (!bounds_[id].may_fault) return std::nullopt;
    const auto operand = [&](int side) -> const Lowered& { return nodes_[node.operands[side]]; };
    if (node.op == Op::where) {
      const std::optional<Value> if_true = fault_where(operand(0).value, node, 1);
      const std::optional<Value> if_false = fault_where(negation(operand(0).value), node, 2);
      return either(operand(0).fault, either(if_true, if_false));
    }
    if (node.type == Type::boolean && (node.op == Op::bit_and || node.op == Op::bit_or)) {
      const auto leaves_open = [&](const Lowered& x) {
        const Value open = node.op == Op::bit_and ? x.value : negation(x.value);
        return x.fault ? out_.emit(Code::bit_or, open, *x.fault) : open;
      };
      const std::optional<Value> first = fault_where(leaves_open(operand(1)), node, 0);
      return either(first, fault_where(leaves_open(operand(0)), node, 1));
    }

    std::optional<Value> fault = node.op == Op::read ? entry_of(node).fault() : std::nullopt;
    if (divides_integers(node)) {
      const Value divisor = operand(1).value;
      fault = out_.compare(Code::equal, divisor, out_.integer(0, divisor.lane));
    }
    for (const Id x : node.operands) fault = either(fault, nodes_[x].fault);
    return fault;
  }

  std::optional<Linear> linear_form(Id id, Value value) {
    const Node& node = graph_[id];
    const Value zero = out_.integer(0, Lane::i64);
    if (node.op == Op::query) return Linear{1, 0, zero};
    if (node.op == Op::key) return Linear{0, 1, zero};
    if (out_.level_of(value) == Level::uniform) return Linear{0, 0, out_.convert(value, Lane::i64)};
    if (node.op != Op::add && node.op != Op::subtract && node.op != Op::negate) return std::nullopt;

    const auto a = node.op == Op::negate ? Linear{0, 0, zero} : nodes_[node.operands[0]].linear;
    const auto b = nodes_[node.operands.back()].linear;
    if (!a || !b) return std::nullopt;
    const int sign = node.op == Op::add ? 1 : -1;
    const Linear sum{a->query + sign * b->query, a->key + sign * b->key,
                     out_.emit(sign > 0 ? Code::add : Code::subtract, a->rest, b->rest)};
    if (std::abs(sum.query) > 1 || std::abs(sum.key) > 1) return std::nullopt;
    return sum;
  }

  /// Moves a sum in which p and j enter only as p - j to the diagonals, and with it all that
  /// follows from it alone: a tile has far fewer diagonals than pairs.
  void look_for_distance(Id id, Lowered& lowered) {
    const std::optional<Linear> sum = lowered.linear = linear_form(id, lowered.value);
    if (!sum || sum->query * sum->key != -1 || setting_.order == RowOrder::scattered) return;
    // Each diagonal is stored once for every head of a group.
    if (2 * setting_.group > setting_.shape.strip_rows) return;
    const Lane lane = lane_of(id);
    lowered.value =
        out_.emit(sum->query > 0 ? Code::add : Code::subtract, out_.convert(sum->rest, lane),
                  out_.source(Code::distance, Level::diagonal, lane));
  }

  const expr::Graph& graph_;
  const Setting& setting_;
  Id upstream_;
  std::vector<expr::Bounds> bounds_;
  std::vector<bool> decisive_;
  std::vector<Lowered> nodes_;
  Assembler out_;
};

}  // namespace

Listing lower(const expr::Graph& function, const Setting& setting) {
  Lowering lowering(function, setting, -1);
  lowering.check(function.size() - 1);
  return std::move(lowering).finish(function.size() - 1);
}

Listing lower(const expr::Derivative& derivative, const Setting& setting) {
  Lowering lowering(derivative.graph, setting, derivative.upstream);
  for (const auto& term : derivative.by_reads) lowering.add_to_gradient(term);
  return std::move(lowering).finish(derivative.by_score);
}

}  // namespace rapt::cpu
