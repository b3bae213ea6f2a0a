#pragma once

#include "cpu/kernel/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// What to subtract from a row's scores: its maximum, or 0 while all that it has met is hidden.
inline Vec offset_for(Vec max) { return max == -infinity ? Vec{} : max; }

/// Softmax over keys that arrive tile by tile. For each row it keeps the highest score so far,
/// and the sum of e^(score - max).
struct OnlineSoftmax {
  PerRow max;
  PerRow sum;

  /// A sink is a key that came first and has no value.
  void start(const Sequence& s, const Strip& strip) {
    if (s.sinks) max = strip.read(s.sinks);
    for (int v = 0; v < strip.vectors; ++v) {
      if (!s.sinks) max[v] = splat(-infinity);
      sum[v] = exp(max[v] - offset_for(max[v]));
    }
  }

  /// Turns scores into weights. Returns the factor by which all earlier weights have shrunk.
  [[gnu::noinline]] PerRow weigh(const Scores& scores) {
    PerRow shrink{};
    PerRow* const begin = scores.of_key + scores.keys.begin;
    PerRow* const end = scores.of_key + scores.keys.end;
    with_width(scores.vectors, [&]<int width>() {
      PerRow top = max;
      for (const PerRow* key = begin; key != end; ++key) {
#pragma GCC unroll 16
        for (int v = 0; v < width; ++v) top[v] = greater_of((*key)[v], top[v]);
      }
      PerRow offset;
      PerRow added{};
#pragma GCC unroll 16
      for (int v = 0; v < width; ++v) offset[v] = offset_for(top[v]);
      for (PerRow* key = begin; key != end; ++key) {
#pragma GCC unroll 16
        for (int v = 0; v < width; ++v) {
          (*key)[v] = exp((*key)[v] - offset[v]);
          added[v] += (*key)[v];
        }
      }
#pragma GCC unroll 16
      for (int v = 0; v < width; ++v) {
        shrink[v] = exp(max[v] - offset[v]);
        sum[v] = multiply_add(sum[v], shrink[v], added[v]);
        max[v] = top[v];
      }
    });
    return shrink;
  }

  /// scale / sum, and 0 for a row that saw nothing.
  PerRow normaliser(int vectors, double scale) const {
    PerRow factor{};
    for (int v = 0; v < vectors; ++v)
      factor[v] = sum[v] == 0 ? Vec{} : static_cast<Real>(scale) / sum[v];
    return factor;
  }

  /// The two are saved apart, since their rounded total, the lse, loses the sum at large scores.
  void store(const Strip& strip, const MutableSlice& statistics) const {
    const PerRow columns[lanes] = {max, sum};
    strip.write_columns(statistics, 2, splat_rows(1), columns);
  }

  static OnlineSoftmax load(const Strip& strip, const Slice& statistics) {
    PerRow columns[lanes];
    strip.read_columns(statistics, 0, 2, splat_rows(1), columns);
    return {columns[0], columns[1]};
  }

  PerRow log_sum_exp(int rows) const {
    PerRow lse{};
    for (int r = 0; r < rows; ++r) {
      lse.set_row(r, static_cast<Real>(max.of_row(r) + __builtin_log(sum.of_row(r))));
    }
    return lse;
  }
};

}  // namespace rapt::cpu::RAPT_ISA
