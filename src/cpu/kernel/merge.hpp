// Joins the results of one row over disjoint sets of keys.
#pragma once

#include "base/element.hpp"
#include "cpu/kernel/convert.hpp"
#include "cpu/kernel/long_sums.hpp"

namespace rapt::cpu::RAPT_ISA {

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

  const int vectors = ceil_div(channels, lanes);
  Vec sums[max_head_size / lanes];
  Vec parked[max_head_size / lanes];
  Tally tally{};
  for (int v = 0; v < vectors; ++v) sums[v] = Vec{};
  for (Index n = 0; n < parts.count && total != 0; ++n) {
    const State part = parts[n];
    if (read(part.max) == hidden && total >= 0) continue;
    tally.count(terms_per_parking, [&] {
      for (int v = 0; v < vectors; ++v) {
        parked[v] = park(tally.has_parked ? parked[v] : Vec{}, sums[v]);
      }
    });
    const Vec share = splat(static_cast<Real>(weight_of(part) / total));
    with_access(part.out, [&, row = part.out.at(head, token)](const auto access) {
      for (int c = 0; c < channels; c += lanes) {
        const Vec x = access.load(row + c * access.column_stride, min(lanes, channels - c));
        sums[c / lanes] = multiply_add(x, share, sums[c / lanes]);
      }
    });
  }
  for (int v = 0; v < vectors && tally.has_parked; ++v) sums[v] += parked[v];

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
