#include "cuda/jit/function_text.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "expr/derivative.hpp"
#include "expr/signature.hpp"

namespace rapt::cuda {
namespace {

using expr::Id;
using expr::Node;
using expr::Op;
using expr::Type;

/// A function is copied for each of a thread's pairs. Past about this many instructions, that
/// would take longer to compile than a call costs to run.
constexpr int max_inlined_cost = 120;

std::string literal(Index bits) { return text("Index(", static_cast<std::uint64_t>(bits), "ULL)"); }
std::string element(DType dtype) { return text("Element{", static_cast<int>(dtype), "}"); }

std::string value_in(std::string_view word, Type type) {
  if (!is_real(type)) return std::string(word);
  return text(type == Type::f32 ? "float_in(" : "double_of_bits(", word, ")");
}

/// What the two printers share. Node n's value is `vn`.
class Printer {
 protected:
  Printer(const expr::Graph& graph, const FunctionPlan& plan) : graph_(graph), plan_(plan) {}

  static std::string name(Id id) { return text("v", id); }

  /// Its operands, each after a comma.
  static std::string operands_of(const Node& node) {
    std::string list;
    for (const Id operand : node.operands) list += text(", ", name(operand));
    return list;
  }

  std::string table_of(const Node& read) const {
    return text("words + ", plan_.word_of_table(read.table));
  }

  /// The word that holds a constant, or a table's one entry.
  std::optional<std::string> word_for(Id id) const {
    const Node& node = graph_[id];
    if (const FunctionPlan::Constant* known = plan_.constant(id)) {
      return known->word ? text("words[", *known->word, "]") : literal(known->literal);
    }
    // Only a derivative's own constants are not in the plan.
    if (node.op == Op::constant) return literal(word_of(node.type, node.value));
    if (node.op != Op::read || !FunctionPlan::is_passed_by_value(graph_.tables()[node.table])) {
      return {};
    }
    return text("words[", plan_.word_of_table(node.table), "]");
  }

  /// The nodes that `answers` need, in order. A constant needs none.
  std::vector<Id> needed_for(const std::vector<Id>& answers) const {
    std::vector<bool> is_needed(graph_.size());
    for (const Id answer : answers) is_needed[answer] = true;
    std::vector<Id> needed;
    for (Id id = graph_.size() - 1; id >= 0; --id) {
      if (!is_needed[id]) continue;
      needed.push_back(id);
      if (plan_.constant(id) != nullptr) continue;
      for (const Id operand : graph_[id].operands) is_needed[operand] = true;
    }
    std::ranges::reverse(needed);
    return needed;
  }

  void declare(std::string_view type, std::string_view variable, std::string_view value) {
    body_ += text("  [[maybe_unused]] const ", type, " ", variable, " = ", value, ";\n");
  }

  const expr::Graph& graph_;
  const FunctionPlan& plan_;
  std::string body_;
};

/// The function at one point, with no branch. Node n's fault is `fn`, if it can have one.
class ValuePrinter : Printer {
 public:
  ValuePrinter(const expr::Graph& graph, const FunctionPlan& plan, const std::vector<Id>& answers,
               Id upstream = -1)
      : Printer(graph, plan), upstream_(upstream), has_fault_(graph.size()) {
    for (const Id id : needed_for(answers)) print(id);
  }

  /// The whole function, given its signature and its last statements.
  std::string define(std::string_view signature, std::string_view ending) const {
    return text(cost_ > max_inlined_cost ? "static RAPT_OUTLINE " : "RAPT_INLINE ", signature,
                " {\n", body_, ending, "}\n");
  }

  std::string answer() const {
    return text("  return {", name(graph_.size() - 1), ", ", fault(graph_.size() - 1), "};\n");
  }

 private:
  std::string_view type_of(Id id) const {
    switch (graph_[id].type) {
      case Type::boolean: return "bool";
      case Type::integer: return plan_.is_narrow(id) ? "int" : "Index";
      case Type::f32: return "float";
      default: return "double";
    }
  }

  std::string fault(Id id) const { return has_fault_[id] ? text("f", id) : "false"; }

