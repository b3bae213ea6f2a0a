// Mask and score functions written twice: as expressions for the library, and as plain C++, with
// their derivatives worked by hand, for the formula.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rapt/expr.hpp"
#include "support/factory.hpp"

namespace rapt::test {

template <class Integer>
struct BasicPair {
  Integer b;
  Integer h;
  Integer p;
  Integer j;
};

using Pair = BasicPair<Index>;
using TracedPair = BasicPair<Expr>;

struct MaskTwin {
  std::string name;
  std::function<Expr(const TracedPair&)> traced;
  std::function<bool(const Pair&)> plain;
};

/// A score function's answer, and its derivatives. Each is linear in its tables' entries.
struct Modified {
  struct Read {
    const void* table;  ///< Its address.
    Dims index;
    double slope;
    double mixed = 0;  ///< The derivative of `slope` by the score.
  };

  double value;
  double slope = 1;  ///< By the score.
  std::vector<Read> reads{};
  double curvature = 0;  ///< The second derivative by the score.
};

struct ScoreTwin {
  std::string name;
  std::function<Expr(const Expr& score, const TracedPair&)> traced;
  std::function<Modified(double score, const Pair&)> plain;
};

/// What a function must be ready for: every position and key lies in [-tokens, tokens).
struct Reach {
  Index batch;
  Index heads;
  Index tokens;
  /// Whether float tables are float64, with an address for each entry, for finite differences.
  bool is_perturbed = false;
};

/// Each of these has several kinds, whose tables it draws in any types and with any strides.
inline constexpr int mask_kinds = 6;
MaskTwin mask_twin(Factory& make, int kind, const Reach& reach);

/// None magnifies a score's error much, and whether one hides a pair follows from the pair and
/// from whether its score is -inf.
inline constexpr int score_kinds = 7;
ScoreTwin score_twin(Factory& make, int kind, const Reach& reach);

}  // namespace rapt::test
