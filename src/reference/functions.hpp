#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/tangent.hpp"
#include "reference/derivative.hpp"

namespace rapt::reference {

/// A problem's block mask and score function, asked about one pair at a time.
class Functions {
 public:
  static std::size_t scratch_bytes(const Problem& problem);

  /// `scratch` is aligned as a workspace is. `grad_tables` are added to.
  Functions(const Problem& problem, std::byte* scratch,
            std::span<const MutableOperand> grad_tables = {},
            const TangentArrays* tangents = nullptr);

  /// Turns to query `i` of head `h`, which the other calls then speak of.
  void start_row(const Sequence& s, Index h, Index i);

  bool sees(Index j) const;

  /// The score function's answer, in the type that it is computed in. A fault is reported, and
  /// gives NaN.
  double modify(Index j, double score);
  Dual modify(Index j, Dual score);

  /// Takes the gradient of the last answer to the tables, and returns that of its score.
  template <class Number>
  Number backpropagate(Number gradient) const {
    return has_answer() ? tape().backpropagate(gradient, grad_tables_) : gradient;
  }

 private:
  bool has_answer() const {
    return score_mod_ != nullptr && outcomes_.back().fault == expr::Outcome::sound;
  }
  Tape tape() const { return {score_mod_->graph, outcomes_, tangents_, gradients_}; }

  const ScoreMod* score_mod_;
  std::span<const MutableOperand> grad_tables_;
  std::span<const Operand> dot_tables_;
  std::byte* mask_scratch_;
  std::span<std::uint64_t> seen_;  ///< A bit for each key. Empty without a block mask.
  std::span<expr::Outcome> outcomes_;
  std::span<double> tangents_;
  std::span<Dual> gradients_;
  expr::Point row_;
  Index first_key_ = 0;
};

}  // namespace rapt::reference
