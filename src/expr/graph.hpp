// A mask or score function as data: a list of typed operations, each on earlier ones.
//
// Operations mean what they do in PyTorch on a CPU. Operands have one type, so promotion has
// already happened, by `convert`. Integers have 64 bits and wrap. A float32 operation rounds its
// exact result once. Any operation on a faulty value is faulty, unless its comment says otherwise.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/index.hpp"
#include "expr/op.hpp"
#include "rapt/tensor.hpp"

namespace rapt::expr {

/// A node's place in its graph.
using Id = std::int32_t;

inline constexpr Id max_nodes = 1 << 16;
inline constexpr int max_tables = 1 << 10;

/// The member in use follows from a Type. A bool is 0 or 1, and a float32 is exact as a double.
struct Value {
  std::int64_t integer = 0;
  double real = 0;
};

/// The arguments that a node depends on, a bit for each.
using Uses = std::uint8_t;
inline constexpr Uses uses_batch = 1;
inline constexpr Uses uses_head = 2;
inline constexpr Uses uses_query = 4;
inline constexpr Uses uses_key = 8;
inline constexpr Uses uses_score = 16;

/// A node's operands. They lie in place, so that a graph is copied in one piece.
class Operands {
 public:
  Operands() = default;
  /// No node has more operands than a table has axes.
  explicit Operands(std::span<const Id> ids) : size_(ids.size()) {
    std::ranges::copy(ids, ids_.begin());
  }

  std::size_t size() const noexcept { return size_; }
  bool empty() const noexcept { return size_ == 0; }
  Id operator[](std::size_t n) const noexcept { return ids_[n]; }
  Id front() const noexcept { return ids_[0]; }
  Id back() const noexcept { return ids_[size_ - 1]; }
  const Id* begin() const noexcept { return ids_.data(); }
  const Id* end() const noexcept { return begin() + size_; }
  Id* begin() noexcept { return ids_.data(); }
  Id* end() noexcept { return begin() + size_; }

 private:
  std::size_t size_ = 0;
  std::array<Id, Dims::capacity> ids_{};
};

struct Node {
  Op op;
  Type type;
  Uses uses = 0;
  DType dtype = DType::boolean;  ///< For `convert`: the type whose values the result is held to.
  int table = 0;                 ///< For `read`.
  Value value{};                 ///< For `constant`.
  Operands operands{};
};

static_assert(sizeof(Node) == 8 + sizeof(Value) + sizeof(Operands),
              "A node has no padding, so that its bytes can be a cache's key.");

/// The types of operands that an operation accepts.
enum class Takes : std::uint8_t { anything, bits, integers, numbers, floats };

struct Signature {
  Op op;
  std::string_view name;
  int operands;  ///< A read's number depends on its table.
  Takes takes;
};

const Signature& signature_of(Op op) noexcept;
std::optional<Op> op_named(std::string_view name) noexcept;

inline bool is_argument(Op op) noexcept { return op <= Op::score; }
inline bool is_comparison(Op op) noexcept { return op >= Op::equal && op <= Op::less_equal; }
inline bool is_real(Type type) noexcept { return type == Type::f32 || type == Type::f64; }

/// Whether a second operand of 0 is a fault.
inline bool divides_integers(const Node& node) noexcept {
  return node.type == Type::integer && (node.op == Op::floor_divide || node.op == Op::remainder);
}

/// The type in which an array's elements are computed. uint64 has none, and throws.
Type type_of(DType dtype);

/// The widest DType of a type.
DType dtype_of(Type type) noexcept;

/// A graph is always well typed: each function that adds a node checks it, and throws
/// ArgumentTypeError or, past the limits, ArgumentError. It merges and folds nothing.
class Graph {
 public:
  /// The table's memory is checked, but stays the caller's. Returns its number.
  int add_table(const TensorView& table);

  /// One of batch, head, query and key.
  Id argument(Op op);
  Id score(Type type = Type::f32);
  Id constant(Type type, Value value);
  Id integer(std::int64_t value) { return constant(Type::integer, {.integer = value}); }
  Id convert(Id x, DType dtype);
  Id read(int table, std::span<const Id> indices);
  /// Any other operation.
  Id apply(Op op, std::initializer_list<Id> operands);
  /// A node like `node`, perhaps from another graph with the same tables, on other operands.
  Id copy(const Node& node, std::span<const Id> operands);

  /// Raises the limit, for a graph that is derived from a function within it.
  void allow_nodes(Id most) noexcept { most_nodes_ = most; }

  Id size() const noexcept { return static_cast<Id>(nodes_.size()); }
  const Node& operator[](Id id) const noexcept { return nodes_[id]; }
  std::span<const Node> nodes() const noexcept { return nodes_; }

  /// A function's answer is its last node.
  const Node& result() const noexcept { return nodes_.back(); }

  std::span<const TensorView> tables() const noexcept { return tables_; }
  /// A table may be pointed at other memory, but its type and shape must stay.
  std::span<TensorView> tables() noexcept { return tables_; }
  /// Takes as many other tables, of the same types and ranks.
  void replace_tables(std::span<const TensorView> tables);

  friend Graph pruned(const Graph& graph, Id answer);

 private:
  Id add(Node node);
  Type type_at(Id operand) const;
  Id operation(Op op, std::span<const Id> operands);

  Id most_nodes_ = max_nodes;
  std::vector<Node> nodes_;
  std::vector<TensorView> tables_;
};

/// Keeps the nodes that `answer` needs, in their order, so that it is the last. Every table stays.
Graph pruned(const Graph& graph, Id answer);

/// A score function, for scores of type `type`, with an answer of that type. Functions are written
/// for float32 scores; for float64, the float32 nodes that depend on the score are widened, and
/// what was converted to float32 for them, such as a constant, keeps all its digits.
Graph for_scores_of(Type type, const Graph& function);

}  // namespace rapt::expr
