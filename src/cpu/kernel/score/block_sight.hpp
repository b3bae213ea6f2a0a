// What a block mask shows to some rows, tile after tile.
#pragma once

#include "cpu/kernel/loops/strip.hpp"
#include "cpu/kernel/score/key_set.hpp"
#include "mask/lookup.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Keys must be asked about in rising order. The mask is consulted once for each stretch of blocks
/// that are alike.
class BlockSight {
 public:
  void prepare(const Sequence& s, Range heads, Range tokens, std::byte* scratch) {
    rows_ = mask_rows(s, heads, tokens);
    scratch_ = scratch;
    stretch_ = {mask::Sight::full, s.blocks == nullptr || tokens.empty() ? Band::open : 0};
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

  mask::Sight of(const Sequence& s, const KeyTile& tile) {
    advance_to(s, tile.first);
    const bool is_alike = s.first_key + tile.first + tile.count <= stretch_.end;
    return is_alike ? stretch_.sight : mask::Sight::partial;
  }

  /// The first tile from `first` on that is not known to be hidden, or one from `end` on.
  Index skip_hidden(const Sequence& s, Index first, Index end) {
    while (first < end) {
      advance_to(s, first);
      const Index next =
          tiles_around({min(stretch_.end - s.first_key, end + tile_keys), end}).begin;
      if (stretch_.sight != mask::Sight::hidden || next == first) break;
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

}  // namespace rapt::cpu::RAPT_ISA
