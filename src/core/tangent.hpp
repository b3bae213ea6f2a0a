// The two forward-mode passes. A dot marks a tangent, Z is the logits, and M is dropout's factor.
//
// The tangent pass:        l̇se = Σ P Ż, with the sink;    Ȯ = (M P Ż) V + (M P) V̇ - l̇se O.
// The backward pass has    dZ = P (dP - δ), with dP = M (dO Vᵀ) and δ = dO·O - dlse.
// Its tangent pass has     Ṗ = P (Ż - l̇se),  dŻ = Ṗ (dP - δ) + P (M (dO V̇ᵀ) - dO·Ȯ),
// and then, with dS from dZ through the score stage, and dṠ from both,
//                          dV̇ = (M Ṗ)ᵀ dO,  dQ̇ = dṠ K + dS K̇,  dK̇ = dṠᵀ Q + dSᵀ Q̇.
#pragma once

#include <optional>
#include <vector>

#include "core/backward.hpp"
#include "expr/derivative.hpp"

namespace rapt {

/// What a problem's tangent pass reads and writes, beyond the problem's own inputs.
struct TangentArrays {
  Operand out;
  Operand statistics;

  // An input's tangent is absent if it is zero.
  Operand dot_q;
  Operand dot_k;
  Operand dot_v;
  std::vector<Operand> dot_biases;  ///< One for each bias.
  std::vector<Operand> dot_tables;  ///< One for each table.
  Operand dot_sinks;
  std::optional<expr::Linearisation> score_mod;  ///< Given if the problem has a score function.

  MutableOperand dot_out;
  MutableOperand dot_lse;

  SequenceTangents sequence(const Batch& batch, const Placement& placement) const;

  /// The inputs' tangents that are given.
  std::vector<const Operand*> given() const;
};

/// The gradients of `backward` receive their tangents. `tangents` has been through its own pass.
struct BackwardTangentArrays {
  BackwardArrays backward;
  TangentArrays tangents;
};

}  // namespace rapt
