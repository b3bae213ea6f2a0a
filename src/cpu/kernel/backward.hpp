// The backward pass over one cell: a block of query rows against a run of keys.
#pragma once

#include "cpu/kernel/backward_strip.hpp"
#include "cpu/kernel/streamed_products.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The sums that are carried from cell to cell. Each has an arena of its own.
struct QuerySums : Table<PerRow> {
  QuerySums(Arena& arena, HeadSizes sizes, Index rows)
      : Table(arena, ceil_div(rows, strip_rows), padded(sizes.key)) {}
};

struct KeySums {
  KeyGradients k;
  KeyGradients v;

  KeySums(Arena& arena, const Sequence& s, const SequenceGradients& g)
      : k(arena, g.grad_k, s.keys, s.sizes.key), v(arena, g.grad_v, s.keys, s.sizes.value) {}
};

class BackwardCell {
 public:
  BackwardCell(Arena& arena, const Sequence& s, const Functions& functions,
               const SequenceGradients& g, const Cell& cell)
      : s_(s),
        g_(g),
        cell_(cell),
        k_(arena, s.k, s.sizes.key),
        v_(arena, s.v, s.sizes.value),
        streamed_(arena, s),
        weights_(arena.take<PerRow>(tile_keys)),
        grad_scores_(arena.take<PerRow>(tile_keys + lanes)),
        spare_(arena.take<PerRow>(padded(s.sizes.value))),
        strips_(arena.take_span<BackwardStrip>(ceil_div(cell.rows.size(), strip_rows))),
        queries_(arena, strips_.size, padded(s.sizes.key)),
        upstream_(arena, strips_.size, padded(s.sizes.value)),
        query_rows_(arena, strips_.size, Chunks(s.sizes.key).count),
        upstream_rows_(arena, strips_.size, Chunks(s.sizes.value).count),
        stage_(arena, s, functions, strips_.size, g),
        mask_scratch_(arena.take<std::byte>(functions.mask_scratch_bytes)) {
    for (int n = 0; n < s.bias_count; ++n)
      needs_grad_scores_ |= static_cast<bool>(g.grad_biases[n]);
  }

  void run(const QuerySums& query_sums, const KeySums& key_sums) {
    load_strips(query_sums);
    if (cell_.rows.end == s_.rows()) {
      key_sums.k.clear(cell_.keys);
      key_sums.v.clear(cell_.keys);
    }

    for (TileWalk walk(s_, cell_.kv_head, cell_.rows, visible_keys()); walk.more();) {
      const KeyTile tile = walk.take();
      look_ahead(tile, walk, key_sums);
      for (Index n = strips_.size - 1; n >= 0; --n) differentiate(n, tile, key_sums);
    }

    if (cell_.keys.end == s_.keys && g_.grad_q) {
      for (const BackwardStrip& strip : strips_) {
        strip.rows.write_columns(g_.grad_q, s_.sizes.key, splat_rows(s_.scale), strip.grad_queries);
      }
    }
    if (cell_.rows.begin == 0) {
      key_sums.k.store(cell_.kv_head, cell_.keys);
      key_sums.v.store(cell_.kv_head, cell_.keys);
    }
  }

 private:
  /// The five products: S = Q Kᵀ, dP = dO Vᵀ, and then, with dS = P (dP - delta),
  /// dV += Pᵀ dO, dK += dSᵀ Q and dQ += dS K.
  void differentiate(Index n, const KeyTile& tile, const KeySums& sums) {
    BackwardStrip& strip = strips_[n];
    const Visibility visible(s_, strip.rows, strip.blocks, tile);
    if (visible.none()) return;
    const Scores p{weights_, visible.keys(), strip.rows.vectors};
    const Scores ds{grad_scores_, p.keys, p.vectors};

    if (s_.rows() <= few_rows) {
      streamed_.score(tile, p, streamed_.idle());
    } else {
      dot_with_keys(k_.whole(tile), strip.queries, p, ahead_);
    }
    stage_.finish(p, n, strip.rows, tile, visible);
    const Panels& keys = k_.seen_by(tile, p);
    if (needs_grad_scores_) dot_with_keys(v_.whole(tile), strip.upstream, ds, ahead_);
    through_softmax(strip, tile, p, ds);
    if (sums.v.wanted()) sums.v.add(tile, p, strip.upstream_rows, strip.rows.rows, ahead_);
    if (!needs_grad_scores_) return;

    stage_.differentiate(ds, n, strip.rows, tile, visible, cell_.table_sums);
    if (sums.k.wanted()) sums.k.add(tile, ds, strip.query_rows, strip.rows.rows, ahead_);
    if (g_.grad_q) add_weighted_keys(keys, ds, splat_rows(1), strip.grad_queries, ahead_);
  }

