#pragma once

#include "cpu/kernel/score/dropout.hpp"
#include "cpu/kernel/score/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// A strip, with what the backward pass needs of its rows.
///
/// Weights are left as e^(score - max). Their division by the row's sum, and dropout's scale, are
/// factors of dO and delta, applied once for each row in place of once for each pair.
struct BackwardStrip {
  Strip rows;
  BlockSight blocks;
  Survivors survivors;
  PerRow offset;            ///< What the forward pass subtracted from the scores.
  PerRow delta;             ///< dO·O - dlse, which softmax subtracts from each dP.
  PerRow factor;            ///< What dO is multiplied by.
  bool is_upstream_finite;  ///< It may be false of a finite dO, but is never wrongly true.

  /// Sets the offsets, and returns the sums, which are 0 for an empty row. A NaN sum moves into the
  /// offset, from where it reaches only the pairs that are visible.
  OnlineSoftmax load_statistics(const Slice& statistics) {
    OnlineSoftmax softmax = OnlineSoftmax::load(rows, statistics);
    for (int v = 0; v < rows.vectors; ++v) {
      const Mask is_number = softmax.sum[v] >= 0;
      offset[v] = is_number ? offset_for(softmax.max[v]) : softmax.sum[v];
      softmax.sum[v] = is_number ? softmax.sum[v] : Vec{};
    }
    return softmax;
  }

  /// Each row's share of its sink's gradient.
  PerRow sink_terms(const Sequence& s) const {
    PerRow share = rows.read(s.sinks);
    for (int v = 0; v < rows.vectors; ++v) share[v] = -exp(share[v] - offset[v]) * delta[v];
    return share;
  }

  /// Turns scores into the weights that dropout left, and dP into dS. A hidden pair gets zeros
  /// by selection, since its dP may be anything.
  [[gnu::noinline]] void through_softmax(const Sequence& s, const KeyTile& tile, const Scores& p,
                                         const Scores& ds) const {
    const auto with = [&](const auto kept) {
      p.update(
          [kept, of_key = ds.of_key, offsets = offset, deltas = delta](int key, int v, Vec score) {
            const auto is_kept = kept(key, v);
            const Mask is_hidden = score == -infinity;
            const Vec weight = is_hidden ? Vec{} : exp(score - offsets[v]);
            const Vec dp = is_kept ? of_key[key][v] : Vec{};
            of_key[key][v] = is_hidden ? Vec{} : weight * (dp - deltas[v]);
            return is_kept ? weight : Vec{};
          });
    };
    if (s.dropout.threshold == 0) {
      with([](int /*key*/, int /*v*/) { return true; });
    } else {
      with(survivors.of(s, tile));
    }
  }
};

}  // namespace rapt::cpu::RAPT_ISA
