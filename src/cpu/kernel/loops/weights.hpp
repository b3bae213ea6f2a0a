// The passes through the forward tile loop that give attention weights. None touches V.
#pragma once

#include "cpu/kernel/loops/forward.hpp"
#include "cpu/kernel/products/register_tile.hpp"
#include "cpu/kernel/products/streamed_products.hpp"
#include "cpu/kernel/products/tiled_products.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Q Kᵀ alone, for many rows.
template <class Arithmetic>
class TiledDots {
 public:
  TiledDots(Arena& arena, const Sequence& s, Index rows)
      : s_(s),
        rows_(rows),
        k_(arena, s.k, s.sizes.key),
        queries_(arena, ceil_div(rows, strip_rows), s.sizes.key),
        arithmetic_(arena) {}

  void load_queries(Index n, const Strip& strip) {
    queries_.load(n, strip, s_.q, splat_rows(s_.scale));
  }

  void begin_tile(const KeyTile& tile, const Upcoming& next) {
    arithmetic_.ahead.clear();
    k_.expect(arithmetic_.ahead, next.kv_head, next.keys);
    arithmetic_.ahead.spread_over(steps_for(rows_, tile.count, s_.sizes.key));
  }

  void score(Index n, const KeyTile& tile, const Scores& scores) {
    arithmetic_.dot(k_.whole(tile), queries_, n, scores);
  }

 private:
  const Sequence& s_;
  Index rows_;
  TileOperand<typename Arithmetic::Tile> k_;
  typename Arithmetic::Columns queries_;
  Arithmetic arithmetic_;
};

/// Q Kᵀ alone, for one strip of few rows.
class StreamedDots {
 public:
  StreamedDots(Arena& arena, const Sequence& s, Index /*rows*/) : s_(s), scores_(arena, s) {}

  void load_queries(Index /*n*/, const Strip& strip) { scores_.load_queries(0, strip, s_.scale); }
  void begin_tile(const KeyTile& /*tile*/, const Upcoming& next) { scores_.expect(next); }

  void score(Index /*n*/, const KeyTile& tile, const Scores& scores) {
    scores_.score(0, tile, scores.keys);
    scores_.unpack(scores);
  }

 private:
  const Sequence& s_;
  StreamedScores scores_;
};

/// What becomes of one strip's finished scores.
class WeighedStrip {
 public:
  /// `first_row` is the strip's among those of its KV head.
  [[gnu::noinline]] void start(const Sequence& s, const WeightsTask& task, const Strip& strip,
                               Index first_row) {
    states_ =
        reinterpret_cast<OnlineSoftmax*>(task.statistics) + first_row / strip_rows * task.splits;
    if (task.goal == WeightsGoal::statistics) {
      states_[task.split].start(s, strip);
      parked_.start();
      return;
    }
    join_splits(task.splits, strip.vectors, s.dropout.scale);
    if (task.goal == WeightsGoal::key_sums) return;
    places_.place(task.places, {first_row, first_row + strip.rows});
    unwritten_ = task.keys.begin;
  }

  [[gnu::noinline]] void consume(const Sequence& s, const WeightsTask& task,
                                 const ForwardStrip& strip, const KeyTile& tile,
                                 const Scores& scores) {
    if (task.goal == WeightsGoal::statistics) {
      parked_.before_tile(states_[task.split], strip.rows.vectors);
      states_[task.split].weigh(scores, strip.rows.rows);
      return;
    }
    // Hidden pairs are selected, so that they get 0 in a row of NaN too.
    scores.update([offsets = offset_, factors = factor_](int /*key*/, int v, Vec score) {
      return score == -infinity ? Vec{} : exp(score - offsets[v]) * factors[v];
    });
    strip.dropout_mask.drop(scores, s, tile);
    if (task.goal == WeightsGoal::key_sums) {
      add_over_rows(scores, task.key_sums + (tile.first - task.keys.begin));
      return;
    }
    const KeyRun run = scores.keys;
    write_zeros(task.out, tile.first + run.begin);
    places_.write_columns(task.out, unwritten_, run.size(), scores.of_key + run.begin);
    unwritten_ += run.size();
  }

  void finish(const WeightsTask& task, const Strip& strip) {
    if (task.goal == WeightsGoal::statistics) parked_.finish(states_[task.split], strip.vectors);
    if (task.goal == WeightsGoal::weights) write_zeros(task.out, task.keys.end);
  }

