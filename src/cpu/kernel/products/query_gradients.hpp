// dQ. It sums over keys, so a strip's rows lie across the lanes.
#pragma once

#include "cpu/kernel/loops/long_sums.hpp"
#include "cpu/kernel/products/register_tile.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The running sums of dQ for a cell's strips, not yet scaled. They outlive the cell, and are
/// parked in the gradient's own array.
class QueryGradients {
 public:
  QueryGradients(Arena& arena, const MutableSlice& target, const Cell& cell, int channels)
      : target_(target),
        channels_(channels),
        first_((cell.rows.begin - cell.summed_rows.begin) / strip_rows),
        sums_(arena, ceil_div(cell.summed_rows.size(), strip_rows), padded(channels)),
        tallies_(arena, ceil_div(cell.summed_rows.size(), strip_rows), 1) {}

  void clear(Index strips) const {
    sums_.cleared(first_, strips);
    tallies_.cleared(first_, strips);
  }

  /// The sums of strip `n`, for one tile to be added to.
  PerRow* for_term(Index n, const Strip& strip) const {
    tallies_[first_ + n]->count(gradient_terms_per_parking, [&] { settle(n, strip, false); });
    return sums_[first_ + n];
  }

  void store(Index n, const Strip& strip, double scale) const {
    if (tallies_[first_ + n]->has_parked) settle(n, strip, true);
    strip.write_columns(target_, channels_, splat_rows(scale), sums_[first_ + n]);
  }

 private:
  /// Parks a strip's sums, or at the last takes their parked parts back.
  [[gnu::noinline]] void settle(Index n, const Strip& strip, bool is_last) const {
    constexpr int most_columns = 64;
    const Slice source{target_.data, target_.dtype, target_.head_stride, target_.row_stride,
                       target_.column_stride};
    for (int first = 0; first < channels_; first += most_columns) {
      const int count = min(most_columns, channels_ - first);
      PerRow* const recent = sums_[first_ + n] + first;
      PerRow parked[most_columns] = {};
      if (tallies_[first_ + n]->has_parked) {
        strip.read_columns(source, first, count, splat_rows(1), parked);
      }
      with_access(target_, [&]<class Access>(Access /*access*/) {
        for (int c = 0; c < count; ++c) {
          for (int v = 0; v < strip.vectors; ++v) {
            if (is_last) {
              recent[c][v] += parked[c][v];
            } else {
              parked[c][v] = park(parked[c][v], recent[c][v], Access::rounded);
            }
          }
        }
      });
      if (!is_last) strip.write_columns(target_, first, count, parked);
    }
  }

  MutableSlice target_;
  int channels_;
  Index first_;  ///< The cell's first strip among those that are summed.
  Table<PerRow> sums_;
  Table<Tally> tallies_;
};

}  // namespace rapt::cpu::RAPT_ISA
