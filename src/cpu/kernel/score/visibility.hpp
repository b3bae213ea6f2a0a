// Which pairs of a strip and a tile are visible.
#pragma once

#include "cpu/kernel/loops/strip.hpp"
#include "cpu/kernel/score/key_set.hpp"
#include "mask/lookup.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Some of the pairs of a strip and a tile: a KeySet for each row, in halves that fit its lane.
struct PairSet {
  Bits halves[2][register_vectors];

  KeySet of_row(int row) const {
    const auto half = [&](int n) -> KeySet { return halves[n][row / lanes][row % lanes]; };
    return half(0) | half(1) << 32;
  }

  /// Takes the keys of each row of vector `v`.
  void set_rows(int v, const KeySet* keys) {
    Vector<KeySet, lanes> all;
    __builtin_memcpy(&all, keys, sizeof all);
    halves[0][v] = __builtin_convertvector(all & 0xffffffff, Bits);
    halves[1][v] = __builtin_convertvector(all >> 32, Bits);
  }

  /// Not zero in the lanes of vector `v` whose rows are paired with `key`.
  Bits of_key(int key, int v) const { return halves[key / 32][v] & Bit{1} << key % 32; }

  void add(int key, int v, Mask rows) { halves[key / 32][v] |= Bits(rows) & Bit{1} << key % 32; }
};

/// Walks along some rows of a block mask. Tiles must be asked about in rising order, so that the
/// mask is consulted once for each stretch of blocks that are alike.
class BlockMaskCursor {
 public:
  void prepare(const Sequence& s, Range heads, Range tokens, std::byte* scratch) {
    rows_ = mask_rows(s, heads, tokens);
    scratch_ = scratch;
    stretch_ = {mask::Visibility::full, s.blocks == nullptr || tokens.empty() ? Band::open : 0};
  }

  /// Only the strip's own heads are asked about, as its group may have many times more.
  void prepare(const Sequence& s, const Strip& strip, std::byte* scratch) {
    Range own{strip.head[0], strip.head[0] + 1};
    for (int r = 1; s.blocks != nullptr && r < strip.rows; ++r) {
      own = {min(own.begin, strip.head[r]), max(own.end, strip.head[r] + 1)};
    }
    prepare(s, own, strip.tokens(), scratch);
  }

  Range heads() const { return rows_.heads; }

  mask::Visibility of(const Sequence& s, const KeyTile& tile) {
    advance_to(s, tile.first);
    const bool is_alike = s.first_key + tile.first + tile.count <= stretch_.end;
    return is_alike ? stretch_.visibility : mask::Visibility::partial;
  }

  /// The first tile from `first` on that is not known to be hidden, or one from `end` on.
  Index skip_hidden(const Sequence& s, Index first, Index end) {
    while (first < end) {
      advance_to(s, first);
      const Index next =
          tiles_around({min(stretch_.end - s.first_key, end + tile_keys), end}).begin;
      if (stretch_.visibility != mask::Visibility::hidden || next == first) break;
      first = next;
    }
    return first;
  }

  /// Takes from each row's `keys` those that the mask hides.
  void narrow(const Sequence& s, const Strip& strip, const KeyTile& tile, KeySet* keys) const {
    const Index kinds = mask::varies_with_head(*s.blocks) ? strip.heads_per_token : 1;
    const Range tokens = strip.tokens();
    if (tokens.size() > strip_rows) {
      narrow_scattered(s, strip, tile, keys);
      return;
    }
    for (int kind = 0; kind < min<Index>(kinds, strip.rows); ++kind) {
      KeySet seen[strip_rows];
      mask::read_rows(*s.blocks, s.number, strip.head[kind], rows_.positions,
                      s.first_key + tile.first, seen, scratch_);
      for (Index r = kind; r < strip.rows; r += kinds) {
        keys[r] &= seen[strip.token[r] - tokens.begin];
      }
    }
  }

 private:
  [[gnu::noinline]] void narrow_scattered(const Sequence& s, const Strip& strip,
                                          const KeyTile& tile, KeySet* keys) const {
    for (int r = 0; r < strip.rows; ++r) {
      if (keys[r] == 0) continue;
      const Index position = s.first_position + strip.token[r];
      KeySet seen = 0;
      mask::read_rows(*s.blocks, s.number, strip.head[r], {position, position + 1},
                      s.first_key + tile.first, &seen, scratch_);
      keys[r] &= seen;
    }
  }

  void advance_to(const Sequence& s, Index key) {
    if (s.first_key + key < stretch_.end) return;
    stretch_ = mask::stretch_from(*s.blocks, rows_, s.first_key + key);
  }

  mask::Rows rows_;
  mask::Stretch stretch_;
  std::byte* scratch_;
};

