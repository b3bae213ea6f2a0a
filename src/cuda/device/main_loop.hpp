// The main loop, and the two ways to run it: a block owns rows and visits tiles of keys, or owns
// keys and visits tiles of queries. It calls visit(products, cell, tiles) with q·k for every tile
// that is not hidden, and the kernels differ in what they do there.
#pragma once

#include "cuda/device/layout/work_item.hpp"
#include "cuda/device/score/stage.hpp"
#include "cuda/device/score/token_scales.hpp"
#include "cuda/device/score/walk.hpp"

namespace rapt::gpu {

/// Visits the walk's tiles from `tile` up to the column `end`, and leaves `tile` at the next.
/// locate(span) finds a tile, which arrives while the one before it is visited.
template <class Own, class Tiles, class Locate, class Visit>
RAPT_INLINE void main_loop(const Own& own, Walk& walk, Tile& tile, int end, Tiles& tiles,
                           const Locate& locate, const Visit& visit) {
  if (tile.first >= end) return;
  tiles.request(locate(walk.span(tile)));
  do {
    const Cell cell = walk.cell(tile);
    tile = walk.next();
    tiles.advance(locate(walk.span(tile)), tile.first < end);

    Scores products = dot(own, tiles.keys());
    visit(products, cell, tiles);
  } while (tile.first < end);
}

/// For a block that owns `rows` of `queries`, and visits `keys`. It takes what `arena` has left.
template <class QueryRows>
class KeyLoop {
 public:
  RAPT_INLINE KeyLoop(const Sequence& s, Arena arena, const QueryRows& queries, Range rows,
                      Range keys, ScoreStage& stage)
      : s_(s),
        k_(keys_of(s)),
        v_(values_of(s)),
        q_(own_rows<variant::key_width>(arena, queries, rows)),
        scratch_(arena.free),
        tiles_(arena),
        walk_(Walk::over_keys(s, rows, keys)),
        tile_(walk_.next()) {
    stage.start(walk_.cell(tile_));
  }

  KeyLoop(const KeyLoop&) = delete;
  KeyLoop& operator=(const KeyLoop&) = delete;
  RAPT_INLINE ~KeyLoop() { Pipeline<KeyRows>::finish(); }

  RAPT_INLINE bool is_done() const { return tile_.first >= walk_.columns().end; }
  RAPT_INLINE int next_key() const { return tile_.first; }

  /// The shared memory of the tiles, for other uses between two runs.
  RAPT_INLINE Shared scratch() const { return scratch_; }

  /// Those of the tile that is being visited.
  RAPT_INLINE const TileScales& scales() const { return scales_; }

  /// Visits the tiles that are left before the key `end`.
  template <class Visit>
  RAPT_INLINE void run(int end, const Visit& visit) {
    const auto locate = [&](const Span& span) {
      scales_ = next_scales_;
      next_scales_ = TileScales::of(s_, span);
      return Pipeline<KeyRows>::locate(k_, v_, span);
    };
    main_loop(q_, walk_, tile_, lesser(end, walk_.columns().end), tiles_, locate, visit);
  }

 private:
  const Sequence& s_;
  KeyRows k_;
  KeyRows v_;
  OwnRows<variant::key_width, QueryRows> q_;
  Shared scratch_;
  Pipeline<KeyRows> tiles_;
  Walk walk_;
  Tile tile_;
  TileScales scales_;
  TileScales next_scales_;  ///< They are read one tile ahead, as K and V are.
};

/// For a block that owns `keys`, and visits the heads of their group in turn. It calls pause()
/// before its sums would have taken more than `longest_sum` queries since the last call.
template <class Visit, class Pause>
RAPT_INLINE void query_loop(const Sequence& s, Arena arena, Range keys, ScoreStage& stage,
                            const Visit& visit, const Pause& pause) {
  using QueryRows = HeadRows<variant::query_type>;
  using GradOutRows = HeadRows<variant::grad_out_type>;
  using Tiles = Pipeline<QueryRows, GradOutRows>;
  const Call& call = s.call;
  const KeyRows own_keys = keys_of(s);
  const auto k = own_rows<variant::key_width>(arena, own_keys, keys);
  Tiles tiles(arena);

  int room = longest_sum;
  for (int head = s.heads().begin; head < s.heads().end && call.q.data != nullptr; ++head) {
    const Sequence now = s.read_again();
    const QueryRows q(now, call.q, call.key_size, head, now.query_slot);
    const GradOutRows d_out(now, call.grad_out, call.value_size, head, now.query_slot);
    const auto* const terms =
        reinterpret_cast<const RowTerms<Real>*>(now.element(call.row_terms, head, now.query_slot));
    const auto locate = [&](const Span& span) { return Tiles::locate(q, d_out, span, terms); };
    Walk walk = Walk::over_queries(s, keys, head);
    Tile tile = walk.next();
    stage.start(walk.cell(tile));
    while (tile.first < walk.columns().end) {
      const int length = lesser(walk.columns().end - tile.first, longest_sum);
      if (length > room) {
        pause();
        room = longest_sum;
      }
      room -= length;
      main_loop(k, walk, tile, tile.first + length, tiles, locate, visit);
    }
  }
  Tiles::finish();
}

}  // namespace rapt::gpu