  /// Turns scores into the weights that dropout left, and dP into dS. A hidden pair gets zeros
  /// by selection, since its dP may be anything.
  [[gnu::noinline]] void through_softmax(const BackwardStrip& strip, const KeyTile& tile,
                                         const Scores& p, const Scores& ds) const {
    const auto with = [&](const auto kept) {
      p.update([kept, of_key = ds.of_key, offset = strip.offset, delta = strip.delta](
                   int key, int v, Vec score) {
        const auto is_kept = kept(key, v);
        const auto is_hidden = score == -infinity;
        const Vec weight = is_hidden ? Vec{} : exp(score - offset[v]);
        const Vec dp = is_kept ? of_key[key][v] : Vec{};
        of_key[key][v] = is_hidden ? Vec{} : weight * (dp - delta[v]);
        return is_kept ? weight : Vec{};
      });
    };
    if (s_.dropout.threshold == 0) {
      with([](int /*key*/, int /*v*/) { return true; });
    } else {
      with(strip.survivors.of(s_, tile));
    }
  }

  Range visible_keys() const {
    if (cell_.rows.empty() || !(needs_grad_scores_ || g_.grad_v)) return {0, 0};
    return s_.keys_in_band(s_.tokens_of(cell_.rows)).within(cell_.keys);
  }

  void load_strips(const QuerySums& sums) {
    const bool is_first = cell_.keys.begin == 0;
    if (is_first && g_.grad_q) sums.cleared(0, strips_.size);
    for (Index n = 0; n < strips_.size; ++n) {
      BackwardStrip& strip = strips_[n];
      strip.rows.place(s_, cell_.kv_head, {cell_.rows.begin + n * strip_rows, cell_.rows.end});
      strip.blocks.prepare(s_, cell_.kv_head, strip.rows.tokens(), mask_scratch_);
      stage_.prepare(n, strip.rows);
      strip.queries = queries_[n];
      strip.upstream = upstream_[n];
      strip.query_rows = query_rows_[n];
      strip.upstream_rows = upstream_rows_[n];
      strip.grad_queries = sums[n];
      strip.load(s_, g_, spare_);
      if (s_.rows() <= few_rows) streamed_.load_queries(strip.rows, s_.scale);
      if (is_first && g_.sink_terms) strip.rows.write(g_.sink_terms, strip.sink_terms(s_));
    }
  }

  /// Queues the memory that is needed after `tile`: the next one, or else the gradients and, for a
  /// head that fits one cell, the start of the next head.
  void look_ahead(const KeyTile& tile, const TileWalk& walk, const KeySums& sums) {
    const Index head = cell_.kv_head;
    const Range next = walk.next();
    ahead_.clear();
    k_.expect(ahead_, head, next);
    v_.expect(ahead_, head, next);
    sums.k.expect_sums(ahead_, next);
    sums.v.expect_sums(ahead_, next);
    if (cell_.rows.begin == 0) {
      sums.k.expect_store(ahead_, head, {tile.first, tile.first + tile.count});
      sums.v.expect_store(ahead_, head, {tile.first, tile.first + tile.count});
    }
    if (next.empty() && g_.grad_q) ahead_.add_group(g_.grad_q, s_, head, cell_.rows, s_.sizes.key);
    if (next.empty() && cell_.rows.size() == s_.rows() && head + 1 < s_.heads.kv) {
      ahead_.add_group(s_.q, s_, head + 1, cell_.rows, s_.sizes.key);
      ahead_.add_group(g_.grad_out, s_, head + 1, cell_.rows, s_.sizes.value);
      ahead_.add_group(g_.out, s_, head + 1, cell_.rows, s_.sizes.value);
      k_.expect(ahead_, head + 1, walk.first());
      v_.expect(ahead_, head + 1, walk.first());
    }
    ahead_.spread_over(
        steps_for(cell_.rows.size(), tile.count, 3 * s_.sizes.key + 2 * s_.sizes.value));
  }

  const Sequence& s_;
  const SequenceGradients& g_;
  const Cell& cell_;
  bool needs_grad_scores_ = g_.grad_q || g_.grad_k || cell_.table_sums != nullptr;
  TileOperand k_;
  TileOperand v_;
  StreamedScores streamed_;
  PerRow* weights_;
  PerRow* grad_scores_;  ///< With room for a whole square from any key on.
  PerRow* spare_;
  Span<BackwardStrip> strips_;
  Table<PerRow> queries_;
  Table<PerRow> upstream_;
  Table<RowChunks> query_rows_;
  Table<RowChunks> upstream_rows_;
  ScoreStage stage_;
  std::byte* mask_scratch_;
  Prefetcher ahead_;
};

}  // namespace rapt::cpu::RAPT_ISA
