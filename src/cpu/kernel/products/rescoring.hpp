// Q Kᵀ once more, for the passes that follow a forward pass, and its tangent.
#pragma once

#include "cpu/kernel/products/streamed_products.hpp"
#include "cpu/kernel/products/tiled_products.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The scores round as the forward pass's did, so none exceeds the maximum that it saved.
template <class Arithmetic>
struct Rescoring {
  Rescoring(Arena& arena, const Sequence& sequence, Index strips)
      : s(sequence),
        is_streamed(shape_with<Arithmetic>.streams(s)),
        k(arena, s.k, s.sizes.key),
        streamed(arena, s),
        queries(arena, strips, s.sizes.key) {}

  void load_queries(Index n, const Strip& rows) {
    if (is_streamed) {
      streamed.load_queries(0, rows, s.scale);
    } else {
      queries.load(n, rows, s.q, splat_rows(s.scale));
    }
  }

  void score(Arithmetic& arithmetic, Index n, const KeyTile& tile, const Scores& scores) {
    if (is_streamed) {
      streamed.score(0, tile, scores.keys);
      streamed.unpack(scores);
    } else {
      arithmetic.dot(k.whole(tile), queries, n, scores);
    }
  }

  const Sequence& s;
  bool is_streamed;
  TileOperand<typename Arithmetic::Tile> k;
  StreamedScores streamed;
  typename Arithmetic::Columns queries;  ///< Times the scale.
};

/// Ṡ = Q̇ Kᵀ + Q K̇ᵀ, with a product for each tangent that is given.
template <class Arithmetic>
struct ScoreTangents {
  ScoreTangents(Arena& arena, Rescoring<Arithmetic>& scoring, const SequenceTangents& tangents,
                Index strips)
      : plain(scoring),
        t(tangents),
        dot_k(arena, t.dot_k, plain.s.sizes.key),
        dot_queries(arena, strips, plain.s.sizes.key) {}

  int products() const { return (t.dot_q ? 1 : 0) + (t.dot_k ? 1 : 0); }

  void load_queries(Index n, const Strip& rows) {
    const PerRow scale = splat_rows(plain.s.scale);
    if (t.dot_q) dot_queries.load(n, rows, t.dot_q, scale);
    if (t.dot_k && plain.is_streamed) plain.queries.load(n, rows, plain.s.q, scale);
  }

  /// Queues the keys' tangents, and those of the biases for some `rows`.
  void expect(Prefetcher& ahead, Index kv_head, Range rows, Range keys) const {
    if (t.dot_k) dot_k.expect(ahead, kv_head, keys);
    for (const Slice& bias : Span<const Slice>{t.dot_biases, plain.s.bias_count}) {
      ahead.add_pairs(bias, plain.s, kv_head, rows, keys);
    }
  }

  void score(Arithmetic& arithmetic, Index n, const KeyTile& tile, const Scores& dots) {
    if (t.dot_q && t.dot_k) {
      arithmetic.dot(plain.k.whole(tile), dot_queries, n, dots);
      arithmetic.template dot<true>(dot_k.whole(tile), plain.queries, n, dots);
    } else if (t.dot_q) {
      arithmetic.dot(plain.k.whole(tile), dot_queries, n, dots);
    } else if (t.dot_k) {
      arithmetic.dot(dot_k.whole(tile), plain.queries, n, dots);
    } else {
      dots.clear();
    }
  }

  Rescoring<Arithmetic>& plain;
  const SequenceTangents& t;
  TileOperand<typename Arithmetic::Tile> dot_k;
  typename Arithmetic::Columns dot_queries;  ///< Times the scale.
};

}  // namespace rapt::cpu::RAPT_ISA
