// Attention as a framework would compute it unfused: whole rows of scores, rounded after each step.
// It shows how much error a type must be allowed. As it shares no indexing with the library, it
// also checks the reference.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "support/call.hpp"

namespace rapt::test {

struct Derivative {
  std::vector<double> values;
  /// The same sums on absolute values. In place of dS they have A = P (F |dO||V|ᵀ + |dlse|), where
  /// F is what dropout multiplies by. Where F is 0, the row's mean of the first term stands in.
  std::vector<double> magnitude;
};

/// Arrays are in row-major order.
struct Evaluation {
  std::vector<double> out;
  std::vector<double> lse;
  std::vector<double> out_magnitude;    ///< P|V|.
  std::vector<Derivative> derivatives;  ///< Of q, k, v, each bias, each table, and any sinks.
  /// The largest mean, under a row's weights, of the sizes of its ALiBi, bias and sink terms, and
  /// of what a score function changes.
  double added_size = 0;
  /// scale · largest ‖q‖ · largest ‖k‖.
  double product_size = 0;
};

/// There are derivatives if `given` has the gradient of out.
Evaluation evaluate(const Call& call, DType precision, const std::optional<Gradients>& given = {});

/// A key that a row sees.
struct SeenKey {
  Index j;
  Index key;        ///< The row of K and V, counted in row-major order.
  double squashed;  ///< The softcap's tanh, or 0.
  double kept;      ///< What dropout multiplies the weight by.
  double weight;
  Modified modified;
};

/// A row that is not empty.
struct SeenRow {
  Dims entry;
  Index h;
  Index i;
  Index query;  ///< The row of q and out, counted in row-major order.
  Index lse;    ///< Likewise, the entry of lse.
  std::vector<SeenKey> keys{};
  double sink_weight = 0;
};

/// The forward pass in float64, which shows `visit` each row.
Evaluation evaluate_rows(const Call& call, const std::function<void(const SeenRow&)>& visit);

/// A smaller weight may be flushed to zero. Counted as this much, its loss is one rounding.
inline constexpr double least_weight = 0x1p-103;

/// The row-major number of an element of an array that broadcasts.
Index number_in(const TensorView& array, const Dims& index);

/// Whether query `i` of head `h` sees key `j`.
bool sees(const Call& call, const Member& member, Index h, Index i, Index j);

}  // namespace rapt::test
