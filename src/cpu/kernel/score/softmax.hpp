#pragma once

#include "cpu/kernel/loops/long_sums.hpp"
#include "cpu/kernel/score/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// What to subtract from a row's scores: its maximum, or 0 while all its keys so far are hidden.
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

  /// Turns the scores of a strip's `rows` into weights. Returns the factor by which all earlier
  /// weights have shrunk.
  [[gnu::noinline]] PerRow weigh(const Scores& scores, int rows) {
    PerRow* const keys = scores.of_key + scores.keys.begin;
    PerRow shrink{};
    if (lanes > most_packed_rows && rows <= most_packed_rows) {
      PackedScores packed;
      packed.pack<most_packed_rows>(scores, 0);
      shrink[0] = weigh<most_packed_rows>(packed, scores.keys.size(), 0);
      packed.unpack<most_packed_rows>(scores, 0);
    } else {
      with_width(scores.vectors, [&]<int width>() {
        weigh_lines<width>(keys, scores.keys.size(), shrink,
                           [](Vec x, auto /*join*/) { return x; });
      });
    }
    return shrink;
  }

  /// Weighs the group of `rows` that begins at `first_row`, over `keys` keys. The rows'
  /// factors are in the first lanes.
  template <int rows>
  [[gnu::noinline]] Vec weigh(PackedScores& scores, int keys, int first_row) {
    OnlineSoftmax group{{PackedScores::spread<rows>(max, first_row)},
                        {PackedScores::spread<rows>(sum, first_row)}};
    PerRow shrink;
    group.weigh_lines<1>(reinterpret_cast<Vec(*)[1]>(scores.lines), ceil_div(keys * rows, lanes),
                         shrink,
                         [](Vec x, const auto& join) { return join_blocks<rows>(x, join); });
    __builtin_memcpy(max.numbers() + first_row, &group.max, rows * sizeof(Real));
    __builtin_memcpy(sum.numbers() + first_row, &group.sum, rows * sizeof(Real));
    return shrink[0];
  }

  /// scale / sum, and 0 for a row that saw nothing.
  PerRow normaliser(int vectors, double scale) const {
    PerRow factor{};
    for (int v = 0; v < vectors; ++v) {
      factor[v] = sum[v] == 0 ? Vec{} : static_cast<Real>(scale) / sum[v];
    }
    return factor;
  }

  /// The two are saved apart, since their rounded total, the lse, loses the sum at large scores.
  void store(const Strip& strip, MutableSlice statistics) const {
    strip.write(statistics, max);
    statistics.data += statistics.column_stride;
    strip.write(statistics, sum);
  }

  static OnlineSoftmax load(const Strip& strip, Slice statistics) {
    const PerRow max = strip.read(statistics);
    statistics.data += statistics.column_stride;
    return {max, strip.read(statistics)};
  }

  /// An infinite lse of either sign is an empty row's, and so are the lanes past the last row.
  static OnlineSoftmax of_lse(const Strip& strip, const Slice& lse) {
    OnlineSoftmax softmax{strip.read(lse), {}};
    for (int r = 0; r < strip.rows; ++r) {
      const bool is_empty = __builtin_isinf(softmax.max.of_row(r)) != 0;
      if (is_empty) softmax.max.set_row(r, -infinity);
      softmax.sum.set_row(r, is_empty ? 0 : 1);
    }
    return softmax;
  }

  PerRow log_sum_exp(int rows) const {
    PerRow lse{};
    for (int r = 0; r < rows; ++r) {
      lse.set_row(r, static_cast<Real>(max.of_row(r) + __builtin_log(sum.of_row(r))));
    }
    return lse;
  }

 private:
  /// A row may have several lanes in each line. gather(x, join) gives all of them their total.
  template <int width, class Line, class Gather>
  [[gnu::always_inline]] void weigh_lines(Line* lines, int count, PerRow& shrink,
                                          const Gather& gather) {
    // Finding a maximum waits for loads and the exponentials for arithmetic, so each vector's
    // maximum is found beside the exponentials of the one before.
    PerRow top = max;
    PerRow offset;
    PerRow added{};
    top[0] = highest(lines, count, top[0]);
    unrolled<width>([&](int v) __attribute__((always_inline)) {
      top[v] = gather(top[v], [](Vec a, Vec b) { return greater_of(a, b); });
      offset[v] = offset_for(top[v]);
#pragma GCC unroll 4
      for (Line* line = lines; line != lines + count; ++line) {
        if (v + 1 < width) top[v + 1] = greater_of((*line)[v + 1], top[v + 1]);
        (*line)[v] = exp((*line)[v] - offset[v]);
        added[v] += (*line)[v];
      }
    });
    unrolled<width>([&](int v) __attribute__((always_inline)) {
      shrink[v] = exp(max[v] - offset[v]);
      sum[v] =
          multiply_add(sum[v], shrink[v], gather(added[v], [](Vec a, Vec b) { return a + b; }));
      max[v] = top[v];
    });
  }

  /// The greatest of `least` and the lines' first vectors, in two chains that hide the latency.
  template <class Line>
  [[gnu::always_inline]] static Vec highest(const Line* lines, int count, Vec least) {
    Vec even = least;
    Vec odd = least;
    for (int n = 1; n < count; n += 2) {
      even = greater_of(lines[n - 1][0], even);
      odd = greater_of(lines[n][0], odd);
    }
    return greater_of(greater_of(lines[count - 1][0], even), odd);
  }

  /// Joins the blocks of `rows` lanes, and leaves the result in each.
  template <int rows, int block = lanes / 2, class Join>
  [[gnu::always_inline]] static Vec join_blocks(Vec x, const Join& join) {
    if constexpr (block < rows) {
      return x;
    } else {
      Vec other = x;
      swap_blocks<block>(x, other);
      return join_blocks<rows, block / 2>(join(x, other), join);
    }
  }
};

