// The tangent pass. A block owns rows, as in the forward pass, whose statistics spare it the online
// softmax. Weights stay relative to their row's maximum, so that float16 does not lose them.
#pragma once

#include "cuda/device/gradients.hpp"
#include "cuda/device/results.hpp"
#include "cuda/device/tangent/stage.hpp"

namespace rapt::gpu {

RAPT_INLINE RowWeight saved_weight(const Sequence& s, int row) {
  const char* const both = s.query_row(s.call.statistics, row);
  return {load<Real>(both), load<Real>(both + s.call.statistics.column_stride)};
}

/// Terms that neither divide a row's weights by their sum, nor know the lse's tangent yet.
struct SavedMaxima {
  using Terms = DualTerms;

  RAPT_INLINE static Terms terms_of_row(const Sequence& s, int row) {
    return Terms::of({exponent_of(offset_for(saved_weight(s, row).max)), 0, 0}, {});
  }
};

/// Each row's sums of (M P Ż) V + (M P) V̇, and of P Ż, with no sink and before any scale.
struct TangentSums {
  Output out;
  Real lse[held_rows];
};

RAPT_INLINE TangentSums sum_tangents(const Sequence& s, Range rows, int chunk) {
  const auto queries = DualOperands::queries(s);
  const HeldTerms<SavedMaxima> terms(s, rows);
  TangentStage stage(s);
  LongSum<variant::value_chunk>::Total parked;
  LongSum<variant::value_chunk> out(parked);
  TangentSums sums{};
  Real recent[held_rows] = {};  // The terms of the lse since the last were parked.
  const auto add = [&](Dual<Scores>& weights, const Cell& cell, const auto& tiles) {
    auto tape = stage.recompute(weights, cell, terms, terms.has_huge());
    if constexpr (variant::moves_logits) {
      Scores::for_each([&](int r, int c) {
        recent[r] = fma(tape.factors.at(r, c), tape.rates.at(r, c), recent[r]);
      });
    }
    const Dual<Scores, variant::moves_logits> kept{weights.value, weights.tangent};
    add_weighted(out.sums, kept, tape.seen, tiles.values(), chunk);
  };
  using Loop = KeyLoop<decltype(DualOperands::queries(s)), DualOperands>;
  for (Loop loop(s, Arena{}, queries, rows, all_keys(), stage);; out.park()) {
    loop.run(loop.next_key() + longest_sum, add);
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      sums.lse[r] += sum_over_row(recent[r]);
      recent[r] = 0;
    }
    if (loop.is_done()) break;
  }
  out.gather();
  sums.out = out.sums;
  return sums;
}

/// Adds the sink, divides by each row's sum, and subtracts l̇se O. An empty row gets zeros.
RAPT_INLINE void store_tangents(const Sequence& s, Range rows, int chunk, TangentSums& sums) {
  const Call& call = s.call;
  const Tangents& dots = tangents_of(call);
  const int first = chunk * variant::value_chunk;
  for_each_result_row(rows, [&](int r, int row) {
    const RowWeight weight = saved_weight(s, row);
    Real dot_lse = sums.lse[r];
    if (dots.sinks.data != nullptr && s.health == Health::sound) {
      const int head = s.head_of(row);
      dot_lse += arithmetic::chain(exp(of_head(call.sinks, head) - offset_for(weight.max)),
                                   of_head(dots.sinks, head));
    }
    const Real inverse = weight.sum == 0 ? 0 : 1 / weight.sum;
    dot_lse *= inverse * s.taint();
    if (chunk == 0 && leads_its_rows()) store<Real>(s.query_row(dots.lse, row), dot_lse);

    const char* const out = s.query_row(call.out, row);
    const Real factor = inverse * value_of(call.dropout_scale);
    RAPT_UNROLLED
    for (int c = 0; c < Output::held_columns; ++c) {
      const int channel = first + channel_offset(c);
      if (channel >= call.value_size) continue;
      const Real saved = read_float(out + channel * call.out.column_stride, variant::saved_type);
      sums.out.at(r, c) = fma(-dot_lse, saved, sums.out.at(r, c) * factor);
    }
    store_row<variant::result_type>(sums.out, r, 1, s.query_row(dots.out, row),
                                    dots.out.column_stride, first, call.value_size);
  });
}

RAPT_INLINE void forward_tangent(const Call& call) {
  const WorkItem item = find_work_item_of_rows(call, block_number(call), block_rows);
  const Sequence s(call, item.place, item.kv_head);
  const Range rows = rows_of(s, item.piece, block_rows);
  if (rows.empty()) return;
  TangentSums sums{};
  if constexpr (variant::moves_logits || variant::moves_values) {
    sums = sum_tangents(s, rows, item.chunk);
  }
  store_tangents(s.read_again(), rows, item.chunk, sums);
}

}  // namespace rapt::gpu
