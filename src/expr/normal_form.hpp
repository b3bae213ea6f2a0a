// The form in which the mask's evaluator, the CPU's programs and the GPU's source take a function.
//
// In it every operation is total: a read out of range or a division by zero gives some value, and
// ordinary bool nodes tell whether such a value reaches the answer. evaluate.hpp, which is the
// definition and the reference's evaluator, does not use it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "expr/bounds.hpp"

namespace rapt::expr {

/// How a node varies with the query and the key. Most have far fewer values than there are pairs.
enum class Variation : std::uint8_t {
  none,
  by_row,
  by_key,
  by_diagonal,  ///< The node depends on p - j, and on p and j in no other way.
  by_pair,      ///< Every node that has such an operand varies by pair too.
};

enum class Faults : std::uint8_t { ignored, tracked };

/// A function, and what holds for each of its nodes throughout a region.
struct NormalForm {
  /// Without `extremes`, nothing is assumed of the tables' entries.
  NormalForm(Graph function, const Region& region, TableExtremes* extremes, Faults faults);

  /// Whether 32 bits hold an integer node and its negative.
  bool is_narrow(Id id) const noexcept { return fits(bounds[id], 31); }

  /// Whether the answer may be faulty in a part of the region, given each node's bounds there.
  bool may_fault(std::span<const Bounds> within) const noexcept {
    return fault && within[*fault].high.integer != 0;
  }

  Graph graph;  ///< The function's nodes, under their own numbers, and then those of the fault.
  Id answer;
  std::optional<Id> fault;  ///< True where the answer is faulty. It is absent if none can be.
  std::vector<Bounds> bounds;
  std::vector<Variation> variations;
};

/// Adds the nodes that carry faults to the answer, and returns the answer's if it has one.
/// `own_fault` may add and return a node that is true where a node fails on sound operands.
std::optional<Id> add_faults(Graph& graph, const std::function<std::optional<Id>(Id)>& own_fault);

/// Which nodes decide something that a last bit could flip, such as a bucket's number. They must be
/// exactly what PyTorch computes. What depends on the score is never that exact anyway.
std::vector<bool> find_decisive(const Graph& graph);

}  // namespace rapt::expr
