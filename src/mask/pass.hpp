// Computes one node of a mask function on some lines of a block.
#pragma once

#include "expr/graph.hpp"
#include "mask/node_values.hpp"

namespace rapt::mask {

struct Pass {
  const expr::Graph& function;
  Block block;
  NodeValues* values;  ///< One for each node.
  bool is_narrow;      ///< Whether integers are held in 32 bits.
  bool with_faults;    ///< Without them, values are still right wherever they are sound.
};

/// For a node that does not vary.
void set_constant(const Pass& pass, expr::Id id, expr::Value value) noexcept;

/// Its operands have been computed on those lines.
void compute(const Pass& pass, expr::Id id, Range lines) noexcept;

}  // namespace rapt::mask
