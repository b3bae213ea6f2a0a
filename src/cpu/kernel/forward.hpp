// The forward pass over one block of query rows.
#pragma once

#include "cpu/kernel/products.hpp"
#include "cpu/kernel/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// A strip, with what it carries from tile to tile. Both matrices are stored column by column.
struct ForwardStrip {
  Strip rows;
  RowTerms terms;
  OnlineSoftmax softmax;
  PerRow* queries;  ///< Already scaled.
  PerRow* output;   ///< Not yet divided by the softmax's sum.
};

class ForwardBlock {
 public:
  ForwardBlock(Arena& arena, HeadSizes sizes, Index most_rows)
      : keys_(arena, sizes.key),
        values_(arena, sizes.value),
        scores_(arena.take<PerRow>(tile_keys)),
        strips_(arena.take<ForwardStrip>(ceil_div(most_rows, strip_rows))),
        columns_(arena.take<PerRow>(ceil_div(most_rows, strip_rows) *
                                    (padded(sizes.key) + padded(sizes.value)))) {}

  /// `more_heads` says whether the same rows of the next KV head come next.
  void attend(const Sequence& s, Index kv_head, Range rows, const SequenceOutputs& outputs,
              bool more_heads) {
    ForwardStrip* const end = load_queries(s, kv_head, rows);
    const Range tokens{strips_->rows.tokens().begin, end[-1].rows.tokens().end};
    const Range keys = s.keys_in_band(tokens);

    for (Index first = keys.begin - keys.begin % tile_keys; first < keys.end; first += tile_keys) {
      const KeyTile tile(s, kv_head, first);
      bool loaded = false;
      ahead_.clear();
      if (first + tile_keys < keys.end) {
        const Range next = Range{first + tile_keys, first + 2 * tile_keys}.within({0, s.keys});
        ahead_.add(s.k, kv_head, next, s.sizes.key);
        ahead_.add(s.v, kv_head, next, s.sizes.value);
      }
      for (ForwardStrip* strip = strips_; strip != end; ++strip) {
        const Visibility visible(s, strip->rows, tile);
        if (visible.none()) continue;
        if (!loaded) {
          keys_.load(s.k, tile);
          values_.load(s.v, tile);
          loaded = true;
        }
        const Scores scores{scores_, visible.keys(), strip->rows.vectors};
        dot_with_keys(keys_, scores.keys, strip->queries, scores.vectors, scores_, ahead_);
        finish_scores(scores, s, strip->rows, strip->terms, tile, visible);
        if (!values_.finite()) {
          values_.load(s.v, tile);
          values_.keep_only(scores.seen());
        }
        const PerRow shrink = strip->softmax.weigh(scores);
        add_weighted_keys(values_, scores.keys, scores_, scores.vectors, shrink, strip->output,
                          ahead_);
      }
    }
    for (const ForwardStrip* strip = strips_; strip != end; ++strip) store(*strip, outputs);
  }

 private:
  static int padded(int channels) { return round_up(channels, panel_channels); }

  ForwardStrip* load_queries(const Sequence& s, Index kv_head, Range rows) {
    ForwardStrip* strip = strips_;
    for (PerRow* columns = columns_; !rows.empty(); rows.begin += strip_rows, ++strip) {
      strip->rows.place(s, kv_head, rows);
      strip->terms.prepare(s, strip->rows);
      strip->softmax.start(s, strip->rows);
      strip->queries = columns;
      strip->output = columns + padded(s.sizes.key);
      columns = strip->output + padded(s.sizes.value);
      strip->rows.read_columns(s.q, 0, s.sizes.key, static_cast<Real>(s.scale), strip->queries);
      __builtin_memset(strip->output, 0, padded(s.sizes.value) * sizeof(PerRow));
    }
    return strip;
  }

  void store(const ForwardStrip& strip, const SequenceOutputs& outputs) const {
    const Strip& rows = strip.rows;
    rows.write_columns(outputs.out, values_.channels(), strip.softmax.normaliser(rows.vectors),
                       strip.output);
    if (outputs.lse) rows.write(outputs.lse, strip.softmax.log_sum_exp(rows.rows));
  }

  Panels keys_;
  Panels values_;
  PerRow* scores_;
  ForwardStrip* strips_;
  PerRow* columns_;
  Prefetcher ahead_;
};

}  // namespace rapt::cpu::RAPT_ISA
