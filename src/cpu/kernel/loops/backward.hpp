// The backward pass over one cell: a block of query rows against a run of keys.
#pragma once

#include "cpu/kernel/loops/tile_walk.hpp"
#include "cpu/kernel/products/gradient_sums.hpp"
#include "cpu/kernel/products/register_tile.hpp"
#include "cpu/kernel/products/rescoring.hpp"
#include "cpu/kernel/score/dropout.hpp"
#include "cpu/kernel/score/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// A strip, with what the backward pass needs of its rows.
///
/// Weights are left as e^(score - max). Their division by the row's sum, and dropout's scale, are
/// factors of dO and delta, applied once for each row in place of once for each pair.
struct BackwardStrip {
  Strip rows;
  BlockMaskCursor blocks;
  DropoutMask dropout_mask;
  PerRow offset;            ///< What the forward pass subtracted from the scores.
  PerRow delta;             ///< dO·O - dlse, which softmax subtracts from each dP.
  PerRow factor;            ///< What dO is multiplied by.
  bool is_grad_out_finite;  ///< The flag may be wrongly false, but never wrongly true.

  void place(const Sequence& s, Index kv_head, Range wanted, std::byte* mask_scratch) {
    rows.place(s, kv_head, wanted);
    blocks.prepare(s, rows, mask_scratch);
    dropout_mask.prepare(s, rows);
  }

  /// Sets the offsets and the factors, and returns 1 / sum, which is 0 for an empty row. A NaN sum
  /// moves into the offset, from where it reaches only the pairs that are visible.
  PerRow load_factors(const Sequence& s, const SequenceGradients& g) {
    OnlineSoftmax softmax = g.has_lse ? OnlineSoftmax::of_lse(rows, g.statistics)
                                      : OnlineSoftmax::load(rows, g.statistics);
    for (int v = 0; v < rows.vectors; ++v) {
      const Mask is_number = softmax.sum[v] >= 0;
      offset[v] = is_number ? offset_for(softmax.max[v]) : softmax.sum[v];
      softmax.sum[v] = is_number ? softmax.sum[v] : Vec{};
    }
    factor = softmax.normaliser(rows.vectors, s.dropout.scale);
    return softmax.normaliser(rows.vectors, 1);
  }

  /// `dots` are those of O with dO times its factor. An empty row takes no gradient.
  PerRow delta_from(const Sequence& s, const Slice& grad_lse, const PerRow& normaliser,
                    const PerRow& dots) const {
    PerRow result = grad_lse ? rows.read(grad_lse) : PerRow{};
    const auto unscale = static_cast<Real>(s.dropout.scale == 0 ? 0 : 1 / s.dropout.scale);
    for (int v = 0; v < rows.vectors; ++v) {
      result[v] = normaliser[v] == 0 ? Vec{} : dots[v] * unscale - result[v] * normaliser[v];
    }
    return result;
  }

  /// Each row's share of its sink's gradient.
  PerRow sink_terms(const Sequence& s) const {
    PerRow share = rows.read(s.sinks);
    for (int v = 0; v < rows.vectors; ++v) share[v] = -exp(share[v] - offset[v]) * delta[v];
    return share;
  }

  /// Turns scores into the weights that dropout left, and dP into dS. A hidden pair gets zeros
  /// by selection, since its dP may be anything.
  [[gnu::noinline]] void through_softmax(const Sequence& s, const KeyTile& tile, const Scores& p,
                                         const Scores& ds) const {
    with_dropout(s, tile, [&](const auto kept) {
      p.update(
          [kept, of_key = ds.of_key, offsets = offset, deltas = delta](int key, int v, Vec score) {
            const auto is_kept = kept(key, v);
            const Mask is_hidden = score == -infinity;
            const Vec weight = is_hidden ? Vec{} : exp(score - offsets[v]);
            const Vec dp = is_kept ? of_key[key][v] : Vec{};
            of_key[key][v] = is_hidden ? Vec{} : weight * (dp - deltas[v]);
            return is_kept ? weight : Vec{};
          });
    });
  }

  /// Calls `body` with a function that tells, for a key and a vector of rows, which lanes are kept.
  template <class Body>
  [[gnu::always_inline]] void with_dropout(const Sequence& s, const KeyTile& tile,
                                           const Body& body) const {
    if (s.dropout.threshold == 0) {
      body([](int /*key*/, int /*v*/) { return true; });
    } else {
      body(dropout_mask.of(s, tile));
    }
  }
};