  void print(Id id) {
    const Node& node = graph_[id];
    const bool is_constant = plan_.constant(id) != nullptr;
    if (node.op == Op::read) {
      declare("Entry", text("e", id), text("Entry(", table_of(node), operands_of(node), ")"));
    }
    const auto word = word_for(id);
    declare(type_of(id), name(id),
            text(type_of(id), "(", word ? value_in(*word, node.type) : value_of(id), ")"));
    if (const std::string condition = is_constant ? "" : fault_of(id); !condition.empty()) {
      declare("bool", text("f", id), condition);
      has_fault_[id] = true;
    }
    cost_ += is_constant ? 0 : cost_of(id);
  }

  int cost_of(Id id) const {
    const Node& node = graph_[id];
    const bool is_long = node.op == Op::power || node.op == Op::sin || node.op == Op::cos;
    const bool is_series = node.op >= Op::sqrt && node.op <= Op::atan;
    const bool is_wide = node.type == Type::f64 || plan_.is_decisive(id);
    if (is_long || (is_series && is_wide) || plan_.may_divide_by_zero(id)) return 100;
    if (node.op == Op::floor_divide || node.op == Op::remainder)
      return is_real(node.type) ? 100 : 20;
    return is_series || node.op == Op::divide ? 15 : node.op == Op::read ? 8 : 1;
  }

  std::string value_of(Id id) const {
    const Node& node = graph_[id];
    switch (node.op) {
      case Op::batch: return "at.b";
      case Op::head: return "at.h";
      case Op::query: return "at.p";
      case Op::key: return "at.j";
      case Op::score: return id == upstream_ ? "upstream" : "score";
      case Op::read:
        return text(is_real(node.type) ? text("read_float<", type_of(id), ">") : "read_integer",
                    "(e", id, ".address(), ", element(graph_.tables()[node.table].dtype), ")");
      case Op::convert: return converted(node);
      default: break;
    }
    std::string a = name(node.operands.front());
    const std::string b = name(node.operands.back());
    switch (node.op) {
      case Op::detach: return a;
      case Op::where: return text(a, " ? ", name(node.operands[1]), " : ", b);
      case Op::equal: return text(a, " == ", b);
      case Op::not_equal: return text(a, " != ", b);
      case Op::less: return text(a, " < ", b);
      case Op::less_equal: return text(a, " <= ", b);
      case Op::bit_not: return text(node.type == Type::boolean ? "!" : "~", a);
      case Op::bit_and: return text(a, " & ", b);
      case Op::bit_or: return text(a, " | ", b);
      case Op::bit_xor: return text(a, " ^ ", b);
      default: return is_real(node.type) ? on_reals(id, a, b) : on_integers(id);
    }
  }

  std::string converted(const Node& node) const {
    const Id from = node.operands[0];
    std::string x = name(from);
    if (node.dtype == DType::boolean) return text(x, " != 0");
    if (node.dtype == DType::f16 || node.dtype == DType::bf16) {
      return text("to_", node.dtype, "(float(", x, "))");
    }
    if (is_real(node.type)) return x;
    return text("std::", node.dtype, "_t(",
                is_real(graph_[from].type) ? text("arithmetic::truncate(", x, ")") : x, ")");
  }

  /// In 32 bits if the operands and the result all fit.
  std::string on_integers(Id id) const {
    const Node& node = graph_[id];
    const auto is_narrow = [&](Id each) { return plan_.is_narrow(each); };
    const std::string_view type =
        is_narrow(id) && std::ranges::all_of(node.operands, is_narrow) ? "int(" : "Index(";
    return text("arithmetic::", expr::signature_of(node.op).name, "(", type, name(node.operands[0]),
                ")", node.operands.size() == 1 ? "" : text(", ", type, name(node.operands[1]), ")"),
                ")");
  }