/// Which of a tile's keys each row of a strip may see. Every kind of mask ends up here, as one bit
/// a pair, before any multiply is spent on the tile.
class Visibility {
 public:
  Visibility(const Sequence& s, const Strip& strip, BlockMaskCursor& blocks, const KeyTile& tile) {
    const mask::Visibility visibility = blocks.of(s, tile);
    if (visibility == mask::Visibility::hidden) return;

    // The band moves one way with the token, so the first and last rows bound all the others.
    const auto from = [&](Index i) {
      return ~keys_before(s.diagonal(i) - s.band.left - tile.first);
    };
    const auto to = [&](Index i) {
      return keys_before(s.diagonal(i) + s.band.right + 1 - tile.first);
    };
    const Range tokens = strip.tokens();
    by_any_ = tile.present & from(tokens.begin) & to(tokens.end - 1);
    by_all_ = tile.present & from(tokens.end - 1) & to(tokens.begin);
    const bool has_new_keys = s.new_token_mask && tile.first + tile.count > s.keys - s.queries;
    const bool has_pattern = s.mask || has_new_keys || visibility == mask::Visibility::partial;
    if (by_any_ == 0 || (by_any_ == by_all_ && !has_pattern)) return;

    KeySet of_row[strip_rows];
    const auto narrow = [&](const auto& allowed) {
      for (int r = 0; r < strip.rows; ++r) of_row[r] &= allowed(strip.head[r], strip.token[r]);
    };
    for (KeySet& keys : of_row) keys = by_any_;
    if (by_any_ != by_all_) narrow([&](Index /*head*/, Index i) { return from(i) & to(i); });
    if (s.mask) {
      narrow([&](Index h, Index i) { return keys_allowed(s.mask, h, i, tile.first, tile.count); });
    }
    if (has_new_keys) narrow([&](Index h, Index i) { return allowed_among_new(s, h, i, tile); });
    if (visibility == mask::Visibility::partial) blocks.narrow(s, strip, tile, of_row);

    by_any_ = 0;
    for (int v = 0; v < strip.vectors; ++v) {
      KeySet any_row = 0;
      KeySet all_rows = by_all_;
      for (int r = v * lanes; r < min((v + 1) * lanes, strip.rows); ++r) {
        any_row |= of_row[r];
        all_rows &= of_row[r];
      }
      by_any_ |= by_vector_[v] = any_row;
      by_all_ = all_rows;
    }
    if (rows_agree()) return;
    for (int r = strip.rows; r < strip.vectors * lanes; ++r) of_row[r] = of_row[strip.rows - 1];
    for (int v = 0; v < strip.vectors; ++v) by_row_.set_rows(v, of_row + Index{v} * lanes);
  }

  bool none() const { return by_any_ == 0; }

  /// The keys that are worth computing.
  KeyRun keys() const { return run_around(by_any_); }

  /// The keys of each vector of rows, if multiplying the vectors apart would save time, as it does
  /// along a diagonal. Narrower vectors make shorter strips, which waste too little to repay it.
  const KeySet* keys_if_staggered(int vectors) const {
    if (lanes < 16 || by_any_ == by_all_) return nullptr;
    int apart = 0;
    for (int v = 0; v < vectors; ++v) {
      apart += by_vector_[v] == 0 ? 0 : run_around(by_vector_[v]).size();
    }
    return 8 * apart < 7 * vectors * keys().size() ? by_vector_ : nullptr;
  }

  /// Whether any pair among `keys()` is hidden.
  bool hides_any() const { return by_all_ != keys_in(keys()); }

  KeySet seen_by_any() const { return by_any_; }
  bool rows_agree() const { return by_any_ == by_all_; }

  KeySet seen_by(int row) const { return rows_agree() ? by_all_ : by_row_.of_row(row); }

  /// Sets the scores of hidden pairs to -inf. It selects, since adding would keep a NaN.
  void hide(PerRow* scores, int vectors) const {
    for (KeySet rest = ~by_all_ & keys_in(keys()); rest != 0; rest &= rest - 1) {
      const int key = __builtin_ctzll(rest);
      for (int v = 0; v < vectors; ++v) {
        const Bits seen = contains(by_any_, key) ? by_row_.of_key(key, v) : Bits{};
        scores[key][v] = seen != 0 ? scores[key][v] : splat(-infinity);
      }
    }
  }

 private:
  static KeySet allowed_among_new(const Sequence& s, Index head, Index i, const KeyTile& tile) {
    const Index first_new = s.keys - s.queries;
    const auto old = static_cast<int>(max<Index>(first_new - tile.first, 0));
    const Index column = tile.first + old - first_new;
    return keys_before(old) | keys_allowed(s.new_token_mask, head, i, column, tile.count - old)
                                  << old;
  }

  KeySet by_any_ = 0;
  KeySet by_all_ = 0;
  KeySet by_vector_[register_vectors] = {};
  PairSet by_row_;  ///< Unset if the rows agree.
};

}  // namespace rapt::cpu::RAPT_ISA