/// The two parts of a strip's weighted sums of values, column by column.
struct OutputSums {
  PerRow* recent = nullptr;
  PerRow* parked = nullptr;
  int channels = 0;
};

/// The parked part of a strip's OnlineSoftmax. It and the parked outputs keep the maximum that they
/// were parked under, so a tile rescales only the recent parts.
class ParkedSoftmax {
 public:
  void start() { tally_ = {}; }

  void before_tile(OnlineSoftmax& recent, int vectors, OutputSums outputs = {}) {
    tally_.count(terms_per_parking, [&] { settle(recent, vectors, outputs, false); });
  }

  /// Leaves the whole sums in the recent parts.
  void finish(OnlineSoftmax& recent, int vectors, OutputSums outputs = {}) {
    if (tally_.has_parked) settle(recent, vectors, outputs, true);
  }

 private:
  [[gnu::noinline]] void settle(OnlineSoftmax& softmax, int vectors, OutputSums outputs,
                                bool is_last) {
    const bool has_parked = tally_.has_parked;
    for (int v = 0; v < vectors; ++v) {
      // Under a maximum that creeps up, the roundings of factors near 1 would compound. So such a
      // factor is split into 1 and a change, which is one more term of the sum.
      const Vec gap = has_parked ? max_[v] - offset_for(softmax.max[v]) : Vec{};
      const Vec power = gap * log2_e;
      const Mask is_near = power >= splat(-0.5);
      const Vec factor = is_near ? splat(1) : exp(gap);
      const Vec change = is_near ? exp2_slope(power) * power : Vec{};
      const auto settle_one = [=](Vec& parked, Vec& recent) {
        const Vec old = has_parked ? parked : Vec{};
        Vec rest = multiply_add(old, change, recent);
        const Vec held = parked = park(old * factor, rest);
        recent = is_last ? held + rest : rest;
      };
      settle_one(sum_[v], softmax.sum[v]);
      for (int c = 0; c < outputs.channels; ++c) {
        settle_one(outputs.parked[c][v], outputs.recent[c][v]);
      }
      max_[v] = softmax.max[v];
    }
  }

  PerRow max_;
  PerRow sum_;
  Tally tally_;
};

}  // namespace rapt::cpu::RAPT_ISA
