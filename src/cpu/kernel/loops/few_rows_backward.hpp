// The backward pass over a KV head of few rows, which would leave most lanes of a strip idle. The
// channels lie across the lanes, so nothing is transposed, and one tile completes its dK and dV.
#pragma once

#include "cpu/kernel/loops/backward.hpp"
#include "cpu/kernel/products/row_table.hpp"

namespace rapt::cpu::RAPT_ISA {

class FewRowsBackward {
 public:
  /// The cell has all the rows and keys of its head.
  FewRowsBackward(Arena& arena, const Sequence& s, const Functions& functions,
                  const SequenceGradients& g, const Cell& cell)
      : s_(s),
        g_(g),
        cell_(cell),
        streamed_(arena, s),
        weights_(arena.take<PerRow>(tile_keys)),
        grad_scores_(arena.take<PerRow>(tile_keys + lanes)),
        queries_(arena, few_rows, s.sizes.key),
        grad_out_(arena, few_rows, s.sizes.value),
        grad_queries_(arena, few_rows, s.sizes.key),
        parked_(arena, few_rows, s.sizes.key),
        keys_(arena, tile_keys, s.sizes.key),
        values_(arena, tile_keys, s.sizes.value),
        stage_(arena, s, functions, 1, &g),
        mask_scratch_(arena.take<std::byte>(functions.mask_scratch_bytes)) {}

  [[gnu::noinline]] void run() {
    load_strip();
    const Range tokens{0, s_.queries};
    const Span<BackwardStrip> strips{&strip_, 1};
    Index unwritten = 0;
    for (TileWalk walk(s_, cell_.kv_head, strips, tokens, s_.keys_in_band(tokens)); walk.more();) {
      const KeyTile tile = walk.take();
      const Visibility visible(s_, strip_.rows, strip_.blocks, tile);
      if (visible.none()) continue;
      const Range keys{tile.first + visible.keys().begin, tile.first + visible.keys().end};
      write_zeros({unwritten, keys.begin});
      differentiate(tile, visible, keys);
      unwritten = keys.end;
    }
    write_zeros({unwritten, s_.keys});
    if (g_.grad_q) store_grad_queries();
  }

 private:
  /// The five products of BackwardCell::differentiate. `values_` holds V and then dV, and `keys_`
  /// holds K and then dK.
  void differentiate(const KeyTile& tile, const Visibility& visible, Range keys) {
    const Index head = cell_.kv_head;
    const Scores p(weights_, strip_.rows, visible);
    const Scores ds(grad_scores_, strip_.rows, visible);

    streamed_.score(0, tile, p.keys);
    streamed_.unpack(p);
    stage_.finish(p, 0, strip_.rows, tile, visible);
    const bool are_keys_finite = !g_.grad_q || keys_.load({s_.k, head, keys});
    is_finite_ = are_keys_finite && are_rows_finite_;
    if (!is_finite_) seen_ = p.seen_pairs();
    values_.load({s_.v, head, keys});
    values_.dot(ds.keys.size(), grad_out_, strip_.rows.rows, ds.of_key + ds.keys.begin);
    strip_.through_softmax(s_, tile, p, ds);
    if (g_.grad_v) {
      sum_over_rows(p, grad_out_, values_);
      values_.store({g_.grad_v, head, keys});
    }

    stage_.differentiate(ds, 0, strip_.rows, tile, visible, cell_.table_sums);
    if (g_.grad_q) add_over_keys(ds);
    if (g_.grad_k) {
      sum_over_rows(ds, queries_, keys_);
      keys_.store({g_.grad_k, head, keys});
    }
  }

  /// Tells whether a row takes a key of `run`. A weight of zero does not stop a NaN, so where there
  /// is one, hidden pairs are left out.
  auto pairs_in(KeyRun run) const {
    return [all = is_finite_, &seen = seen_, run](int row, int key) {
      return all || contains(seen.of_row(row), run.begin + key);
    };
  }

