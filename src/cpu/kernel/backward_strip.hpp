#pragma once

#include "cpu/kernel/dropout.hpp"
#include "cpu/kernel/key_gradients.hpp"
#include "cpu/kernel/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// A strip, with what the backward pass needs of its rows.
///
/// Weights are left as e^(score - max). Their division by the row's sum, and dropout's scale, are
/// folded into dO and delta, once for each row in place of once for each pair.
struct BackwardStrip {
  Strip rows;
  BlockSight blocks;
  Survivors survivors;
  PerRow offset;  ///< What the forward pass subtracted from the scores.
  PerRow delta;   ///< dO·O - dlse, which softmax subtracts from each dP.

  // Q and dO enter two products each: by columns against K and V, and by rows against dS and P.
  PerRow* queries;
  PerRow* upstream;
  RowChunks* query_rows;
  RowChunks* upstream_rows;
  PerRow* grad_queries;

  /// `rows` has been placed. `spare` has room for the columns of O.
  void load(const Sequence& s, const SequenceGradients& g, PerRow* spare) {
    survivors.prepare(s, rows);
    rows.read_columns(s.q, 0, s.sizes.key, splat_rows(s.scale), queries);
    if (g.grad_k) {
      // A NaN query reaches the keys that it sees through dS, and must reach no others.
      const auto scale = static_cast<Real>(s.scale);
      const auto finite = [scale](int /*row*/, Vec q) {
        const Vec scaled = q * scale;
        return scaled * 0 == 0 ? scaled : Vec{};
      };
      read_rows(rows, s.q, s.sizes.key, finite, query_rows);
    }
    load_upstream(s, g, spare);
  }

  /// Each row's share of its sink's gradient.
  PerRow sink_terms(const Sequence& s) const {
    PerRow share = rows.read(s.sinks);
    for (int v = 0; v < rows.vectors; ++v) share[v] = -exp(share[v] - offset[v]) * delta[v];
    return share;
  }

 private:
  void load_upstream(const Sequence& s, const SequenceGradients& g, PerRow* out) {
    OnlineSoftmax softmax = OnlineSoftmax::load(rows, g.statistics);
    // A NaN sum moves into the offset, from where it reaches only the pairs that are visible.
    for (int v = 0; v < rows.vectors; ++v) {
      const auto is_number = softmax.sum[v] >= 0;
      offset[v] = is_number ? offset_for(softmax.max[v]) : softmax.sum[v];
      softmax.sum[v] = is_number ? softmax.sum[v] : Vec{};
    }
    const PerRow normaliser = softmax.normaliser(rows.vectors, 1);
    const PerRow factor = softmax.normaliser(rows.vectors, s.dropout.scale);
    const PerRow grad_lse = g.grad_lse ? rows.read(g.grad_lse) : PerRow{};
    const auto unscale = static_cast<Real>(s.dropout.scale == 0 ? 0 : 1 / s.dropout.scale);
    rows.read_columns(g.grad_out, 0, s.sizes.value, factor, upstream);
    rows.read_columns(g.out, 0, s.sizes.value, splat_rows(1), out);

    // An empty row takes no gradient, whatever arrives for it. The sum has the order of dP's, so
    // that the two cancel exactly in a row with one key.
    for (int v = 0; v < rows.vectors; ++v) {
      const auto is_empty = normaliser[v] == 0;
      Vec dot{};
      for (int c = 0; c < s.sizes.value; ++c) {
        upstream[c][v] = is_empty ? Vec{} : upstream[c][v];
        dot = multiply_add(out[c][v], upstream[c][v], dot);
      }
      delta[v] = is_empty ? Vec{} : dot * unscale - grad_lse[v] * normaliser[v];
    }
    if (g.grad_v) {
      const auto scaled = [by = factor.numbers()](int r, Vec x) {
        return by[r] == 0 ? Vec{} : x * by[r];
      };
      read_rows(rows, g.grad_out, s.sizes.value, scaled, upstream_rows);
    }
  }
};

}  // namespace rapt::cpu::RAPT_ISA