struct KeySums {
  KeyGradients k;
  KeyGradients v;

  KeySums(Arena& arena, const Sequence& s, const SequenceGradients& g)
      : k(arena, g.grad_k, s.keys, s.sizes.key), v(arena, g.grad_v, s.keys, s.sizes.value) {}
};

template <class Arithmetic>
class BackwardCell {
 public:
  BackwardCell(Arena& arena, const Sequence& s, const Functions& functions,
               const SequenceGradients& g, const Cell& cell)
      : s_(s),
        g_(g),
        cell_(cell),
        v_(arena, s.v, s.sizes.value),
        weights_(arena.take<PerRow>(tile_keys)),
        grad_scores_(arena.take<PerRow>(tile_keys + lanes)),
        outputs_(arena.take<PerRow>(padded(s.sizes.value))),
        strips_(arena.take_span<BackwardStrip>(ceil_div(cell.rows.size(), strip_rows))),
        scoring_(arena, s, strips_.size),
        grad_out_(arena, strips_.size, s.sizes.value),
        query_rows_(arena, strips_.size, s.sizes.key),
        grad_out_rows_(arena, strips_.size, s.sizes.value),
        arithmetic_(arena),
        stage_(arena, s, functions, strips_.size, &g),
        mask_scratch_(arena.take<std::byte>(functions.mask_scratch_bytes)) {
    for (int n = 0; n < s.bias_count; ++n) {
      needs_grad_scores_ |= static_cast<bool>(g.grad_biases[n]);
    }
  }

  void run(const QueryGradients& query_sums, const KeySums& key_sums) {
    walk(*this, query_sums, key_sums);
  }

 protected:
  /// `pass` is this cell, or a BackwardTangentCell, which has its own version of each step that is
  /// called through `pass`.
  template <class Pass>
  void walk(Pass& pass, const QueryGradients& query_sums, const KeySums& key_sums) {
    load_strips(pass, query_sums);
    if (cell_.rows.end == s_.rows()) {
      key_sums.k.clear(cell_.keys);
      key_sums.v.clear(cell_.keys);
    }

    const Range tokens = s_.tokens_of(cell_.rows);
    const Range keys = pass.has_terms() ? visible_keys() : Range{0, 0};
    for (TileWalk tiles(s_, cell_.kv_head, strips_, tokens, keys); tiles.more();) {
      const KeyTile tile = tiles.take();
      look_ahead(pass, tile, tiles, key_sums);
      for (Index n = strips_.size - 1; n >= 0; --n)
        pass.differentiate(n, tile, query_sums, key_sums);
    }

    if (cell_.keys.end == s_.keys && g_.grad_q) {
      for (Index n = 0; n < strips_.size; ++n) query_sums.store(n, strips_[n].rows, s_.scale);
    }
    if (cell_.rows.begin == 0) {
      key_sums.k.store(cell_.kv_head, cell_.keys);
      key_sums.v.store(cell_.kv_head, cell_.keys);
    }
  }

  /// The five products: S = Q Kᵀ, dP = dO Vᵀ, and then, with dS = P (dP - delta),
  /// dV += Pᵀ dO, dK += dSᵀ Q and dQ += dS K.
  void differentiate(Index n, const KeyTile& tile, const QueryGradients& query_sums,
                     const KeySums& sums) {
    BackwardStrip& strip = strips_[n];
    const Visibility visible(s_, strip.rows, strip.blocks, tile);
    if (visible.none()) return;
    const Scores p(weights_, strip.rows, visible);
    const Scores ds(grad_scores_, strip.rows, visible);

    scoring_.score(arithmetic_, n, tile, p);
    stage_.finish(p, n, strip.rows, tile, visible);
    const bool are_keys_finite = !g_.grad_q || scoring_.k.whole(tile).finite();
    if (!are_keys_finite || !strip.is_grad_out_finite) seen_ = p.seen_pairs();
    if (needs_grad_scores_) arithmetic_.dot(v_.whole(tile), grad_out_, n, ds);
    strip.through_softmax(s_, tile, p, ds);
    if (sums.v.wanted()) add_to_values(n, tile, p, sums.v);
    if (!needs_grad_scores_) return;

    stage_.differentiate(ds, n, strip.rows, tile, visible, cell_.table_sums);
    if (sums.k.wanted()) arithmetic_.add_over_rows(query_rows_, n, ds, sums.k.for_term(tile));
    if (!g_.grad_q) return;
    PerRow* const grad_queries = query_sums.for_term(n, strip.rows);
    scoring_.k.add_weighted(arithmetic_, tile, seen_, ds, splat_rows(1), grad_queries);
  }

