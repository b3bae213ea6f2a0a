// The producer of a block that owns rows, and visits keys.
#pragma once

#include "cuda/device/score/walk.hpp"
#include "cuda/device/sm90/pipeline.hpp"

namespace rapt::gpu {

/// The walk's tiles, gathered into steps. No step crosses from one split of the keys to the next.
/// A step that is short of a tile has a tile past the sequence's end, all of whose pairs are
/// hidden.
class KeySteps {
 public:
  RAPT_INLINE KeySteps(const Sequence& s, Range rows, Range keys, int split_keys)
      : s_(s),
        walk_(Walk::over_keys(s, rows, keys)),
        tile_(walk_.next()),
        split_keys_(split_keys),
        split_end_(keys.begin) {}

  RAPT_INLINE int end() const { return walk_.columns().end; }

  RAPT_INLINE Step next() {
    if (tile_.first >= end()) return Step::none();
    while (tile_.first >= split_end_) split_end_ += split_keys_;
    const int sum_end = lesser(split_end_, end());
    Step step{};
    RAPT_UNROLLED
    for (int n = 0; n < step_tiles; ++n) {
      const bool has_tile = tile_.first < sum_end;
      step.first[n] = has_tile ? tile_.first : s_.keys;
      if (!has_tile || tile_.is_partial) step.flags |= 1U << n;
      if (has_tile) tile_ = walk_.next();
    }
    if (tile_.first >= sum_end) step.flags |= Step::last_of_sum;
    if (tile_.first >= end()) step.flags |= Step::last_of_item;
    return step;
  }

 private:
  const Sequence& s_;
  Walk walk_;
  Tile tile_;
  int split_keys_;
  int split_end_;
};

/// Calls lead(step) for each step, and follow(step) one step behind. `between` comes between the
/// two at every turn, even where there is nothing to lead. An item with no tiles gets a blank step.
template <class Lead, class Between, class Follow>
RAPT_INLINE void stagger(KeySteps& steps, Pipeline& pipe, const Lead& lead, const Between& between,
                         const Follow& follow) {
  Step behind = Step::none();
  do {
    const Step ahead = steps.next();
    if (ahead.exists()) lead(ahead);
    between();
    if (behind.exists()) {
      follow(behind);
    } else if (!ahead.exists()) {
      pipe.keys.reserve(ahead);
      pipe.keys.skip();
    }
    behind = ahead;
  } while (behind.exists());
}

/// Sends an item's rows, and then the steps over `keys`.
RAPT_INLINE void send_rows_and_keys(const Hopper& hopper, Pipeline& pipe, const Sequence& s,
                                    const WorkItem& item, Range rows, Range keys, int split_keys) {
  const Call& call = s.call;
  pipe.own.reserve(Item{item});
  pipe.own.fill(source_of(s, Queries(s, call.q, call.key_size), hopper.q), boxes_of(rows), false);
  if constexpr (variant::is_backward) {
    const GroupRows<variant::grad_out_type> d_out(s, call.grad_out, call.value_size);
    pipe.own_values.reserve();
    pipe.own_values.fill(source_of(s, d_out, hopper.grad_out), boxes_of(rows), false);
  }

  KeySteps steps(s, rows, keys, split_keys);
  const auto k = source_of(s, keys_of(s), hopper.k);
  const auto v = source_of(s, values_of(s), hopper.v);
  const auto tiles_of = [&](const Step& step) {
    return [&](int n) { return Span{step.first[n], steps.end()}; };
  };
  if constexpr (size_of(variant::key_type) == 2) {
    // The consumers use a step's V together with the next step's K, so K goes a step ahead.
    const auto send_keys = [&](const Step& step) {
      pipe.keys.reserve(step);
      pipe.keys.fill(k, tiles_of(step), variant::is_backward && step.may_hide());
    };
    const auto send_values = [&](const Step& step) {
      pipe.values.reserve();
      pipe.values.fill(v, tiles_of(step), !variant::is_backward && step.may_hide());
    };
    stagger(steps, pipe, send_keys, [] {}, send_values);
  } else {
    // One step's bytes are on their way while those of the step before are widened.
    int buffer = 0;
    const auto request = [&](const Step& step) {
      pipe.keys.request(buffer, k, tiles_of(step));
      pipe.values.request(buffer, v, tiles_of(step));
    };
    const auto swap = [&] {
      commit_copies();
      buffer ^= 1;
    };
    const auto widen = [&](const Step& step) {
      await_copies<1>();
      pipe.keys.reserve(step);
      pipe.keys.template widen<variant::key_type>(buffer, false);
      pipe.values.reserve();
      pipe.values.template widen<variant::key_type>(buffer, step.may_hide());
    };
    stagger(steps, pipe, request, swap, widen);
  }
}

/// A step's nth tile against the block's rows.
RAPT_INLINE Cell cell_of(const Sequence& s, Range rows, const Step& step, int n) {
  return {s, s.first_head(), rows.begin, step.first[n], step.is_partial(n)};
}

}  // namespace rapt::gpu
