#pragma once

#include "cpu/kernel/score/block_sight.hpp"
#include "cpu/kernel/score/pair_set.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Which of a tile's keys each row of a strip may see. Every kind of mask ends up here, as one bit
/// a pair, before any multiply is spent on the tile.
class Visibility {
 public:
  Visibility(const Sequence& s, const Strip& strip, BlockSight& blocks, const KeyTile& tile) {
    const mask::Sight sight = blocks.of(s, tile);
    if (sight == mask::Sight::hidden) return;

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
    const bool has_pattern = s.mask || has_new_keys || sight == mask::Sight::partial;
    if (by_any_ == 0 || (by_any_ == by_all_ && !has_pattern)) return;

    KeySet of_row[strip_rows] = {};
    for (int r = 0; r < strip.rows; ++r) {
      const Index i = strip.token[r];
      of_row[r] = by_any_ == by_all_ ? by_all_ : tile.present & from(i) & to(i);
      if (s.mask) of_row[r] &= keys_allowed(s.mask, strip.head[r], i, tile.first, tile.count);
      if (has_new_keys) of_row[r] &= allowed_among_new(s, strip.head[r], i, tile);
    }
    if (sight == mask::Sight::partial) blocks.narrow(s, strip, tile, of_row);

    by_any_ = 0;
    for (int r = 0; r < strip.vectors * lanes; ++r) {
      const KeySet keys = of_row[min(r, strip.rows - 1)];
      by_any_ |= keys;
      by_vector_[r / lanes] |= keys;
      by_all_ &= keys;
      by_row_.set_row(r, keys);
    }
  }

  bool none() const { return by_any_ == 0; }

  /// The keys that are worth computing.
  KeyRun keys() const { return run_around(by_any_); }

  /// The same for each vector of rows, if multiplying the vectors apart would save time, as it does
  /// along a diagonal. Narrower vectors make shorter strips, which waste too little to repay it.
  const KeySet* keys_if_staggered(int vectors) const {
    if (lanes < 16 || by_any_ == by_all_) return nullptr;
    int apart = 0;
    for (int v = 0; v < vectors; ++v) {
      apart += by_vector_[v] == 0 ? 0 : run_around(by_vector_[v]).size();
    }
    return 8 * apart < 7 * vectors * keys().size() ? by_vector_ : nullptr;
  }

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
