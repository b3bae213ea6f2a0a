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

/// By all that hides pairs before their scores are known, except the band.
RAPT_INLINE Visibility visibility_by_masks(const Sequence& s, const Region& region) {
  const auto [heads, tokens, keys] = region;
  const bool has_array =
      variant::has_mask_array || (variant::has_new_token_mask && keys.end > s.keys - s.queries);
  Visibility visibility = visibility_of(true, !has_array);
  if constexpr (variant::has_key_mask)
    visibility = lesser(visibility, visibility_by_key_mask(s, keys));
  if constexpr (variant::has_blocks) {
    visibility = lesser(visibility, visibility_by_blocks(s, heads, tokens, keys));
  } else if constexpr (variant::has_mask_function) {
    const Box box{{s.number, s.number},
                  {heads.begin, heads.end - 1},
                  {s.first_position + tokens.begin, s.first_position + tokens.end - 1},
                  {s.key_number(keys.begin), s.key_number(keys.end - 1)}};
    visibility = lesser(visibility, mask_visibility(s.call.arguments, box));
  }
  return visibility;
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

/// The pairs that exist and lie in the band. In each row they are one run of columns.
RAPT_INLINE PairSet pairs_in_band(const Cell& cell) {
  const Sequence& s = cell.s;
  const int first = variant::owns_keys ? cell.first_query : cell.first_key;
  PairSet pairs;
  RAPT_UNROLLED
  for (int r = 0; r < held_rows; ++r) {
    const int own = variant::owns_keys ? cell.key(r) : cell.query(r).token;
    const Range band =
        variant::owns_keys ? s.tokens_in_band({own, own + 1}) : s.keys_in_band({own, own + 1});
    const bool exists = own < (variant::owns_keys ? s.keys : s.queries);
    pairs.add_run(r, held_before(band.begin - first), exists ? held_before(band.end - first) : 0);
  }
  return pairs;
}

/// For a partial tile. The loop over queries stays rolled: partial tiles are few, and registers are
/// scarce.
RAPT_INLINE VisiblePairs visible_pairs(const Cell& given) {
  const Sequence s = variant::has_masks ? given.s.read_again() : given.s;
  const Cell cell{s, given.head, pinned(given.first_query), pinned(given.first_key), true};
  VisiblePairs pairs{pairs_in_band(cell), {}};
  RAPT_ROLLED
  for (int q = 0; q < held_queries && variant::has_masks; ++q) {
    const Query query = cell.query(q);
    if (query.token >= s.queries) break;
    // The row starts at this thread's first key, so that its others are constant bits.
    BlockRow row{.shown = ~KeySet{0}, .unstored = ~KeySet{0}};
    if constexpr (variant::has_blocks) {
      row = row_of_blocks(s, query.head, query.token, {cell.key(0), cell.key(held_keys - 1) + 1});
    }
    RAPT_UNROLLED
    for (int k = 0; k < held_keys; ++k) {
      const Pair pair{q, k};
      const int bit = Cell::key_step(k);
      bool is_seen = pairs.seen.has(pair) && (row.shown >> bit & 1) != 0 && arrays_show(cell, pair);
      if (variant::has_mask_function && (row.unstored >> bit & 1) != 0) {
        const Answer<bool> answer = mask_function(s.call.arguments, cell.point(pair));
        pairs.faulty.add(pair, is_seen && answer.is_faulty);
        is_seen = is_seen && (answer.value || answer.is_faulty);
      }
      pairs.seen.remove(pair, !is_seen);
    }
  }
  return pairs;
}

}  // namespace rapt::gpu
