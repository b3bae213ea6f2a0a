// Which pairs are seen: of a whole region, and one by one.
#pragma once

#include "cuda/device/layout/pairs.hpp"
#include "cuda/device/score/block_mask.hpp"

namespace rapt::gpu {

/// Pairs that all exist.
struct Region {
  Range heads;
  Range tokens;
  Range keys;
};

RAPT_INLINE bool has_key(const Sequence& s, int key) {
  return read_integer(s.element(s.call.key_mask, 0, 0, key), variant::key_mask_type) != 0;
}

RAPT_INLINE Visibility visibility_by_key_mask(const Sequence& s, Range keys) {
  if (!variant::owns_keys && keys.size() > widest_tile) return Visibility::partial;
  int count = 0;
  for (int key = keys.begin; key < keys.end; ++key) count += has_key(s, key) ? 1 : 0;
  return visibility_of(count > 0, count == keys.size());
}

RAPT_INLINE Visibility visibility_of(const Sequence& s, const Region& region) {
  const auto [heads, tokens, keys] = region;
  const bool is_in_band =
      s.ahead.has(keys.begin - (tokens.end - 1)) && s.ahead.has(keys.end - 1 - tokens.begin);
  const bool has_array =
      variant::has_mask_array || (variant::has_new_token_mask && keys.end > s.keys - s.queries);
  Visibility visibility = visibility_of(true, is_in_band && !has_array);
  if constexpr (variant::has_key_mask)
    visibility = lesser(visibility, visibility_by_key_mask(s, keys));
  if constexpr (variant::has_blocks) {
    visibility = lesser(visibility, visibility_by_blocks(s, heads, tokens, keys));
  } else if constexpr (variant::has_mask_function) {
    const Box box{{s.number, s.number},
                  {heads.begin, heads.end - 1},
                  {s.first_position + tokens.begin, s.first_position + tokens.end - 1},
                  {s.key_number(keys.begin), s.key_number(keys.end - 1)}};
    visibility = lesser(visibility, mask_visibility(s.call.words, box));
  }
  return visibility;
}

/// The first `count` bits: none if it is negative, and all if it is past 64.
RAPT_INLINE KeySet first_bits(int count) {
  return count >= 64 ? ~KeySet{0} : (KeySet{1} << greater(count, 0)) - 1;
}

RAPT_INLINE bool arrays_show(const Cell& cell, Pair pair) {
  const Sequence& s = cell.s;
  const int key = cell.key(pair.k);
  bool is_seen = !variant::has_key_mask || has_key(s, key);
  if (variant::has_mask_array && load<std::uint8_t>(cell.element(s.call.mask, pair)) == 0) {
    is_seen = false;
  }
  if (const int among_new = key - (s.keys - s.queries);
      variant::has_new_token_mask && among_new >= 0) {
    const Query query = cell.query(pair.q);
    const char* const entry = s.element(s.call.new_token_mask, query.head, query.token, among_new);
    if (load<std::uint8_t>(entry) == 0) is_seen = false;
  }
  return is_seen;
}

struct VisiblePairs {
  PairSet seen;
  PairSet faulty;  ///< Those for which the mask's function has no answer. They count as seen.
};

/// The loop over queries stays rolled: partial tiles are few, and registers are scarce.
RAPT_INLINE VisiblePairs visible_pairs(const Cell& cell) {
  if (!cell.is_partial) return {PairSet::all(), {}};
  const Sequence& s = cell.s;
  VisiblePairs pairs;
  RAPT_ROLLED
  for (int q = 0; q < held_queries; ++q) {
    const Query query = cell.query(q);
    if (query.token >= s.queries) break;
    const Range band = s.keys_in_band({query.token, query.token + 1});
    // From this thread's first key on, so that its others are constant bits.
    const int first = cell.key(0);
    KeySet keys = first_bits(band.end - first) & ~first_bits(band.begin - first);
    KeySet unstored = 0;
    if constexpr (variant::has_blocks) {
      const BlockRow row =
          row_of_blocks(s, query.head, query.token, {first, cell.key(held_keys - 1) + 1});
      keys &= row.shown;
      unstored = row.unstored;
    }
    std::uint32_t seen = 0;
    std::uint32_t faulty = 0;
    RAPT_UNROLLED
    for (int k = 0; k < held_keys; ++k) {
      bool is_seen = (keys >> Cell::key_step(k) & 1) != 0 && arrays_show(cell, {q, k});
      if (variant::has_mask_function &&
          (!variant::has_blocks || (unstored >> Cell::key_step(k) & 1) != 0)) {
        const Answer<bool> answer = mask_function(s.call.words, cell.point({q, k}));
        faulty |= std::uint32_t{is_seen && answer.is_faulty} << k;
        is_seen = is_seen && (answer.value || answer.is_faulty);
      }
      seen |= std::uint32_t{is_seen} << k;
    }
    pairs.seen.add_query(q, seen);
    pairs.faulty.add_query(q, faulty);
  }
  return pairs;
}

}  // namespace rapt::gpu