  std::string on_reals(Id id, const std::string& a, const std::string& b) const {
    const Op op = graph_[id].op;
    // The library's functions may be off in the last place.
    const std::string_view type = plan_.is_decisive(id) ? "double" : type_of(id);
    switch (op) {
      case Op::negate: return text("-", a);
      case Op::abs: return text("fabs(", a, ")");
      case Op::add: return text(a, " + ", b);
      case Op::subtract: return text(a, " - ", b);
      case Op::multiply: return text(a, " * ", b);
      case Op::divide: return text(a, " / ", b);
      case Op::floor: return text("floor(", a, ")");
      case Op::round: return text("rint(", a, ")");
      case Op::sqrt: return text("sqrt(", a, ")");
      case Op::floor_divide:
        return text("arithmetic::real_floor_divide(", a, ", ", b, ", fmod(", a, ", ", b, "))");
      case Op::remainder:
        return text("arithmetic::floored_remainder(fmod(", a, ", ", b, "), ", b, ")");
      case Op::minimum:
      case Op::maximum:
      case Op::chain:
        return text("arithmetic::", expr::signature_of(op).name, "(", a, ", ", b, ")");
      case Op::power: return text("pow(", type, "(", a, "), ", type, "(", b, "))");
      case Op::sigmoid: return text("sigmoid(", type, "(", a, "))");
      default: return text(expr::signature_of(op).name, "(", type, "(", a, "))");
    }
  }

  /// Empty if it has none.
  std::string fault_of(Id id) const {
    const Node& node = graph_[id];
    std::string any;
    const auto add = [&](const std::string& cause) { any += any.empty() ? cause : " || " + cause; };
    for (const Id operand : node.operands) {
      if (has_fault_[operand]) add(fault(operand));
    }
    if (!any.empty() && node.op == Op::where) {
      return text(fault(node.operands[0]), " || (", name(node.operands[0]), " ? ",
                  fault(node.operands[1]), " : ", fault(node.operands[2]), ")");
    }
    if (!any.empty() && node.type == Type::boolean &&
        (node.op == Op::bit_and || node.op == Op::bit_or)) {
      const auto is_open = [&](Id operand) {
        return text("(", fault(operand), node.op == Op::bit_and ? " || " : " || !", name(operand),
                    ")");
      };
      return text("(", any, ") && ", is_open(node.operands[0]), " && ", is_open(node.operands[1]));
    }
    if (node.op == Op::read && !node.operands.empty()) add(text("e", id, ".is_faulty()"));
    if (plan_.may_divide_by_zero(id)) add(text(name(node.operands[1]), " == 0"));
    return any;
  }

  Id upstream_;
  std::vector<bool> has_fault_;
  int cost_ = 0;
};

/// A mask over a box of points. Where it might fault, only its points can tell.
class VisibilityPrinter : Printer {
 public:
  VisibilityPrinter(const expr::Graph& graph, const FunctionPlan& plan) : Printer(graph, plan) {
    for (const Id id : needed_for({graph.size() - 1})) print(id);
  }

  std::string define() const {
    const std::string answer = name(graph_.size() - 1);
    return text(graph_.size() > max_inlined_cost ? "static RAPT_OUTLINE" : "RAPT_INLINE",
                " Visibility mask_visibility([[maybe_unused]] const Index* words, [[maybe_unused]] "
                "Box box) {\n",
                body_, "  return ", doubts_, " ? Visibility::partial : visibility_of(", answer,
                ".high != 0, ", answer, ".low != 0);\n}\n");
  }

 private:
  void print(Id id) {
    const Node& node = graph_[id];
    declare("Interval", name(id), is_real(node.type) ? "{}" : interval_of(id));
    if (plan_.constant(id) != nullptr) return;
    if (node.op == Op::read) {
      doubts_ += text(" || may_miss_table(", table_of(node), operands_of(node), ")");
    } else if (plan_.may_divide_by_zero(id)) {
      doubts_ += text(" || ", name(node.operands[1]), ".has(0)");
    }
  }

