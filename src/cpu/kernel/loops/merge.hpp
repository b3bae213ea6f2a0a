// Joins the results of one row over disjoint sets of keys.
#pragma once

#include "base/element.hpp"
#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernel/loops/long_sums.hpp"
#include "cpu/kernel/simd/convert.hpp"

namespace rapt::cpu::RAPT_ISA {

/// A long sum of rows, with the channels across the lanes.
class RowSum {
 public:
  explicit RowSum(int channels) : vectors_(ceil_div(channels, lanes)) {
    for (Vec& sum : Span<Vec>{recent_, vectors_}) sum = Vec{};
  }

  /// The sums, for one row to be added to.
  Vec* for_term() {
    tally_.count(terms_per_parking, [this] {
      for (int v = 0; v < vectors_; ++v) {
        parked_[v] = park(tally_.has_parked ? parked_[v] : Vec{}, recent_[v]);
      }
    });
    return recent_;
  }

  const Vec* finish() {
    for (int v = 0; v < vectors_ && tally_.has_parked; ++v) recent_[v] += parked_[v];
    return recent_;
  }

 private:
  Vec recent_[max_head_size / lanes];
  Vec parked_[max_head_size / lanes];
  int vectors_;
  Tally tally_{};
};

/// Parts are added in order. One that saw no key adds nothing, whatever its output holds.
inline void merge_row(const Parts& parts, Index head, Index token, int channels,
                      const SequenceOutputs& outputs) {
  constexpr double hidden = -__builtin_huge_val();
  const auto read = [&](const Slice& from) { return read_float(from.at(head, token), from.dtype); };
  double top = hidden;
  for (Index n = 0; n < parts.count; ++n) top = max(top, read(parts[n].max));
  const auto weight_of = [&](const State& part) {
    const double own = read(part.max);
    const double sum = part.sum ? read(part.sum) : 1;
    // A row whose scores are all NaN has no maximum, but its sum tells.
    return sum * (own == hidden ? 0 : __builtin_exp(own - top));
  };
  double total = 0;
  for (Index n = 0; n < parts.count; ++n) total += weight_of(parts[n]);

  RowSum row_sum(channels);
  for (Index n = 0; n < parts.count && total != 0; ++n) {
    const State part = parts[n];
    if (read(part.max) == hidden && total >= 0) continue;
    const Vec share = splat(static_cast<Real>(weight_of(part) / total));
    Vec* const recent = row_sum.for_term();
    with_access(part.out, [&, row = part.out.at(head, token)](const auto access) {
      for (int c = 0; c < channels; c += lanes) {
        const Vec x = access.load(row + c * access.column_stride, min(lanes, channels - c));
        recent[c / lanes] = multiply_add(x, share, recent[c / lanes]);
      }
    });
  }

  const Vec* const sums = row_sum.finish();
  with_access(outputs.out, [&, row = outputs.out.at(head, token)](const auto access) {
    for (int c = 0; c < channels; c += lanes) {
      access.store(row + c * access.column_stride, sums[c / lanes], min(lanes, channels - c));
    }
  });
  const auto write = [&](const MutableSlice& to, Index column, double x) {
    if (to) write_float(to.at(head, token, column), to.dtype, x);
  };
  write(outputs.lse, 0, top + __builtin_log(total));
  write(outputs.statistics, 0, top);
  write(outputs.statistics, 1, total);
}

}  // namespace rapt::cpu::RAPT_ISA