  /// sums[key] = Σ_row weights[key][row] · rows[row], as in Pᵀ dO and dSᵀ Q.
  [[gnu::noinline]] void sum_over_rows(const Scores& weights, const RowTable& rows,
                                       const RowTable& sums) const {
    const KeyRun run = weights.keys;
    sums.combine<false>(run.size(), {weights.of_key[run.begin].numbers(), strip_rows, 1}, rows,
                        strip_.rows.rows,
                        [takes = pairs_in(run)](int key, int row) { return takes(row, key); });
  }

  /// dQ += dS K.
  [[gnu::noinline]] void add_over_keys(const Scores& ds) {
    const int rows = strip_.rows.rows;
    tally_.count(terms_per_parking, [&] {
      if (!tally_.has_parked) parked_.clear(rows);
      Vec* parked = parked_.vectors(rows).begin();
      for (Vec& recent : grad_queries_.vectors(rows)) {
        *parked = park(*parked, recent);
        ++parked;
      }
    });
    const KeyRun run = ds.keys;
    grad_queries_.combine<true>(rows, {ds.of_key[run.begin].numbers(), 1, strip_rows}, keys_,
                                run.size(), pairs_in(run));
  }

  void store_grad_queries() const {
    const int rows = strip_.rows.rows;
    if (tally_.has_parked) {
      const Vec* parked = parked_.vectors(rows).begin();
      for (Vec& recent : grad_queries_.vectors(rows)) recent += *parked++;
    }
    grad_queries_.scale(rows, splat_rows(s_.scale));
    grad_queries_.store({g_.grad_q, strip_.rows});
  }

  /// Gives their gradients to keys that no row sees.
  void write_zeros(Range keys) const {
    for (Index first = keys.begin; first < keys.end; first += tile_keys) {
      const Range some{first, min(first + tile_keys, keys.end)};
      keys_.clear(static_cast<int>(some.size()));
      values_.clear(static_cast<int>(some.size()));
      if (g_.grad_k) keys_.store({g_.grad_k, cell_.kv_head, some});
      if (g_.grad_v) values_.store({g_.grad_v, cell_.kv_head, some});
    }
  }

  /// delta is summed in the order of dP, so that the two cancel in a row with one key.
  void load_strip() {
    const Strip& rows = strip_.rows;
    strip_.place(s_, cell_.kv_head, cell_.rows, mask_scratch_);
    stage_.prepare(0, rows);
    streamed_.load_queries(0, rows, s_.scale);
    const PerRow normaliser = strip_.load_factors(s_, g_);

    queries_.load({s_.q, rows});
    grad_out_.load({g_.grad_out, rows});
    are_rows_finite_ = queries_.scale(rows.rows, splat_rows(s_.scale));
    are_rows_finite_ &= grad_out_.scale(rows.rows, strip_.factor);
    grad_queries_.clear(rows.rows);

    values_.load({g_.out, rows});
    values_.dot(rows.rows, grad_out_, rows.rows, grad_scores_);
    PerRow dots{};
    for (int r = 0; r < rows.rows; ++r) dots.numbers()[r] = grad_scores_[r].of_row(r);
    strip_.delta = strip_.delta_from(s_, g_.grad_lse, normaliser, dots);
    if (g_.sink_terms) rows.write(g_.sink_terms, strip_.sink_terms(s_));
  }

  const Sequence& s_;
  const SequenceGradients& g_;
  const Cell& cell_;
  StreamedScores streamed_;
  PerRow* weights_;
  PerRow* grad_scores_;  ///< With room for a whole square from any key on.
  RowTable queries_;     ///< Times the scale.
  RowTable grad_out_;    ///< Times each row's factor.
  RowTable grad_queries_;
  RowTable parked_;
  RowTable keys_;
  RowTable values_;
  ScoreStage stage_;
  std::byte* mask_scratch_;
  Tally tally_{};
  bool are_rows_finite_ = true;
  bool is_finite_ = true;  ///< Whether Q, dO and the tile of K all are.
  BackwardStrip strip_;
  PairSet seen_{};  ///< Set only if they are not.
};

}  // namespace rapt::cpu::RAPT_ISA