 private:
  void join_splits(Index splits, int vectors, double scale) {
    const Span<const OnlineSoftmax> parts{states_, splits};
    OnlineSoftmax whole{};
    for (int v = 0; v < vectors; ++v) {
      Vec top = splat(-infinity);
      for (const OnlineSoftmax& part : parts) top = greater_of(part.max[v], top);
      offset_[v] = offset_for(top);
      for (const OnlineSoftmax& part : parts) {
        whole.sum[v] = multiply_add(part.sum[v], exp(part.max[v] - offset_[v]), whole.sum[v]);
      }
    }
    factor_ = whole.normaliser(vectors, scale);
  }

  /// Only one strip is summed in Real, so a total's error does not grow with the rows.
  static void add_over_rows(const Scores& weights, double* totals) {
    const KeyRun run = weights.keys;
    const Mask is_row = weights.rows_in_last_vector();
    with_width(weights.vectors, [&]<int width>() {
      for (int first = run.begin; first < run.end; first += lanes) {
        const int count = min(lanes, run.end - first);
        Vec of_key[lanes];
        unrolled<lanes>([&](int n) {
          const PerRow& line = weights.of_key[first + min(n, count - 1)];
          of_key[n] = is_row ? line[width - 1] : Vec{};
          unrolled<width - 1>([&](int v) { of_key[n] += line[v]; });
        });
        const Vec sums = sum_each(of_key);
        for (int n = 0; n < count; ++n) totals[first + n] += sums[n];
      }
    });
  }

  /// Fills in the keys before `end` that the loop has stepped over.
  [[gnu::noinline]] void write_zeros(const MutableSlice& out, Index end) {
    const Index count = end - unwritten_;
    const Index bytes = size_of(out.dtype);
    const bool is_adjacent = out.column_stride == bytes;
    for (int r = 0; r < places_.rows && count > 0; ++r) {
      std::byte* const first = out.at(places_.head[r], places_.token[r], unwritten_);
      for (Index n = 0; n < (is_adjacent ? 1 : count); ++n) {
        __builtin_memset(first + n * out.column_stride, 0, is_adjacent ? count * bytes : bytes);
      }
    }
    unwritten_ = end;
  }

  OnlineSoftmax* states_;  ///< One for each split.
  ParkedSoftmax parked_;
  PerRow offset_;
  PerRow factor_;
  Strip places_;     ///< The rows as `out` numbers them.
  Index unwritten_;  ///< The first key that `out` still lacks.
};

/// `Dots` is TiledDots or StreamedDots. It serves one KV head.
template <class Dots>
class WeightsPass {
 public:
  using Target = WeightsTask;

  WeightsPass(Arena& arena, const Sequence& s, Range rows, const WeightsTask& task)
      : s_(s),
        rows_(rows),
        task_(task),
        dots_(arena, s, rows.size()),
        strips_(arena.take<WeighedStrip>(ceil_div(rows.size(), strip_rows))) {}

  Range tokens() const {
    return task_.chosen ? task_.chosen.tokens_of(rows_) : s_.tokens_of(rows_);
  }

  void start(Index n, Strip& strip, Index kv_head, Range wanted) {
    if (task_.chosen) {
      strip.place(task_.chosen, wanted);
    } else {
      strip.place(s_, kv_head, wanted);
    }
    strips_[n].start(s_, task_, strip, wanted.begin);
    dots_.load_queries(n, strip);
  }

  void begin_tile(const KeyTile& tile, const Upcoming& next) { dots_.begin_tile(tile, next); }
  void score(Index n, const KeyTile& tile, const Scores& scores, const Visibility& /*visible*/) {
    dots_.score(n, tile, scores);
  }

  void consume(Index n, const ForwardStrip& strip, const KeyTile& tile, const Scores& scores,
               const Visibility& /*visible*/) {
    strips_[n].consume(s_, task_, strip, tile, scores);
  }

  static bool needs_stage() { return true; }
  static bool must_redo() { return false; }
  void finish(Index n, const Strip& strip, Index /*kv_head*/) { strips_[n].finish(task_, strip); }

 private:
  const Sequence& s_;
  Range rows_;
  const WeightsTask& task_;
  Dots dots_;
  WeighedStrip* strips_;
};

}  // namespace rapt::cpu::RAPT_ISA