  std::string interval_of(Id id) const {
    const Node& node = graph_[id];
    if (const auto word = word_for(id)) return text("bound::single(", *word, ")");
    const auto call = [&](std::string_view function) {
      return text("bound::", function, "(", operands_of(node).substr(2), ")");
    };
    const bool is_bool = node.type == Type::boolean;
    switch (node.op) {
      case Op::batch: return "box.b";
      case Op::head: return "box.h";
      case Op::query: return "box.p";
      case Op::key: return "box.j";
      case Op::read:
        return text("entries_of<", element(graph_.tables()[node.table].dtype), ">(", table_of(node),
                    operands_of(node), ")");
      case Op::convert:
        return text("bound::narrowed(", name(node.operands[0]), ", ", element(node.dtype), ")");
      case Op::where: return text("either(", operands_of(node).substr(2), ")");
      case Op::detach: return name(node.operands[0]);
      case Op::bit_not: return is_bool ? call("opposite") : "{}";
      case Op::bit_and: return call(is_bool ? "minimum" : "bit_and");
      case Op::bit_or: return is_bool ? call("maximum") : "{}";
      case Op::bit_xor: return is_bool ? call("not_equal") : "{}";
      case Op::shift_left:
      case Op::power: return "{}";
      default: return call(expr::signature_of(node.op).name);
    }
  }

  std::string doubts_ = "false";
};

constexpr std::string_view mask_signature =
    "Answer<bool> mask_function([[maybe_unused]] const Index* words, [[maybe_unused]] Point at)";
constexpr std::string_view score_signature =
    "Answer<Real> score_function([[maybe_unused]] const Index* words, [[maybe_unused]] Point at, "
    "[[maybe_unused]] Real score)";
constexpr std::string_view derivative_signature =
    "Real score_derivative([[maybe_unused]] const Index* words, [[maybe_unused]] Point at, "
    "[[maybe_unused]] Real score, [[maybe_unused]] Real upstream, [[maybe_unused]] bool in_charge, "
    "[[maybe_unused]] TableSums& sums)";

std::string no_derivative() {
  return text("RAPT_INLINE ", derivative_signature, " { return upstream; }\n");
}

std::string print_derivative(const expr::Graph& function, const FunctionPlan& plan,
                             const std::vector<bool>& wanted) {
  const expr::Derivative derivative = differentiate(function, wanted);
  std::vector<Id> answers{derivative.by_score};
  std::string ending;
  for (int n = 0; const auto& [read, gradient] : derivative.by_reads) {
    answers.insert(answers.end(), {read, gradient});
    ending += text("  if (in_charge) sums.add<", n++, ">(e", read, ", v", gradient, ");\n");
  }
  ending += text("  return v", derivative.by_score, ";\n");
  return ValuePrinter(derivative.graph, plan, answers, derivative.upstream)
      .define(derivative_signature, ending);
}

}  // namespace

std::string print_mask(const expr::Graph& function, const FunctionPlan& plan) {
  const ValuePrinter values(function, plan, {function.size() - 1});
  return values.define(mask_signature, values.answer()) +
         VisibilityPrinter(function, plan).define();
}

std::string print_no_mask() {
  return text(
      "RAPT_INLINE ", mask_signature, " { return {true, false}; }\n",
      "RAPT_INLINE Visibility mask_visibility(const Index*, Box) { return Visibility::full; }\n");
}

std::string print_score(const expr::Graph& function, const FunctionPlan& plan,
                        const std::vector<bool>* wanted) {
  const ValuePrinter values(function, plan, {function.size() - 1});
  return values.define(score_signature, values.answer()) +
         (wanted == nullptr ? no_derivative() : print_derivative(function, plan, *wanted));
}

std::string print_no_score() {
  return text("RAPT_INLINE ", score_signature, " { return {score, false}; }\n", no_derivative());
}

bool may_miss_a_table(const expr::Graph& function) {
  return std::ranges::any_of(function.nodes(), [](const Node& node) {
    return node.op == Op::read && !node.operands.empty();
  });
}

bool may_fault(const expr::Graph& function, const FunctionPlan& plan) {
  for (Id id = 0; id < function.size(); ++id) {
    if (plan.may_divide_by_zero(id)) return true;
  }
  return may_miss_a_table(function);
}

}  // namespace rapt::cuda
