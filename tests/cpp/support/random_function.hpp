// Random mask and score functions, for property tests.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "expr/graph.hpp"
#include "rapt/function.hpp"
#include "support/random.hpp"

namespace rapt::test {

struct FunctionRecipe {
  enum class Kind : std::uint8_t { mask, score };

  Kind kind = Kind::mask;
  /// Whether it may read out of range or divide an integer by zero. If not, it never does.
  bool may_fault = false;
  /// For comparing an evaluator that rounds in its own way. Floats then stay moderate and smooth:
  /// none is compared or rounded to a step, and the answer is finite for a finite score. Otherwise
  /// anything goes: NaN, infinities and every operation.
  bool smooth = false;
  /// About how far positions and keys go. Constants and tables are sized to suit.
  Index length = 200;
  int depth = 4;
};

/// A function, with the memory of its tables. Copies share it.
struct RandomFunction {
  Function function;
  std::shared_ptr<const std::vector<std::vector<std::int64_t>>> memory;

  const expr::Graph& graph() const { return function.graph(); }
};

RandomFunction random_function(Random& random, const FunctionRecipe& recipe = {});

/// A table of `shape` in `memory`, with runs of equal entries, in one of several layouts. Unless it
/// is `tame`, a few of its entries may be extreme, or NaN.
TensorView random_table(Random& random, DType dtype, const Dims& shape, bool tame,
                        std::vector<std::int64_t>& memory);

}  // namespace rapt::test
