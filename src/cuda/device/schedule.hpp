// The work of decoding: which sequences have a block for each split, and where their states lie.
//
// The host cannot read lengths, so it sizes the workspace by the keys that the cache has room for.
// Sequences that share pages may together have more. One that finds no room has each block take all
// the splits of its rows, which is slower and gives the same bits.
#pragma once

#include "cuda/device/layout/work_item.hpp"

namespace rapt::gpu {

inline constexpr int narrow_kernel = 0;
inline constexpr int wide_kernel = 1;

/// The splits of a decoding sequence. Only the band is cut, so that a window over a long cache
/// still spreads its work.
class SplitKeys {
 public:
  RAPT_INLINE explicit SplitKeys(const Sequence& s)
      : s_(s),
        keys_(aligned(s.keys_in_band({0, s.queries}))),
        splits_(Splits::of(s.rows(), s.call.kv_heads, keys_.size())) {}

  RAPT_INLINE int count() const { return splits_.count; }
  RAPT_INLINE int size() const { return splits_.keys; }

  /// A sequence without states has each work item take all its splits.
  RAPT_INLINE Range keys_of_item(int split) const {
    if (first_state() < 0) return keys_;
    return {keys_.begin + split * size(), keys_.begin + (split + 1) * size()};
  }

  /// Which of the two decoding kernels takes the sequence.
  RAPT_INLINE int kernel() const {
    return s_.rows() <= Splits::narrow_rows ? narrow_kernel : wide_kernel;
  }

  RAPT_INLINE int row_blocks() const {
    const int each = s_.call.schedule.block_rows[kernel()];
    return (s_.rows() + each - 1) / each;
  }

  /// Of all the KV heads.
  RAPT_INLINE Index items_per_split() const {
    return Index{row_blocks()} * s_.call.schedule.chunks[kernel()] * s_.call.kv_heads;
  }
  RAPT_INLINE Index states() const {
    return count() == 1 ? 0 : Index{count()} * s_.rows() * s_.call.kv_heads;
  }

  /// Negative if the sequence has no states.
  RAPT_INLINE Index first_state() const {
    const Grant* const grants = s_.call.schedule.grants;
    if (grants != nullptr) return grants[s_.place].first_state;
    return s_.call.schedule.state_count == 0 || count() == 1 ? -1 : s_.place * states();
  }

  /// How many work items share the keys of some rows.
  RAPT_INLINE int parts() const { return first_state() < 0 ? 1 : count(); }

  RAPT_INLINE Real* state(int split, int row) const {
    const Index own = (Index{s_.kv_head} * s_.rows() + row) * count() + split;
    return static_cast<Real*>(s_.call.schedule.states) +
           (first_state() + own) * Splits::state_size(s_.call.value_size);
  }

 private:
  RAPT_INLINE static Range aligned(Range keys) {
    return keys.empty() ? Range{0, 0} : Range{keys.begin / widest_tile * widest_tile, keys.end};
  }

  const Sequence& s_;
  Range keys_;
  Splits splits_;
};

RAPT_INLINE Index count_decoding_items(const Call& call, int kernel) {
  const Grant* const grants = call.schedule.grants;
  if (grants != nullptr) return grants[call.batch.count].first_items[kernel];
  const Sequence first(call, 0, 0);
  const SplitKeys splits(first);
  return splits.items_per_split() * splits.parts() * call.batch.count;
}

struct DecodingItem {
  WorkItem item;
  int split;
};

/// Neighbouring items read the same keys, or those of the next KV head, so they share cache lines.
RAPT_INLINE DecodingItem find_decoding_item(const Call& call, int kernel, Index number) {
  const Grant* const grants = call.schedule.grants;
  WorkItem item{};
  if (grants != nullptr) {
    const auto first_item = [&](int n) { return grants[n].first_items[kernel]; };
    item.place = find_placement(call.batch, number, first_item);
    number -= first_item(item.place);
  }
  const auto take = [&](int count) {
    const auto digit = static_cast<int>(number % count);
    number /= count;
    return digit;
  };
  const Sequence first(call, item.place, 0);
  const SplitKeys splits(first);
  item.chunk = take(variant::has_chunks ? call.schedule.chunks[kernel] : 1);
  item.piece = take(splits.row_blocks());
  item.kv_head = take(call.kv_heads);
  const int split = take(splits.parts());
  // What is left numbers the sequence, if all are alike.
  item.place += static_cast<int>(number);
  return {item, split};
}

/// The sum of `own` over the threads before this one, on top of `total`, which then takes them all.
RAPT_INLINE Index take_from(Index& total, Index own) {
  constexpr int bytes = sizeof(Index);
  const Index through = scan_of_warp(own, [](Index a, Index b) { return a + b; });
  sync_block();
  if (lane() == warp_size - 1) store_shared(warp() * bytes, through);
  sync_block();
  Index first = total + through - own;
  for (int other = 0; other < place_threads / warp_size; ++other) {
    const auto sum = load_shared<Index>(other * bytes);
    if (other < warp()) first += sum;
    total += sum;
  }
  return first;
}

/// One block writes every grant, with a thread for each placement.
RAPT_INLINE void schedule(const Call& call) {
  const Schedule& plan = call.schedule;
  const int count = call.batch.count;
  Index states = 0;
  Index items[2] = {};
  Index tiled_sequences = has_broken_offsets(call.batch) ? 1 : 0;
  for (int first = 0; first <= count; first += place_threads) {
    const int n = first + thread_index();
    const Sequence s(call, lesser(n, count - 1), 0);
    Index wanted = 0;
    Index per_split = 0;
    int kernel = 0;
    int split_count = 0;
    if (n < count && is_decoding(s)) {
      const SplitKeys splits(s);
      wanted = splits.states();
      per_split = splits.items_per_split();
      kernel = splits.kernel();
      split_count = splits.count();
    }
    take_from(tiled_sequences, n < count && s.rows() > 0 && !is_decoding(s) ? 1 : 0);
    const Index first_state = take_from(states, wanted);
    const bool has_states = wanted > 0 && first_state + wanted <= plan.state_count;
    const Index own = per_split * (has_states ? split_count : 1);
    const Grant grant{.first_items = {take_from(items[0], kernel == narrow_kernel ? own : 0),
                                      take_from(items[1], kernel == wide_kernel ? own : 0)},
                      .first_state = has_states ? first_state : -1};
    if (n <= count) plan.grants[n] = grant;
  }
  if (thread_index() != 0) return;
  plan.claims[narrow_kernel] = plan.claims[wide_kernel] = 0;
  plan.claims[2] = tiled_sequences > 0 ? 0 : max_position;
}

}  // namespace rapt::gpu
