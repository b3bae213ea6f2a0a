#include "cpu/function/lower.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <utility>

#include "cpu/function/tables.hpp"

namespace rapt::cpu {
namespace {

using expr::Id;
using expr::Node;
using expr::Op;
using expr::Type;

class Lowering {
 public:
  /// A derivative has a `grad_out` node, and a function has none.
  Lowering(const expr::Graph& graph, const Setting& setting, expr::Faults faults,
           std::optional<Id> grad_out)
      // Tables may change between two runs of a plan, so nothing is assumed of their entries.
      : form_(graph, setting.region, nullptr, faults),
        graph_(form_.graph),
        setting_(setting),
        grad_out_(grad_out),
        decisive_(find_decisive(graph_)) {
    // Each diagonal is stored once for every head of a group.
    const bool has_diagonals =
        setting.order == RowOrder::regular && 2 * setting.group <= setting.shape.strip_rows;
    for (Id id = 0; id < graph_.size(); ++id) {
      values_.push_back(value_of(id));
      if (has_diagonals) move_to_diagonals(id);
    }
    if (form_.fault) out_.effect(Code::check, {out_.convert(values_[*form_.fault], Lane::i32)});
  }

  void add_to_gradient(const expr::Derivative::Term& term) {
    const Lane sums = setting_.shape.real_bytes == 8 ? Lane::f64 : Lane::f32;
    entry_of(graph_[term.read]).add_to_gradient(out_.convert(values_[term.gradient], sums));
  }

  Listing finish(Id answer) && { return std::move(out_).finish(values_[answer]); }

 private:
  /// Integers take half the room where they fit it, and their negatives too.
  Lane lane_of(Id id) const {
    if (is_real(graph_[id].type)) return graph_[id].type == Type::f32 ? Lane::f32 : Lane::f64;
    return form_.is_narrow(id) ? Lane::i32 : Lane::i64;
  }

  /// A lane that holds a node and its operands.
  Lane common_lane(Id id) const {
    Lane lane = lane_of(id);
    for (const Id operand : graph_[id].operands) lane = std::max(lane, lane_of(operand));
    return lane;
  }

  /// A node's value in `lane`, with 1 for true.
  Value number(Id id, Lane lane) {
    const Value x = values_[id];
    return out_.convert(graph_[id].type == Type::boolean ? out_.emit(Code::bit_and, x, 1) : x,
                        lane);
  }

  std::optional<expr::Value> constant_of(Id id) const {
    const expr::Bounds& x = form_.bounds[id];
    const bool is_single = x.low.integer == x.high.integer && x.low.real == x.high.real;
    if (graph_[id].uses != 0 || !is_single || x.may_be_nan) return std::nullopt;
    return x.low;
  }

  Entry entry_of(const Node& read) {
    Entry entry(out_, graph_.tables()[read.table], read.table);
    for (const Id index : read.operands) entry.add_index(values_[index], form_.bounds[index]);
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
        return out_.source({}, id == grad_out_ ? Level::grad_out : Level::score, lane);
      case Op::constant:
        if (is_real(node.type)) return out_.real(node.value.real, lane);
        return out_.integer(node.type == Type::boolean ? -node.value.integer : node.value.integer,
                            lane);
      case Op::read: return entry_of(node).read();
      case Op::convert: return converted(id);
      case Op::detach: return values_[node.operands[0]];
      case Op::where:
        return out_.select(values_[node.operands[0]], out_.convert(values_[node.operands[1]], lane),
                           values_[node.operands[2]]);
      default: return operation(id);
    }
  }

  Value converted(Id id) {
    const Node& node = graph_[id];
    const Id from = node.operands[0];
    if (node.type == Type::boolean) {
      const Value x = values_[from];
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
    const auto operand = [&](Id x) { return is_logic ? values_[x] : number(x, lane); };
    const Value a = operand(node.operands.front());
    const Value b = operand(node.operands.back());
    if (is_comparison(node.op)) return compared(node.op, a, b);
    switch (node.op) {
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

  Value compared(Op op, Value a, Value b) {
    if (op == Op::not_equal) return negation(out_.compare(Code::equal, a, b));
    const Code order = op == Op::less ? Code::less : Code::less_equal;
    return out_.compare(op == Op::equal ? Code::equal : order, a, b);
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

  /// A node's value if p and j are both lessened by j, where sums alone lead to it from them.
  std::optional<Value> shifted(Id id, Lane lane) {
    const Level level = out_.level_of(values_[id]);
    if (level == Level::uniform || level == Level::diagonal) return out_.convert(values_[id], lane);
    if (graph_[id].op == Op::query) return out_.source(Code::distance, Level::diagonal, lane);
    if (graph_[id].op == Op::key) return out_.integer(0, lane);
    const auto sum = shifted_sums_.find({id, lane});
    return sum == shifted_sums_.end() ? std::nullopt : std::optional(sum->second);
  }

  /// The shifted sum, or else difference, of a node's operands. Integers wrap, so it is right in
  /// any lane that holds it, even if that lane does not hold its terms.
  std::optional<Value> shifted_sum(const Node& node, Lane lane) {
    const Value zero = out_.integer(0, lane);
    const auto a = node.op == Op::negate ? zero : shifted(node.operands.front(), lane);
    const auto b = shifted(node.operands.back(), lane);
    if (!a || !b) return std::nullopt;
    if (b->step == zero.step) return a;
    return out_.emit(node.op == Op::add ? Code::add : Code::subtract, *a, *b);
  }

  /// Moves a sum or a comparison that depends only on p - j to the diagonals, and with it all that
  /// follows from it alone: a tile has far fewer diagonals than pairs.
  void move_to_diagonals(Id id) {
    const Node& node = graph_[id];
    if (node.operands.empty() || graph_[node.operands[0]].type != Type::integer) return;
    const bool is_due = form_.variations[id] == expr::Variation::by_diagonal &&
                        out_.level_of(values_[id]) == Level::pair;
    if (node.op == Op::add || node.op == Op::subtract || node.op == Op::negate) {
      for (const Lane lane : {Lane::i32, Lane::i64}) {
        const std::optional<Value> sum = shifted_sum(node, lane);
        if (sum) shifted_sums_.emplace(std::pair(id, lane), *sum);
        if (sum && is_due && lane == lane_of(id)) values_[id] = *sum;
      }
    } else if (is_due && is_comparison(node.op)) {
      const auto is_small = [&](Id operand) { return fits(form_.bounds[operand], 30); };
      const Lane lane = std::ranges::all_of(node.operands, is_small) ? Lane::i32 : Lane::i64;
      if (const std::optional<Value> difference = shifted_sum(node, lane)) {
        values_[id] = compared(node.op, *difference, out_.integer(0, lane));
      }
    }
  }

  const expr::NormalForm form_;
  const expr::Graph& graph_;
  const Setting& setting_;
  std::optional<Id> grad_out_;
  std::vector<bool> decisive_;
  std::vector<Value> values_;
  std::map<std::pair<Id, Lane>, Value> shifted_sums_;
  Assembler out_;
};

}  // namespace

Listing lower(const expr::Graph& function, const Setting& setting, expr::Faults faults) {
  return Lowering(function, setting, faults, std::nullopt).finish(function.size() - 1);
}

Listing lower(const expr::Derivative& derivative, const Setting& setting) {
  Lowering lowering(derivative.graph, setting, expr::Faults::ignored, derivative.grad_out);
  for (const auto& term : derivative.by_reads) lowering.add_to_gradient(term);
  return std::move(lowering).finish(derivative.by_score);
}

}  // namespace rapt::cpu
