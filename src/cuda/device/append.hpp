// What comes before the write and the attention of a decoding step. One kernel checks every
// sequence, and the next gives their new tokens slots only if all are sound.
#pragma once

#include "cuda/device/utility/elements.hpp"
#include "portable/append.hpp"
#include "portable/calls.hpp"

namespace rapt::gpu {

using AppendCall = Parameter<Append>;

struct ReadInteger {
  RAPT_INLINE Index operator()(const char* from, Element type) const {
    return read_integer(from, type);
  }
};

/// A block takes a sequence.
RAPT_INLINE void check_append(const AppendCall& call) {
  const auto require = [&](const checks::Check& check) {
    if (!check.holds && store_if_zero(call.is_faulty, 1) == 0) report(call, check.otherwise);
    return check.holds;
  };
  const Index b = block_number(call);
  const AppendedSequence sequence(call, b, ReadInteger{});
  const bool is_sound = sequence.check(require);
  if (thread_index() == 0) call.lengths[b] = is_sound ? sequence.length() : faulty_length;
  if (!is_sound || call.new_tokens == 0) return;
  for (Index n = thread_index(); n < sequence.pages_reached(); n += simple_threads) {
    require(sequence.check_page(n));
  }
}

RAPT_INLINE void locate(const AppendCall& call, Index b) {
  const AppendedSequence sequence(call, b, ReadInteger{});
  const bool is_sound = call.lengths[b] != faulty_length;
  for (Index token = thread_index(); token < call.new_tokens; token += simple_threads) {
    call.slots[b * call.new_tokens + token] =
        *call.is_faulty == 0 ? sequence.slot(token) : checks::no_slot;
  }
  const Index columns = call.pages == nullptr ? 0 : call.table_columns;
  for (Index n = thread_index(); n < columns; n += simple_threads) {
    call.pages[b * columns + n] = is_sound ? sequence.page(n) : 0;
  }
  const Index keys = call.key_mask == nullptr ? 0 : call.capacity();
  for (Index key = thread_index(); key < keys; key += simple_threads) {
    call.key_mask[b * keys + key] = sequence.has_key(key) ? 1 : 0;
  }
}

/// A thread takes a pair of channels. A faulty sequence's tokens are copied as they are.
template <class T>
RAPT_INLINE void rotate_token(const AppendCall& call, const Append::Rotation& rotation, Index b,
                              Index token) {
  const auto element = [&](const Array& array, Index head, int channel) {
    return array.data + (b * array.entry_stride + token * array.row_stride +
                         head * array.head_stride + channel * array.column_stride);
  };
  const int pairs = call.lengths[b] == faulty_length ? 0 : call.pairs;
  const Index position =
      pairs == 0 ? 0 : AppendedSequence(call, b, ReadInteger{}).position(rotation, token);
  const auto angle = [&](const Array& table, int n) {
    return read_float<T>(table.data + (position * table.entry_stride + n * table.column_stride),
                         table.type);
  };
  // A channel that is not rotated forms a pair with itself.
  const int per_head = call.channels - pairs;
  for (Index item = thread_index(); item < rotation.heads * per_head; item += simple_threads) {
    const Index head = item / per_head;
    const auto n = static_cast<int>(item % per_head);
    const ChannelPair pair =
        n < pairs ? channel_pair(n, pairs, call.is_interleaved) : ChannelPair{n + pairs, n + pairs};
    T first = read_float<T>(element(rotation.from, head, pair.first), rotation.from.type);
    T second = read_float<T>(element(rotation.from, head, pair.second), rotation.from.type);
    if (n < pairs) rotate(first, second, angle(call.cos, n), angle(call.sin, n));
    write_float(element(rotation.to, head, pair.first), rotation.to.type, first);
    write_float(element(rotation.to, head, pair.second), rotation.to.type, second);
  }
}

/// Each sequence has a block that locates it, and then one for each token of q and of k.
RAPT_INLINE void append(const AppendCall& call) {
  const Index queries = call.rotations[0].tokens;
  const Index blocks = 1 + queries + call.rotations[1].tokens;
  const Index b = block_number(call) / blocks;
  const Index n = block_number(call) % blocks - 1;
  const Append::Rotation& rotation = call.rotations[n < queries ? 0 : 1];
  const Index token = n < queries ? n : n - queries;
  if (n < 0) {
    locate(call, b);
  } else if (rotation.to.type == Element::f64) {
    rotate_token<double>(call, rotation, b, token);
  } else {
    rotate_token<float>(call, rotation, b, token);
  }
}

}  // namespace rapt::gpu
