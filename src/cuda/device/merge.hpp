// Joins the results of one row over disjoint sets of keys: the splits of decoding, or a caller's
// parts. A block takes a row, with a thread for each channel.
#pragma once

#include "cuda/device/schedule.hpp"
#include "cuda/device/score/state.hpp"

namespace rapt::gpu {

/// A row over some of its keys. Its sums of values are `out` times `scale`.
struct Part {
  const char* out;
  Index stride;
  Element type;
  RowWeight weight;
  Real scale;
};

/// Merges one channel, which each lane of a warp names for itself, and sets `all`. A part that saw
/// no key adds nothing, whatever its output holds.
///
/// Only a multiply-add for each part is serial. The lanes find the blends of `batch` parts side by
/// side, and the loads of those parts are all in flight at once.
template <int batch, class PartAt>
RAPT_INLINE Real merge_channel(int parts, const PartAt& part_at, int channel, int channels,
                               RowWeight& all) {
  all = no_weight();
  Real sum = 0;
  for (int first = 0; first < parts; first += batch) {
    const int count = lesser(parts - first, batch);
    Real terms[batch];
    RAPT_UNROLLED
    for (int n = 0; n < batch; ++n) {
      const Part part = part_at(first + lesser(n, count - 1));
      terms[n] = channel < channels
                     ? read_float(part.out + channel * part.stride, part.type) * part.scale
                     : 0;
    }
    const RowWeight own = lane() < count ? part_at(first + lane()).weight : no_weight();
    const Real through =
        scan_of_warp(fmax(all.max, own.max), [](Real a, Real b) { return fmax(a, b); });
    const Real before = from_lane(through, greater(lane() - 1, 0));
    const Blend own_blend = Blend::of(lane() == 0 ? all.max : before, own.max);
    const std::uint32_t empty = ballot(own.max == hidden());
    RAPT_UNROLLED
    for (int n = 0; n < batch; ++n) {
      if (n >= count) break;
      const Blend blend{from_lane(own_blend.kept, n), from_lane(own_blend.added, n)};
      all.sum = blend(all.sum, from_lane(own.sum, n));
      sum = blend(sum, (empty >> n & 1) != 0 ? 0 : terms[n]);
    }
    all.max = from_lane(through, warp_size - 1);
  }
  return sum;
}

/// finish(weight) completes the row's weight, and returns what its sums are multiplied by. Each
/// thread reads a channel of every part before it writes it, so `to` may be one of them. The first
/// warp returns the weight.
template <int batch, class PartAt, class Finish>
RAPT_INLINE RowWeight merge_row(int parts, const PartAt& part_at, const Finish& finish,
                                int channels, const Array& out, char* to) {
  RowWeight all = no_weight();
  for (int first = warp() * warp_size; first < greater(channels, 1); first += simple_threads) {
    const int channel = first + lane();
    const Real sum = merge_channel<batch>(parts, part_at, channel, channels, all);
    const Real factor = finish(all);
    if (channel < channels) write_float(to + channel * out.column_stride, out.type, sum * factor);
  }
  return all;
}

/// The blocks of a KV head take its rows in turn.
RAPT_INLINE void merge_splits(const Call& call) {
  const WorkItem item = find_work_item(call, block_number(call), false, [](int) { return 0; });
  const Sequence s(call, item.place, item.kv_head);
  if (!is_decoding(s)) return;
  const SplitKeys splits(s);
  if (splits.first_state() < 0) return;
  const int channels = call.value_size;
  for (int row = item.piece; row < s.rows(); row += static_cast<int>(call.grid.slots)) {
    const Real* const states = splits.state(0, row);
    const auto part_at = [&](int split) {
      const Real* const state = states + Index{split} * Splits::state_size(channels);
      return Part{reinterpret_cast<const char*>(state),
                  sizeof(Real),
                  sum_type,
                  {state[channels], state[channels + 1]},
                  1};
    };
    const auto finish = [&](RowWeight& weight) { return finish_row(s, row, weight); };
    const RowWeight all = merge_row<warp_size>(splits.count(), part_at, finish, channels, call.out,
                                               s.query_row(call.out, row));
    if (thread_index() == 0) store_statistics(s, row, all);
  }
}

RAPT_INLINE void merge_parts(const Parameter<Merge>& call) {
  const Index line = block_number(call) / call.tokens;
  const auto row_of = [&](const Array& array) {
    return address_in(call, array, line / call.heads, line % call.heads,
                      block_number(call) % call.tokens);
  };
  const bool has_statistics = call.statistics.data != nullptr;
  const auto part_at = [&](int part) {
    const Array out = array_at(call, call.first_part, 2 * part);
    const Array weight = array_at(call, call.first_part, 2 * part + 1);
    const char* const max = row_of(weight);
    const Real sum = has_statistics ? load<Real>(max + weight.column_stride) : 1;
    return Part{row_of(out), out.column_stride, out.type, {load<Real>(max), sum}, sum};
  };
  const auto finish = [](const RowWeight& weight) { return weight.sum == 0 ? 0 : 1 / weight.sum; };
  const RowWeight all =
      merge_row<2>(call.parts, part_at, finish, call.channels, call.out, row_of(call.out));
  sync_block();  // `lse` or `statistics` may be a part's.
  if (thread_index() == 0) store_statistics(call, row_of, all);
}

}  // namespace rapt::gpu
