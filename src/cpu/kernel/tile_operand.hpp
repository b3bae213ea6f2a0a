#pragma once

#include "cpu/kernel/key_rows.hpp"
#include "cpu/kernel/prefetch.hpp"
#include "cpu/kernel/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// K or V, a tile at a time. A tile is copied when first asked for, so one that no strip
/// sees is never read.
template <class Copy>
class TileOperand {
 public:
  TileOperand(Arena& arena, const KeySlice& source, int channels)
      : source_(source), copy_(arena, channels) {}

  const Copy& whole(const KeyTile& tile) {
    if (tile.kv_head != loaded_head_ || tile.first != loaded_first_) copy_.load(source_, tile);
    loaded_head_ = tile.kv_head;
    loaded_first_ = tile.first;
    return copy_;
  }

  /// The same, safe to weigh: a weight of zero does not stop a NaN, so if the tile holds one, the
  /// keys that `scores` hide from the whole strip are zeroed.
  const Copy& seen_by(const KeyTile& tile, const Scores& scores) {
    if (!whole(tile).finite()) {
      copy_.keep_only(scores.seen());
      loaded_first_ = nothing;
    }
    return copy_;
  }

  void expect(Prefetcher& ahead, Index kv_head, Range keys) const {
    if (keys.empty()) return;
    for_each_run(source_, kv_head, keys, [&](Range run, const std::byte* first) {
      Slice page = source_;
      page.data = first;
      ahead.add(page, 0, {0, run.size()}, copy_.channels());
    });
  }

 private:
  static constexpr Index nothing = -1;

  const KeySlice& source_;
  Copy copy_;
  Index loaded_head_ = nothing;
  Index loaded_first_ = nothing;
};

}  // namespace rapt::cpu::RAPT_ISA
