#include "cuda/jit/function_text.hpp"

#include <algorithm>
#include <functional>
#include <map>

#include "base/text.hpp"
#include "cuda/runtime/memo.hpp"
#include "expr/derivative.hpp"
#include "expr/normal_form.hpp"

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

  /// A node's operands, each after a comma.
  static std::string operands_of(const Node& node) {
    std::string list;
    for (const Id operand : node.operands) list += text(", ", name(operand));
    return list;
  }

  std::string table_of(const Node& read) const {
    return text("arguments + ", plan_.word_of_table(read.table));
  }

  /// The word that holds a constant, or a table's one entry.
  std::optional<std::string> word_for(Id id) const {
    const Node& node = graph_[id];
    if (const FunctionPlan::Constant* known = plan_.constant(id)) {
      return known->word ? text("arguments[", *known->word, "]") : literal(known->literal);
    }
    // The plan lacks only the constants that a derivative or a fault adds.
    if (node.op == Op::constant) return literal(word_of(node.type, node.value));
    if (node.op != Op::read || !FunctionPlan::is_passed_by_value(graph_.tables()[node.table])) {
      return {};
    }
    return text("arguments[", plan_.word_of_table(node.table), "]");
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

/// A function with the nodes that carry its faults. Sizes and constants arrive at run time, so each
/// cause of a fault is a leaf that stands for a test in the source.
struct Checked {
  expr::Graph graph;
  Id answer;
  std::optional<Id> fault{};
  std::map<Id, std::string> tests{};
};

Checked with_faults(const expr::Graph& function, const FunctionPlan& plan) {
  Checked checked{function, function.size() - 1};
  checked.fault = add_faults(checked.graph, [&](Id id) -> std::optional<Id> {
    const Node& node = function[id];
    const bool is_indexed = node.op == Op::read && !node.operands.empty();
    if (!is_indexed && !plan.may_divide_by_zero(id)) return std::nullopt;
    const Id leaf = checked.graph.constant(Type::boolean, {});
    checked.tests[leaf] =
        is_indexed ? text("e", id, ".is_faulty()") : text("v", node.operands[1], " == 0");
    return leaf;
  });
  return checked;
}

/// The function at one point, with no branch.
class ValuePrinter : Printer {
 public:
  ValuePrinter(const expr::Graph& graph, const FunctionPlan& plan, const std::vector<Id>& answers,
               Id grad_out = -1)
      : Printer(graph, plan), grad_out_(grad_out) {
    for (const Id id : needed_for(answers)) {
      print(id);
      if (plan.constant(id) == nullptr) cost_ += cost_of(id);
    }
  }

  /// Prints the nodes of the fault, which follow the function's and count for nothing beside them.
  std::string answer_of(const Checked& checked) {
    if (!checked.fault) return text("  return {", name(checked.answer), ", false};\n");
    for (const Id id : needed_for({*checked.fault})) {
      if (id <= checked.answer) continue;
      const auto test = checked.tests.find(id);
      test == checked.tests.end() ? print(id) : declare("bool", name(id), test->second);
    }
    return text("  return {", name(checked.answer), ", ", name(*checked.fault), "};\n");
  }

  /// The whole function, given its signature and its last statements.
  std::string define(std::string_view signature, std::string_view ending) const {
    return text(cost_ > max_inlined_cost ? "static RAPT_OUTLINE " : "RAPT_INLINE ", signature,
                " {\n", body_, ending, "}\n");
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

  void print(Id id) {
    const Node& node = graph_[id];
    if (node.op == Op::read) {
      declare("Entry", text("e", id), text("Entry(", table_of(node), operands_of(node), ")"));
    }
    const auto word = word_for(id);
    declare(type_of(id), name(id),
            text(type_of(id), "(", word ? value_in(*word, node.type) : value_of(id), ")"));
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
      case Op::score: return id == grad_out_ ? "grad_out" : "score";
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

  /// The operation has 32 bits if the operands and the result all fit.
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

  Id grad_out_;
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
    return text(
        graph_.size() > max_inlined_cost ? "static RAPT_OUTLINE" : "RAPT_INLINE",
        " Visibility mask_visibility([[maybe_unused]] const Index* arguments, [[maybe_unused]] "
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
    "Answer<bool> mask_function([[maybe_unused]] const Index* arguments, [[maybe_unused]] Point "
    "at)";
constexpr std::string_view score_signature =
    "Answer<Real> score_function([[maybe_unused]] const Index* arguments, [[maybe_unused]] Point "
    "at, "
    "[[maybe_unused]] Real score)";
constexpr std::string_view derivative_signature =
    "Real score_derivative([[maybe_unused]] const Index* arguments, [[maybe_unused]] Point at, "
    "[[maybe_unused]] Real score, [[maybe_unused]] Real grad_out, [[maybe_unused]] bool in_charge, "
    "[[maybe_unused]] TableSums& sums)";

std::string print_function(std::string_view signature, const expr::Graph& function,
                           const FunctionPlan& plan) {
  const Checked checked = with_faults(function, plan);
  ValuePrinter values(checked.graph, plan, {checked.answer});
  const std::string ending = values.answer_of(checked);
  return values.define(signature, ending);
}

std::string no_derivative() {
  return text("RAPT_INLINE ", derivative_signature, " { return grad_out; }\n");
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
  return ValuePrinter(derivative.graph, plan, answers, derivative.grad_out)
      .define(derivative_signature, ending);
}

/// Forms may differ where the text does not, and then they must still share their kernels.
const std::string& source_for(const std::string& form, const std::function<std::string()>& print) {
  // These are never destroyed, since other threads may still be in a call while the process exits.
  static auto* const by_form = new Memo<std::string, const std::string*>();
  static auto* const by_text = new Memo<std::string, std::string>();
  return *by_form->get(form, [&] {
    const std::string printed = print();
    return &by_text->get(printed, [&]() -> const std::string& { return printed; });
  });
}

}  // namespace

std::string print_mask(const expr::Graph& function, const FunctionPlan& plan) {
  return print_function(mask_signature, function, plan) +
         VisibilityPrinter(function, plan).define();
}

std::string print_no_mask() {
  return text(
      "RAPT_INLINE ", mask_signature, " { return {true, false}; }\n",
      "RAPT_INLINE Visibility mask_visibility(const Index*, Box) { return Visibility::full; }\n");
}

std::string print_score(const expr::Graph& function, const FunctionPlan& plan,
                        const std::vector<bool>* wanted) {
  return print_function(score_signature, function, plan) +
         (wanted == nullptr ? no_derivative() : print_derivative(function, plan, *wanted));
}

std::string print_no_score() {
  return text("RAPT_INLINE ", score_signature, " { return {score, false}; }\n", no_derivative());
}

const std::string& mask_source(const expr::Graph& function, const FunctionPlan& plan) {
  return source_for(plan.form() + 'm', [&] { return print_mask(function, plan); });
}

const std::string& score_source(const expr::Graph& function, const FunctionPlan& plan,
                                const std::vector<bool>* wanted) {
  std::string form = plan.form() + (wanted == nullptr ? 's' : 'd');
  if (wanted != nullptr) form.append(wanted->begin(), wanted->end());
  return source_for(form, [&] { return print_score(function, plan, wanted); });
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
