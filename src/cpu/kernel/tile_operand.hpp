#pragma once

#include "cpu/kernel/panels.hpp"
#include "cpu/kernel/prefetch.hpp"
#include "cpu/kernel/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The K or the V of the current tile. It is copied when first asked for, so a tile that no strip
/// sees is never read.
class TileOperand {
 public:
  TileOperand(Arena& arena, const Slice& source, int channels)
      : source_(source), panels_(arena, channels) {}

  void move_to(const KeyTile& tile) {
    tile_ = &tile;
    loaded_ = false;
  }

  const Panels& whole() {
    if (!loaded_) panels_.load(source_, *tile_);
    loaded_ = true;
    return panels_;
  }

  /// The same, safe to weigh: a weight of zero does not stop a NaN, so if the tile holds one, the
  /// keys that `scores` hide from the whole strip are zeroed.
  const Panels& seen_by(const Scores& scores) {
    if (!whole().finite()) {
      panels_.keep_only(scores.seen());
      loaded_ = false;
    }
    return panels_;
  }

  void expect(Prefetcher& ahead, Index kv_head, Range keys) const {
    ahead.add(source_, kv_head, keys, panels_.channels());
  }

 private:
  const Slice& source_;
  Panels panels_;
  const KeyTile* tile_ = nullptr;
  bool loaded_ = false;
};

}  // namespace rapt::cpu::RAPT_ISA
