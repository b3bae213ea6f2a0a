// Tiles of keys, and sets of the keys in one tile.
#pragma once

#include "base/element.hpp"
#include "core/sequence.hpp"
#include "cpu/kernel/simd/vector.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Bit i stands for key i of a tile.
using KeySet = std::uint64_t;
static_assert(tile_keys == 64);

inline bool contains(KeySet set, int key) { return (set >> key & 1) != 0; }

/// The keys of a tile that come before `end`, which may lie outside it.
inline KeySet keys_before(Index end) {
  if (end >= tile_keys) return ~KeySet{0};
  return (KeySet{1} << max<Index>(end, 0)) - 1;
}

/// A run of a tile's keys.
struct KeyRun {
  int begin;
  int end;

  int size() const { return end - begin; }
};

inline KeySet keys_in(KeyRun run) { return keys_before(run.end) & ~keys_before(run.begin); }

/// The shortest run that holds all of a set, which is not empty.
inline KeyRun run_around(KeySet set) {
  return {__builtin_ctzll(set), tile_keys - __builtin_clzll(set)};
}

/// Which of `count` keys, from `first` on, one row of a mask lets through.
inline KeySet keys_allowed(const Slice& mask, Index head, Index row, Index first, int count) {
  const std::byte* entries = mask.at(head, row, first);
  const bool is_bool = mask.dtype == DType::boolean;
  if (is_bool && mask.column_stride == 1) {
    return nonzero_among(reinterpret_cast<const unsigned char*>(entries), count);
  }
  unsigned char allowed[tile_keys] = {};
  for (int key = 0; key < count; ++key) {
    const std::byte* entry = entries + key * mask.column_stride;
    allowed[key] = is_bool ? static_cast<unsigned char>(*entry)
                           : static_cast<unsigned char>(read_integer(entry, mask.dtype) != 0);
  }
  return nonzero_bytes(static_cast<const unsigned char*>(allowed));
}

/// `keys`, begun at the edge of a tile.
inline Range tiles_around(Range keys) { return {keys.begin - keys.begin % tile_keys, keys.end}; }

/// Up to `tile_keys` consecutive keys of one KV head.
struct KeyTile {
  Index kv_head;
  Index first;
  int count;
  KeySet present;  ///< The keys that the key mask leaves.

  KeyTile(const Sequence& s, Index head, Index first_key)
      : kv_head(head),
        first(first_key),
        count(static_cast<int>(min<Index>(s.keys - first_key, tile_keys))),
        present(s.key_mask ? keys_allowed(s.key_mask, 0, 0, first, count) : keys_before(count)) {}

  Range keys() const { return {first, first + count}; }
};

}  // namespace rapt::cpu::RAPT_ISA
