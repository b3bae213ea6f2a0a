// The loops of the forward pass, and of the backward pass's kernel that owns keys. Each calls
// visit(products, cell, tiles) with q·k for every tile that is not hidden. Attention multiplies by
// the tile's values there, and the kernels of weights.hpp have none to multiply by.
#pragma once

#include "cuda/kernels/scores.hpp"
#include "cuda/kernels/walk.hpp"

namespace rapt::gpu {

/// For a block that owns `rows` of `queries`.
template <class Queries, class Visit>
RAPT_INLINE void meet_keys(const Sequence& s, const Queries& queries, Range rows, Range keys,
                           ScoreStage& stage, const Visit& visit) {
  Arena arena;
  const KeyRows k = keys_of(s);
  const KeyRows v = values_of(s);
  const auto q = own_rows<variant::key_width>(arena, queries, rows);
  Pipeline<KeyRows> tiles(arena);
  Walk walk = Walk::over_keys(s, rows, keys);

  Tile next = walk.next();
  if (next) tiles.request(k, v, walk.span(next));
  stage.start(walk.cell(next));
  while (next) {
    const Cell cell = walk.cell(next);
    next = walk.next();
    tiles.advance();
    if (next) tiles.request(k, v, walk.span(next));

    Scores products = dot(q, tiles.keys());
    visit(products, cell, tiles);
  }
  Pipeline<KeyRows>::finish();
}

RAPT_INLINE Share find_share_of_keys(const Call& call) {
  return find_share(call, call.batch.has_packed_keys,
                    [](const Placement& at, int n) { return at.key_slot / block_rows + n; });
}

/// Empty if none are left.
RAPT_INLINE Range keys_of(const Sequence& s, const Share& share) {
  if (share.piece >= (s.keys + block_rows - 1) / block_rows) return {0, 0};
  return {share.piece * block_rows, lesser((share.piece + 1) * block_rows, s.keys)};
}

/// For a block that owns `keys`, and meets the heads of their group in turn.
template <class Visit>
RAPT_INLINE void meet_queries(const Sequence& s, Arena& arena, Range keys, ScoreStage& stage,
                              const Visit& visit) {
  using QueryRows = HeadRows<variant::query_type>;
  using UpstreamRows = HeadRows<variant::upstream_type>;
  using Tiles = Pipeline<QueryRows, UpstreamRows>;
  const Call& call = s.call;
  const KeyRows own_keys = keys_of(s);
  const auto k = own_rows<variant::key_width>(arena, own_keys, keys);
  Tiles tiles(arena);

  for (int head = s.heads().begin; head < s.heads().end && call.q.data != nullptr; ++head) {
    const QueryRows q(s, call.q, call.key_size, head, s.query_slot);
    const UpstreamRows d_out(s, call.grad_out, call.value_size, head, s.query_slot);
    const auto* const terms =
        reinterpret_cast<const RowTerms<Real>*>(s.element(call.row_terms, head, s.query_slot));
    Walk walk = Walk::over_queries(s, keys, head);

    Tile next = walk.next();
    if (next) tiles.request(q, d_out, walk.span(next), terms);
    stage.start(walk.cell(next));
    while (next) {
      const Cell cell = walk.cell(next);
      next = walk.next();
      tiles.advance();
      if (next) tiles.request(q, d_out, walk.span(next), terms);

      Scores products = dot(k, tiles.keys());
      visit(products, cell, tiles);
    }
  }
  Tiles::finish();
}

}  // namespace rapt::gpu
