// Joins the results of one row over disjoint sets of keys: the splits of decoding, or a caller's
// parts. A block takes a row, with a thread for each channel.
#pragma once

#include "cuda/device/layout/splits.hpp"
#include "cuda/device/score/statistics.hpp"

namespace rapt::gpu {

/// A result over some of the keys. Its row weighs sum · e^max.
struct State {
  const char* out;
  Index stride;
  Element type;
  Real max;
  Real sum;
};

struct Weight {
  Real max;
  Real sum;
};

/// Parts are added in order. One that saw no key adds nothing, whatever its output holds. Each
/// thread reads a channel of every part before it writes it, so `to` may be one of them.
template <class StateOf>
RAPT_INLINE Weight merge_row(int parts, const StateOf& state_of, int channels, const Array& out,
                             char* to) {
  Weight all{hidden(), 0};
  for (int n = 0; n < parts; ++n) all.max = fmax(all.max, state_of(n).max);
  // A row whose scores are all NaN has no maximum, but its sum tells.
  const auto weight_of = [&](const State& part) {
    return part.sum * exp(part.max - offset_for(all.max));
  };
  for (int n = 0; n < parts; ++n) all.sum += weight_of(state_of(n));

  for (int channel = thread_index(); channel < channels; channel += simple_threads) {
    Real sum = 0;
    for (int n = 0; n < parts; ++n) {
      const State part = state_of(n);
      const Real x = read_float(part.out + channel * part.stride, part.type);
      sum = fma(part.max == hidden() ? 0 : x, weight_of(part), sum);
    }
    write_float(to + channel * out.column_stride, out.type, all.sum == 0 ? 0 : sum / all.sum);
  }
  return all;
}

/// A KV head's rows are dealt to its slots.
RAPT_INLINE void merge_splits(const Call& call) {
  const WorkItem item = find_work_item(call, false, [](const Placement&, int) { return 0; });
  const Sequence s(call, item.place, item.kv_head);
  if (!is_decoding(s)) return;
  const SplitKeys splits(s);
  if (splits.count() == 1) return;
  const int channels = call.value_size;
  for (int row = item.piece; row < s.rows(); row += static_cast<int>(call.grid.slots)) {
    const auto state_of = [&](int split) {
      const Real* const state = splits.state(split, row);
      return State{reinterpret_cast<const char*>(state), sizeof(Real), sum_type, state[channels],
                   state[channels + 1]};
    };
    const Weight all =
        merge_row(splits.count(), state_of, channels, call.out, s.query_row(call.out, row));
    if (thread_index() == 0) store_statistics(s, row, all.max, all.sum);
  }
}

RAPT_INLINE void merge_parts(const Parameter<Merge>& call) {
  const Index line = block_number(call) / call.tokens;
  const auto row_of = [&](const Array& array) {
    return address_in(call, array, line / call.heads, line % call.heads,
                      block_number(call) % call.tokens);
  };
  const auto array_at = [&](int n) {
    const Index* const words = call.words + (call.first_part + n * Merge::words_per_array);
    return Array{pointer_in<char>(words[0]),
                 words[1],
                 words[2],
                 words[3],
                 words[4],
                 static_cast<Element>(words[5]),
                 static_cast<int>(words[6])};
  };
  const bool has_statistics = call.statistics.data != nullptr;
  const auto state_of = [&](int part) {
    const Array out = array_at(2 * part);
    const Array weight = array_at(2 * part + 1);
    const char* const max = row_of(weight);
    return State{row_of(out), out.column_stride, out.type, load<Real>(max),
                 has_statistics ? load<Real>(max + weight.column_stride) : 1};
  };
  const Weight all = merge_row(call.parts, state_of, call.channels, call.out, row_of(call.out));
  sync_block();  // `lse` or `statistics` may be a part's.
  if (thread_index() == 0) store_statistics(call, row_of, all.max, all.sum);
}

}  // namespace rapt::gpu
