// The tile loop, and the two ways to run it: a block owns rows and meets keys, or owns keys and
// meets queries. It calls visit(products, cell, tiles) with q·k for every tile that is not hidden,
// and the kernels differ in what they do there.
#pragma once

#include "cuda/device/score/stage.hpp"
#include "cuda/device/score/walk.hpp"

namespace rapt::gpu {

/// request(span) starts to copy a tile, which arrives while the one before it is visited.
template <class Own, class Tiles, class Request, class Visit>
RAPT_INLINE void meet(const Own& own, Walk walk, Tiles& tiles, ScoreStage& stage,
                      const Request& request, const Visit& visit) {
  Tile next = walk.next();
  if (next) request(walk.span(next));
  stage.start(walk.cell(next));
  while (next) {
    const Cell cell = walk.cell(next);
    next = walk.next();
    tiles.advance();
    if (next) request(walk.span(next));

    Scores products = dot(own, tiles.keys());
    visit(products, cell, tiles);
  }
}

/// For a block that owns `rows` of `queries`. It borrows what `arena` has left.
template <class Queries, class Visit>
RAPT_INLINE void meet_keys(const Sequence& s, Arena arena, const Queries& queries, Range rows,
                           Range keys, ScoreStage& stage, const Visit& visit) {
  const KeyRows k = keys_of(s);
  const KeyRows v = values_of(s);
  const auto q = own_rows<variant::key_width>(arena, queries, rows);
  Pipeline<KeyRows> tiles(arena);
  const auto request = [&](const Span& span) { tiles.request(k, v, span); };
  meet(q, Walk::over_keys(s, rows, keys), tiles, stage, request, visit);
  Pipeline<KeyRows>::finish();
}

RAPT_INLINE WorkItem find_work_item_of_keys(const Call& call) {
  return find_work_item(call, call.batch.has_packed_keys,
                        [](const Placement& at, int n) { return at.key_slot / block_rows + n; });
}

/// Empty if none are left.
RAPT_INLINE Range keys_of(const Sequence& s, const WorkItem& item) {
  if (item.piece >= (s.keys + block_rows - 1) / block_rows) return {0, 0};
  return {item.piece * block_rows, lesser((item.piece + 1) * block_rows, s.keys)};
}

/// For a block that owns `keys`, and meets the heads of their group in turn.
template <class Visit>
RAPT_INLINE void meet_queries(const Sequence& s, Arena arena, Range keys, ScoreStage& stage,
                              const Visit& visit) {
  using QueryRows = HeadRows<variant::query_type>;
  using GradOutRows = HeadRows<variant::grad_out_type>;
  using Tiles = Pipeline<QueryRows, GradOutRows>;
  const Call& call = s.call;
  const KeyRows own_keys = keys_of(s);
  const auto k = own_rows<variant::key_width>(arena, own_keys, keys);
  Tiles tiles(arena);

  for (int head = s.heads().begin; head < s.heads().end && call.q.data != nullptr; ++head) {
    const QueryRows q(s, call.q, call.key_size, head, s.query_slot);
    const GradOutRows d_out(s, call.grad_out, call.value_size, head, s.query_slot);
    const auto* const terms =
        reinterpret_cast<const RowTerms<Real>*>(s.element(call.row_terms, head, s.query_slot));
    const auto request = [&](const Span& span) { tiles.request(q, d_out, span, terms); };
    meet(k, Walk::over_queries(s, keys, head), tiles, stage, request, visit);
  }
  Tiles::finish();
}

}  // namespace rapt::gpu
