#include "expr/text_form.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <vector>

#include "base/text.hpp"

namespace rapt::expr {
namespace {

constexpr std::size_t digits_of_real = 16;

/// Hands out the tokens of one node.
class Tokens {
 public:
  Tokens(Id id, std::string_view node) : id_(id), node_(node) {}

  bool done() const { return next_ > node_.size(); }

  std::string_view word() {
    if (done()) refuse("it ends too soon");
    const std::size_t end = std::min(node_.find(' ', next_), node_.size());
    const std::string_view found = node_.substr(next_, end - next_);
    next_ = end + 1;
    return found;
  }

  template <class Number>
  Number number(std::string_view digits, int base = 10) const {
    Number value = 0;
    const char* first = std::to_address(digits.begin());
    const char* last = first + digits.size();
    const auto [end, error] = std::from_chars(first, last, value, base);
    if (error != std::errc{} || end != last) refuse("a number is malformed or too large");
    return value;
  }

  [[noreturn]] void refuse(std::string_view reason) const {
    // Damaged text may be long, and need not be valid UTF-8.
    std::string shown(node_.substr(0, 48));
    std::replace_if(shown.begin(), shown.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    fail("The text of a mask or score function is damaged at operation ", id_, ", \"", shown,
         shown.size() < node_.size() ? "..." : "", "\": ", reason, ".");
  }

 private:
  Id id_;
  std::string_view node_;
  std::size_t next_ = 0;
};

DType dtype_from(Tokens& tokens) {
  const std::optional<DType> dtype = dtype_named(tokens.word());
  if (!dtype) tokens.refuse("no type has that name");
  return *dtype;
}

/// All of a node that comes before its operands.
Node heading_from(Tokens& tokens) {
  const std::string_view name = tokens.word();
  if (name == "int" || name == "bool") {
    const auto value = tokens.number<std::int64_t>(tokens.word());
    if (name == "bool" && value != 0 && value != 1) tokens.refuse("a bool is 0 or 1");
    const Type type = name == "int" ? Type::integer : Type::boolean;
    return {.op = Op::constant, .type = type, .value = {.integer = value}};
  }
  if (name == "real") {
    const std::string_view digits = tokens.word();
    if (digits.size() != digits_of_real) tokens.refuse("a real has 16 hexadecimal digits");
    const auto value = std::bit_cast<double>(tokens.number<std::uint64_t>(digits, 16));
    return {.op = Op::constant, .type = Type::f64, .value = {.real = value}};
  }
  const std::optional<Op> op = op_named(name);
  if (!op || *op == Op::constant) tokens.refuse("no operation has that name");
  Node node{*op, Type::f32};  // Only the score keeps this type. The graph works out the others'.
  if (*op == Op::convert) node.dtype = dtype_from(tokens);
  if (*op == Op::read) node.table = tokens.number<int>(tokens.word());
  return node;
}

std::string heading_of(const Node& node) {
  if (node.op == Op::convert) return text("convert ", node.dtype);
  if (node.op == Op::read) return text("read ", node.table);
  if (node.op != Op::constant) return text(signature_of(node.op).name);
  if (!is_real(node.type)) {
    return text(node.type == Type::boolean ? "bool " : "int ", node.value.integer);
  }
  std::string heading = "real ";
  const auto bits = std::bit_cast<std::uint64_t>(node.value.real);
  for (int shift = 60; shift >= 0; shift -= 4) heading += "0123456789abcdef"[bits >> shift & 15];
  return heading;
}

}  // namespace

std::optional<DType> dtype_named(std::string_view name) noexcept {
  for (int n = 0; n <= static_cast<int>(DType::f64); ++n) {
    if (name_of(static_cast<DType>(n)) == name) return static_cast<DType>(n);
  }
  return std::nullopt;
}

Graph parse(std::string_view words, std::span<const TensorView> tables) {
  Graph graph;
  for (const TensorView& table : tables) graph.add_table(table);
  std::vector<Id> operands;
  for (std::size_t begin = 0; begin <= words.size();) {
    const std::size_t end = std::min(words.find(';', begin), words.size());
    Tokens node(graph.size(), words.substr(begin, end - begin));
    const Node heading = heading_from(node);
    for (operands.clear(); !node.done(); operands.push_back(node.number<Id>(node.word()))) {
      if (operands.size() == Dims::capacity) node.refuse("it has too many operands");
    }
    graph.copy(heading, operands);
    begin = end + 1;
  }
  return graph;
}

std::string print(const Graph& graph) {
  std::string words;
  for (const Node& node : graph.nodes()) {
    if (!words.empty()) words += ';';
    words += heading_of(node);
    for (const Id operand : node.operands) words += text(" ", operand);
  }
  return words;
}

}  // namespace rapt::expr
