// The order in which the main loops visit their key tiles.
#pragma once

#include "base/interrupt.hpp"
#include "cpu/kernel/score/dropout.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The tiles that some tokens of a KV head may see among some keys, from first to last. It ends
/// early if the call is interrupted.
class TileWalk {
 public:
  /// `strips` hold the rows, and their `blocks` have been prepared.
  template <class Strips>
  TileWalk(const Sequence& s, Index kv_head, const Strips& strips, Range tokens, Range keys)
      : s_(s), kv_head_(kv_head), end_(keys.end) {
    Range heads{s.heads.query, 0};
    for (const auto& strip : strips) {
      const Range own = strip.blocks.heads();
      heads = {min(heads.begin, own.begin), max(heads.end, own.end)};
    }
    cursor_.prepare(s, heads, tokens, nullptr);
    first_ = next_ =
        is_interrupted_lazily() ? end_ : cursor_.skip_hidden(s, tiles_around(keys).begin, end_);
  }

  bool more() const { return next_ < end_; }

  KeyTile take() {
    const KeyTile tile(s_, kv_head_, next_);
    next_ = cursor_.skip_hidden(s_, next_ + tile_keys, end_);
    if (++taken_ % 16 == 0 && is_interrupted()) next_ = end_;
    return tile;
  }

  /// The keys of the first tile, and of the one that `take` gives next, if there is one.
  Range first() const { return Range{first_, first_ + tile_keys}.within({0, end_}); }
  Range next() const { return Range{next_, next_ + tile_keys}.within({0, end_}); }

 private:
  const Sequence& s_;
  Index kv_head_;
  Index end_;
  Index first_;
  Index next_;
  Index taken_ = 0;
  BlockMaskCursor cursor_;
};

/// A strip, with what it carries from tile to tile.
struct ForwardStrip {
  Index kv_head;
  Strip rows;
  BlockMaskCursor blocks;
  DropoutMask dropout_mask;
};

/// What a forward pass reads and writes after the tile at hand.
struct Upcoming {
  Index kv_head;
  Range keys;  ///< Empty if nothing follows.
  bool ends_head;
  Index heads = 1;  ///< How many, from `kv_head` on, take the tile together.
};

}  // namespace rapt::cpu::RAPT_ISA
