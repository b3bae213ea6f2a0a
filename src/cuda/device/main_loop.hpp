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

    auto products = dot(own, tiles.keys());
    visit(products, cell, tiles);
  } while (tile.first < end);
}

/// What own_rows makes of some rows.
template <int width, class Rows>
struct Owned {
  using Type = OwnRows<width, Rows>;
};

/// For a block that owns `rows` of `queries`, and visits `keys`. It takes what `arena` has left.
template <class QueryRows, class From = Operands>
class KeyLoop {
  using Keys = typename From::Keys;
  using Values = typename From::Values;
  using Tiles = Pipeline<Keys, Values>;

 public:
  RAPT_INLINE KeyLoop(const Sequence& s, Arena arena, const QueryRows& queries, Range rows,
                      Range keys, ScoreStage& stage)
      : s_(s),
        k_(From::keys(s)),
        v_(From::values(s)),
        q_(own_rows<variant::key_width>(arena, queries, rows)),
        scratch_(arena.free),
        tiles_(arena),
        walk_(Walk::over_keys(s, rows, keys)),
        tile_(walk_.next()) {
    stage.start(walk_.cell(tile_));
  }

  KeyLoop(const KeyLoop&) = delete;
  KeyLoop& operator=(const KeyLoop&) = delete;
  RAPT_INLINE ~KeyLoop() { Tiles::finish(); }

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
      return Tiles::locate(k_, v_, span);
    };
    main_loop(q_, walk_, tile_, lesser(end, walk_.columns().end), tiles_, locate, visit);
  }

 private:
  const Sequence& s_;
  Keys k_;
  Values v_;
  typename Owned<variant::key_width, QueryRows>::Type q_;
  Shared scratch_;
  Tiles tiles_;
  Walk walk_;
  Tile tile_;
  TileScales scales_;
  TileScales next_scales_;  ///< They are read one tile ahead, as K and V are.
};

/// For a block that owns `keys`, and visits the heads of their group in turn. It calls pause()
/// before its sums would have taken more than `longest_sum` queries since the last call.
template <class From = Operands, class Visit, class Pause>
RAPT_INLINE void query_loop(const Sequence& s, Arena arena, Range keys, ScoreStage& stage,
                            const Visit& visit, const Pause& pause) {
  using Tiles = Pipeline<decltype(From::queries(s, 0)), decltype(From::grad_out(s, 0))>;
  const Call& call = s.call;
  const auto own_keys = From::keys(s);
  const auto k = own_rows<variant::key_width>(arena, own_keys, keys);
  Tiles tiles(arena);

  int room = longest_sum;
  for (int head = s.heads().begin; head < s.heads().end && call.q.data != nullptr; ++head) {
    const Sequence now = s.read_again();
    const auto q = From::queries(now, head);
    const auto d_out = From::grad_out(now, head);
    const auto terms = From::terms_of_head(now, head);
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
