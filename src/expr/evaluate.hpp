// A function's value at one point. This is the definition that the faster evaluators must match.
#pragma once

#include <span>
#include <string_view>

#include "expr/graph.hpp"

namespace rapt::expr {

struct Point {
  Index batch = 0;
  Index head = 0;
  Index query = 0;
  Index key = 0;
  double score = 0;
};

struct Outcome {
  static constexpr Id sound = -1;

  Value value{};
  Id fault = sound;  ///< The read or division that went wrong, if this value is faulty.
};

/// A node that is neither an argument nor a read, on sound operands of type `operand_type`. An
/// integer division by zero gives 0.
Value apply(const Node& node, Type operand_type, std::span<const Value> operands) noexcept;

/// The entry that lies `offset` elements from a table's first.
Value entry_of(const TensorView& table, Index offset) noexcept;

/// Fills in every node's outcome, and returns the last. It allocates nothing.
Outcome evaluate(const Graph& graph, const Point& point, std::span<Outcome> outcomes) noexcept;

/// Throws what is due for an answer that is faulty at `point`: IndexError for a read, with the
/// index, the table's shape and the point, or ArgumentError for a division by zero. `name` is the
/// argument that held the function.
[[noreturn]] void raise_fault(std::string_view name, const Graph& graph, const Point& point);

}  // namespace rapt::expr
