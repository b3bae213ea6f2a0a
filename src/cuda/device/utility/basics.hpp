// Small things that every kernel uses. The source of a variant has defined `variant` and `Real`.
#pragma once

#include "cuda/device/utility/primitives.hpp"
#include "portable/arguments.hpp"
#include "portable/launch.hpp"

namespace rapt::gpu {

template <class Fixed>
using Parameter = WithArguments<Fixed, variant::argument_words>;

/// The numbers from `begin` up to, but not including, `end`.
struct Range {
  int begin;
  int end;

  constexpr int size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool has(int n) const { return begin <= n && n < end; }
  constexpr Range within(Range bounds) const {
    return {greater(begin, bounds.begin), lesser(end, bounds.end)};
  }
};

RAPT_INLINE int lane() { return thread_index() % warp_size; }
RAPT_INLINE int warp() { return thread_index() / warp_size; }
RAPT_INLINE Index block_number(const Launch& call) { return call.first_block + block_index(); }

template <class T>
RAPT_INLINE T sum_of_warp(T x) {
  RAPT_UNROLLED
  for (int bit = 1; bit < warp_size; bit *= 2) x += from_lane_xor(x, bit);
  return x;
}

/// Joins the numbers of this lane and of all before it.
template <class T, class Join>
RAPT_INLINE T scan_of_warp(T x, const Join& join) {
  RAPT_UNROLLED
  for (int step = 1; step < warp_size; step *= 2) {
    const T before = from_lane(x, greater(lane() - step, 0));
    if (lane() >= step) x = join(before, x);
  }
  return x;
}

/// Only thread 0 gets it. It needs a T of shared memory for each warp.
template <int threads, class T>
RAPT_INLINE T sum_of_block(T x) {
  constexpr int bytes = sizeof(T);
  x = sum_of_warp(x);
  if (lane() == 0) store_shared(warp() * bytes, x);
  sync_block();
  if (thread_index() != 0) return x;
  for (int other = 1; other < threads / warp_size; ++other) x += load_shared<T>(other * bytes);
  return x;
}

/// Moves the code under this condition out of the way, so that the usual path takes no branch.
RAPT_INLINE bool rarely(bool condition) {
  return __builtin_expect(static_cast<long>(condition), 0) != 0;
}

/// The score of a pair that is not seen.
RAPT_INLINE Real hidden() { return float_of_bits(0xff800000); }
RAPT_INLINE Real not_a_number() { return float_of_bits(0x7fc00000); }

/// What to subtract from a row's scores: its maximum, or 0 while all its scores so far are hidden.
RAPT_INLINE Real offset_for(Real max) { return max == hidden() ? 0 : max; }

RAPT_INLINE Real value_of(const Number& number) {
  return sizeof(Real) == 4 ? number.narrow : static_cast<Real>(number.wide);
}

template <class T>
RAPT_INLINE T* pointer_in(Index word) {
  return reinterpret_cast<T*>(word);  // NOLINT(performance-no-int-to-ptr)
}

/// The nth of the arrays that lie among the arguments, from the word `first` on.
template <class Call>
RAPT_INLINE Array array_at(const Call& call, int first, int n) {
  const Index* const words = call.arguments + (first + n * words_per_array);
  return {pointer_in<char>(words[0]),
          words[1],
          words[2],
          words[3],
          words[4],
          static_cast<Element>(words[5]),
          static_cast<int>(words[6])};
}

/// An element of a batch entry's part of an array. It has no branch, so that all the uses of one
/// entry share its divisions.
template <class Call, class Count>
RAPT_INLINE char* address_in(const Call& call, const Array& array, Count entry, Index head = 0,
                             Index row = 0, Index column = 0) {
  Index offset = head * array.head_stride + row * array.row_stride + column * array.column_stride;
  if constexpr (variant::batch_axes == 0) offset += entry * array.entry_stride;
  RAPT_UNROLLED
  for (int axis = variant::batch_axes - 1; axis >= 0; --axis) {
    const auto size = static_cast<Count>(call.arguments[call.batch_sizes + axis]);
    offset +=
        entry % size * (array.data == nullptr ? 0 : call.arguments[array.batch_strides + axis]);
    entry /= size;
  }
  return array.data + offset;
}

/// Tells the host, unless an earlier fault is still waiting for it.
RAPT_INLINE void report(const Launch& call, const Finding& finding) {
  volatile Fault& fault = *call.fault;
  // Reads cross the bus side by side, and atomic operations one after another.
  if (fault.is_claimed != 0 || store_if_zero(&call.fault->is_claimed, 1) != 0) return;
  fault.call = call.call;
  fault.entry_point = call.entry_point;
  fault.finding.kind = finding.kind;
  RAPT_UNROLLED
  for (int n = 0; n < 5; ++n) fault.finding.values[n] = finding.values[n];
  fault.finding.number = finding.number;
  fence_for_host();
  fault.is_ready = 1;
}

template <class... Values>
RAPT_INLINE void report(const Launch& call, FaultKind kind, Values... values) {
  report(call, {kind, {values...}});
}

}  // namespace rapt::gpu
