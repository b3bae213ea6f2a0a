// Joins the results of rows over disjoint sets of keys. That is a softmax over the parts, with a
// strip's rows across the lanes, and then a weighted sum, with the channels across them.
#pragma once

#include "cpu/kernel/loops/long_sums.hpp"
#include "cpu/kernel/loops/strip.hpp"
#include "cpu/kernel/score/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Long sums of some rows, which stay in the L1 cache.
class RowSums {
 public:
  static int most_rows(int channels) {
    return min(strip_rows, capacity / max(ceil_div(channels, lanes), 1));
  }

  RowSums(const Strip& strip, int channels)
      : strip_(strip), channels_(channels), count_(strip.rows * ceil_div(channels, lanes)) {
    for (Vec& sum : Span<Vec>{recent_, count_}) sum = Vec{};
  }

  /// Adds each row times its share. A negative share leaves its row out, whatever that holds.
  void add(const Slice& from, const PerRow& shares) {
    tally_.count(terms_per_parking, [this] {
      for (int v = 0; v < count_; ++v) {
        parked_[v] = park(tally_.has_parked ? parked_[v] : Vec{}, recent_[v]);
      }
    });
    for_each_vector(from, [&](auto access, int r, const std::byte* at, int width, Vec& sum) {
      const Real share = shares.numbers()[r];
      if (!(share < 0)) sum = multiply_add(access.load(at, width), splat(share), sum);
    });
  }

  void store(const MutableSlice& to) {
    for (int v = 0; v < count_ && tally_.has_parked; ++v) recent_[v] += parked_[v];
    for_each_vector(to, [](auto access, int /*r*/, std::byte* at, int width, const Vec& sum) {
      access.store(at, sum, width);
    });
  }

 private:
  static constexpr int capacity = 2 * max_head_size / lanes;

  template <class Byte, class Visit>
  void for_each_vector(const BasicSlice<Byte> array, const Visit& visit) {
    with_access(array, [&, channels = channels_, rows = strip_.rows](const auto access) {
      Vec* sum = recent_;  // NOLINT(misc-const-correctness): some visitors write.
      for (int r = 0; r < rows; ++r) {
        Byte* at = array.at(strip_.head[r], strip_.token[r]);
        for (int left = channels; left > 0; left -= lanes, at += lanes * access.column_stride) {
          visit(access, r, at, min(lanes, left), *sum++);
        }
      }
    });
  }

  const Strip& strip_;
  int channels_;
  int count_;
  Tally tally_{};
  Vec recent_[capacity];
  Vec parked_[capacity];
};

/// A part's sums under the maxima `top`. A row whose scores are all NaN has no maximum, but its sum
/// tells.
inline OnlineSoftmax weigh_part(const State& part, const Strip& strip, const PerRow& top) {
  OnlineSoftmax own{strip.read(part.max), part.sum ? strip.read(part.sum) : splat_rows(1)};
  for (int v = 0; v < strip.vectors; ++v) own.sum[v] *= exp(own.max[v] - offset_for(top[v]));
  return own;
}

/// The maxima and sums over all the parts. The sums are added in float64, as parts may be many.
inline OnlineSoftmax join_parts(const Parts& parts, const Strip& strip) {
  OnlineSoftmax whole{splat_rows(-__builtin_huge_val()), {}};
  for (Index n = 0; n < parts.count; ++n) {
    const PerRow own = strip.read(parts[n].max);
    for (int v = 0; v < strip.vectors; ++v) whole.max[v] = greater_of(own[v], whole.max[v]);
  }
  using Doubles = Vector<double, lanes>;
  Doubles totals[register_vectors] = {};
  for (Index n = 0; n < parts.count; ++n) {
    const PerRow own = weigh_part(parts[n], strip, whole.max).sum;
    for (int v = 0; v < strip.vectors; ++v) totals[v] += __builtin_convertvector(own[v], Doubles);
  }
  for (int v = 0; v < strip.vectors; ++v) whole.sum[v] = __builtin_convertvector(totals[v], Vec);
  return whole;
}

/// Parts are added in order. One that saw no key adds nothing, whatever its output holds.
inline void merge_strip(const Parts& parts, const Strip& strip, int channels,
                        const SequenceOutputs& outputs) {
  const OnlineSoftmax whole = join_parts(parts, strip);
  RowSums sums(strip, channels);
  for (Index n = 0; n < parts.count; ++n) {
    const OnlineSoftmax own = weigh_part(parts[n], strip, whole.max);
    PerRow shares{};
    for (int v = 0; v < strip.vectors; ++v) {
      const Mask is_void = whole.sum[v] == 0 || (own.max[v] == -infinity && whole.sum[v] > 0);
      shares[v] = is_void ? splat(-1) : own.sum[v] / whole.sum[v];
    }
    sums.add(parts[n].out, shares);
  }
  sums.store(outputs.out);
  if (outputs.lse) strip.write(outputs.lse, whole.log_sum_exp(strip.rows));
  if (outputs.statistics) whole.store(strip, outputs.statistics);
}

/// Strips follow the order of the output's memory, unless a head has too few tokens to fill one.
inline void merge(const Parts& parts, Range heads, Range tokens, int channels,
                  const SequenceOutputs& outputs) {
  const int most_rows = RowSums::most_rows(channels);
  const bool is_head_major = outputs.out.head_stride > outputs.out.row_stride;
  const Index together = is_head_major && tokens.size() >= most_rows ? 1 : heads.size();
  for (Index head = heads.begin; head < heads.end; head += together) {
    const Index end = tokens.end * together;
    for (Index row = tokens.begin * together; row < end; row += most_rows) {
      Strip strip;
      strip.place({head, head + together}, {row, min(row + most_rows, end)});
      merge_strip(parts, strip, channels, outputs);
    }
  }
}

}  // namespace rapt::cpu::RAPT_ISA