  /// dV += Pᵀ dO.
  void add_to_values(Index n, const KeyTile& tile, const Scores& p, const KeyGradients& sums) {
    const BackwardStrip& strip = strips_[n];
    const TileSums grad_values = sums.for_term(tile);
    arithmetic_.add_over_rows(grad_out_rows_, n, p, grad_values);
    if (!strip.is_grad_out_finite) add_non_finite_grad_out(strip, p, grad_values);
  }

  /// Adds the numbers of dO that Pᵀ dO left out, to just the keys that their rows see.
  [[gnu::noinline]] void add_non_finite_grad_out(const BackwardStrip& strip, const Scores& p,
                                                 const TileSums& grad_values) const {
    const auto put = [&](int chunk, int r, int v, Vec x) __attribute__((noinline)) {
      const Real factor = strip.factor.of_row(r);
      const Vec left_out = is_finite(x * factor) ? Vec{} : x * factor;
      if (factor == 0 || !any(left_out != 0)) return;
      const auto add = grad_values.adder(chunk, p.keys);
      for (KeySet keys = seen_.of_row(r); keys != 0; keys &= keys - 1) {
        const int key = __builtin_ctzll(keys);
        add(key, v, left_out * p.of_key[key].of_row(r));
      }
    };
    read_rows(strip.rows, g_.grad_out, s_.sizes.value, put);
  }

  bool has_terms() const { return needs_grad_scores_ || g_.grad_v; }

  Range visible_keys() const {
    if (cell_.rows.empty()) return {0, 0};
    return s_.keys_in_band(s_.tokens_of(cell_.rows)).within(cell_.keys);
  }

  template <class Pass>
  void load_strips(Pass& pass, const QueryGradients& sums) {
    const bool is_first = cell_.keys.begin == 0;
    if (is_first && g_.grad_q) sums.clear(strips_.size);
    for (Index n = 0; n < strips_.size; ++n) {
      BackwardStrip& strip = strips_[n];
      strip.place(s_, cell_.kv_head, {cell_.rows.begin + n * strip_rows, cell_.rows.end},
                  mask_scratch_);
      stage_.prepare(n, strip.rows);
      load_queries(n, strip.rows);
      const PerRow normaliser = strip.load_factors(s_, g_);
      load_grad_out(n, strip, normaliser);
      pass.complete_strip(n, normaliser);
      if (is_first && g_.sink_terms) strip.rows.write(g_.sink_terms, pass.sink_terms(n));
    }
  }

  static void complete_strip(Index /*n*/, const PerRow& /*normaliser*/) {}
  PerRow sink_terms(Index n) const { return strips_[n].sink_terms(s_); }

  void load_queries(Index n, const Strip& rows) {
    scoring_.load_queries(n, rows);
    // What is not finite is left out of these rows, and reaches the keys that it sees through dS.
    if (g_.grad_k) query_rows_.load(n, rows, s_.q, splat_rows(s_.scale));
  }

  void load_grad_out(Index n, BackwardStrip& strip, const PerRow& normaliser) {
    const Strip& rows = strip.rows;
    grad_out_.load(n, rows, g_.grad_out, strip.factor);
    const PerRow dots = dot_with_grad_out(n, g_.out, normaliser);
    Mask faults{};
    for (int v = 0; v < rows.vectors; ++v) faults |= ~is_finite(dots[v]);
    strip.delta = strip.delta_from(s_, g_.grad_lse, normaliser, dots);
    strip.is_grad_out_finite = !any(faults);
    if (g_.grad_v) grad_out_rows_.load(n, rows, g_.grad_out, strip.factor);
  }

  /// An empty row takes no gradient, whatever arrives for it. The sums are in the order of dP, so
  /// that the two cancel in a row with one key; on AMX they only nearly do.
  PerRow dot_with_grad_out(Index n, const Slice& out, const PerRow& normaliser) {
    const Strip& rows = strips_[n].rows;
    rows.read_columns(out, 0, s_.sizes.value, splat_rows(1), outputs_);
    PerRow dots{};
    for (int v = 0; v < rows.vectors; ++v) {
      dots[v] = grad_out_.void_and_dot(n, v, normaliser[v] == 0, outputs_);
    }
    return dots;
  }

  /// Queues the memory that is needed after `tile`: the next one, and the gradients' own. The last
  /// tiles also share out the rows of the cell that follows, which in a wavefront is not known.
  template <class Pass>
  void look_ahead(Pass& pass, const KeyTile& tile, const TileWalk& tiles, const KeySums& sums) {
    const Index head = cell_.kv_head;
    const Range next = tiles.next();
    Prefetcher& ahead = arithmetic_.ahead;
    ahead.clear();
    pass.expect_keys(head, next);
    sums.k.expect_sums(ahead, next);
    sums.v.expect_sums(ahead, next);
    for (int n = 0; n < s_.bias_count; ++n) {
      ahead.add_pairs(s_.biases[n], s_, head, cell_.rows, next);
      ahead.add_pairs(g_.grad_biases[n], s_, head, cell_.rows, next);
    }
    if (cell_.rows.begin == 0) {
      sums.k.expect_store(ahead, head, tile.keys());
      sums.v.expect_store(ahead, head, tile.keys());
    }
    if (g_.grad_q && cell_.keys.end == s_.keys) {
      ahead.add_group(g_.grad_q, s_, head, share_of(cell_.rows, tile), s_.sizes.key);
    }

    const bool ends_head = cell_.rows.begin == 0;
    const Index next_head = head + (ends_head ? 1 : 0);
    const bool is_in_wavefront = cell_.keys.size() < s_.keys;
    if (!is_in_wavefront && next_head < s_.heads.kv) {
      const Index end = ends_head ? s_.rows() : cell_.rows.begin;
      pass.expect_rows(next_head, share_of({max<Index>(end - cell_.rows.size(), 0), end}, tile));
      if (next.empty()) pass.expect_keys(next_head, tiles.first());
    }
    ahead.spread_over(steps_for(cell_.rows.size(), tile.count, pass.multiplied_channels()));
  }

  void expect_keys(Index kv_head, Range keys) {
    scoring_.k.expect(arithmetic_.ahead, kv_head, keys);
    v_.expect(arithmetic_.ahead, kv_head, keys);
  }

  void expect_rows(Index kv_head, Range rows) {
    Prefetcher& ahead = arithmetic_.ahead;
    ahead.add_group(g_.statistics, s_, kv_head, rows, 2);
    ahead.add_group(s_.q, s_, kv_head, rows, s_.sizes.key);
    ahead.add_group(g_.grad_out, s_, kv_head, rows, s_.sizes.value);
    ahead.add_group(g_.out, s_, kv_head, rows, s_.sizes.value);
  }

  /// The channels of a pair, summed over the products.
  int multiplied_channels() const { return 3 * s_.sizes.key + 2 * s_.sizes.value; }

  /// The part of `rows` that falls to `tile`, if each of the last tiles takes a strip or more.
  Range share_of(Range rows, const KeyTile& tile) const {
    const Range keys = tiles_around(visible_keys());
    const auto each = max<Index>(rows.size() * tile_keys / keys.size() + 1, strip_rows);
    const Index end = rows.end - (keys.end - 1 - tile.first) / tile_keys * each;
    return Range{end - each, end}.within(rows);
  }

  const Sequence& s_;
  const SequenceGradients& g_;
  const Cell& cell_;
  bool needs_grad_scores_ = g_.grad_q || g_.grad_k || cell_.table_sums != nullptr;
  TileOperand<typename Arithmetic::Tile> v_;
  PerRow* weights_;
  PerRow* grad_scores_;  ///< With room for a whole square from any key on.
  PerRow* outputs_;      ///< The columns of O, for one strip.
  Span<BackwardStrip> strips_;
  // Q and dO enter two products each: by columns against K and V, and by rows against dS and P.
  Rescoring<Arithmetic> scoring_;
  typename Arithmetic::Columns grad_out_;
  typename Arithmetic::Rows query_rows_;
  typename Arithmetic::Rows grad_out_rows_;
  Arithmetic arithmetic_;
  ScoreStage stage_;
  std::byte* mask_scratch_;
  PairSet seen_{};  ///< Set only where K or dO is not finite.
};

}  // namespace rapt::cpu::RAPT_ISA
