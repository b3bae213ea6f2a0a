// The forward pass's two products for one strip of few rows, straight from the cache.
#pragma once

#include "cpu/kernel/loops/tile_walk.hpp"
#include "cpu/kernel/products/streaming.hpp"

namespace rapt::cpu::RAPT_ISA {

/// K or V, a tile at a time, where it lies. Only channels that lie apart are copied.
class StreamedOperand {
 public:
  StreamedOperand(Arena& arena, const KeySlice& source, int channels)
      : source_(source),
        channels_(channels),
        element_bytes_(size_of(source.dtype)),
        copies_(arena.take<std::byte>(Index{tile_keys} * channels * Index{sizeof(Real)})) {}

  /// The next tile, which may be found one tile before its turn.
  Lookahead expect(Index kv_head, Range keys) {
    KeyRows& rows = lists_[1 - current_];
    expected_head_ = kv_head;
    expected_key_ = keys.empty() ? -1 : keys.begin;
    if (keys.empty()) return idle();
    rows.locate(source_, kv_head, keys);
    if (!is_adjacent()) return idle();

    const Index row_bytes = channels_ * element_bytes_;
    Lookahead::Run* next = runs_;
    const auto add = [&next](const std::byte* first, Index bytes) {
      const auto begin = reinterpret_cast<std::uintptr_t>(first);
      *next++ = {begin - begin % cache_line_bytes, begin + bytes};
    };
    if (source_.row_stride == row_bytes) {
      for_each_run(source_, kv_head, keys, [&](Range run, const std::byte* first) {
        add(first, run.size() * row_bytes);
        __builtin_prefetch(first);  // Has the page's address translated before its turn.
      });
    } else {
      for (Index key = 0; key < keys.size(); ++key) add(rows.of_key[key], row_bytes);
    }
    *next = {next[-1].end, Lookahead::endless};
    return Lookahead(runs_);
  }

  /// One that fetches nothing from far away.
  Lookahead idle() {
    runs_[0] = {reinterpret_cast<std::uintptr_t>(copies_), Lookahead::endless};
    return Lookahead(runs_);
  }

  const KeyRows& turn_to(const KeyTile& tile) {
    if (expected_head_ != tile.kv_head || expected_key_ != tile.first) {
      expect(tile.kv_head, tile.keys());
    }
    expected_key_ = -1;
    current_ = 1 - current_;
    if (!is_adjacent()) copy(lists_[current_], tile.count);
    return lists_[current_];
  }

 private:
  bool is_adjacent() const { return source_.column_stride == element_bytes_ || channels_ == 1; }

  [[gnu::noinline]] void copy(KeyRows& rows, int count) const {
    const Index row_bytes = channels_ * element_bytes_;
    for (int key = 0; key < count; ++key) {
      for (int c = 0; c < channels_; ++c) {
        __builtin_memcpy(copies_ + key * row_bytes + c * element_bytes_,
                         rows.of_key[key] + c * source_.column_stride, element_bytes_);
      }
    }
    for (int key = 0; key < tile_keys + most_keys_per_step; ++key) {
      rows.of_key[key] = copies_ + min(key, count - 1) * row_bytes;
    }
  }

  const KeySlice& source_;
  int channels_;
  Index element_bytes_;
  std::byte* copies_;
  KeyRows lists_[2];
  Lookahead::Run runs_[tile_keys + 1];
  int current_ = 0;
  Index expected_head_ = 0;
  Index expected_key_ = -1;
};

/// Q Kᵀ. The backward pass uses it too, since its scores must round as the forward pass's did.
class StreamedScores {
 public:
  StreamedScores(Arena& arena, const Sequence& s)
      : s_(s),
        k_(arena, s.k, s.sizes.key),
        queries_(arena, few_rows, ceil_div(s.sizes.key, lanes)) {}

  void load_queries(const Strip& strip, double scale) {
    rows_ = strip.rows;
    queries_.cleared(rows_, round_up(rows_, 4) - rows_);
    with_access(s_.q, [&, channels = s_.sizes.key](const auto access) {
      for (int r = 0; r < rows_; ++r) {
        const std::byte* const row = s_.q.at(strip.head[r], strip.token[r]);
        for (int c = 0; c < channels; c += lanes) {
          const Vec x = access.load(row + c * access.column_stride, min(lanes, channels - c));
          queries_[r][c / lanes] = x * static_cast<Real>(scale);
        }
      }
    });
  }

  void score(const KeyTile& tile, const Scores& scores, Lookahead ahead) {
    multiply(k_.turn_to(tile), scores, ahead);
  }

  /// Where no V is read in between, the next tile's K is fetched while this one's is used.
  void score_before(const Upcoming& next, const KeyTile& tile, const Scores& scores) {
    const KeyRows& keys = k_.turn_to(tile);
    multiply(keys, scores, k_.expect(next.kv_head, next.keys));
  }

  Lookahead expect(Index kv_head, Range keys) { return k_.expect(kv_head, keys); }
  Lookahead idle() { return k_.idle(); }
  int rows() const { return rows_; }

 private:
  void multiply(const KeyRows& keys, const Scores& scores, Lookahead ahead) const {
    for_each_row_group(s_.k.dtype, rows_, [&]<DType dtype, int rows>(int first) {
      stream_dots<dtype, rows>(keys, s_.sizes.key, queries_[first], scores, first, ahead);
    });
  }

  const Sequence& s_;
  StreamedOperand k_;
  Table<Vec> queries_;
  int rows_ = 0;
};

/// A tile's V is fetched while its K is used, and the next tile's K while its V is.
class StreamedProducts {
 public:
  /// The schedule splits the keys of so few rows into runs that are too short to park.
  static constexpr bool has_long_sums = false;

  StreamedProducts(Arena& arena, const Sequence& s, Range /*rows*/, const MutableSlice& out)
      : s_(s),
        out_(out),
        scores_(arena, s),
        v_(arena, s.v, s.sizes.value),
        outputs_(arena, few_rows, ceil_div(s.sizes.value, lanes)) {}

  void load_queries(Index /*n*/, const Strip& strip, double scale) {
    scores_.load_queries(strip, scale);
    outputs_.cleared(0, round_up(strip.rows, 4));
    rows_may_differ_ = false;
  }

  void begin_tile(const KeyTile& /*tile*/, const Upcoming& next) { next_ = next; }

  void score(Index /*n*/, const KeyTile& tile, const Scores& scores) {
    scores_.score(tile, scores, v_.expect(tile.kv_head, tile.keys()));
  }

  struct Values {
    const KeyRows& rows;
    KeySet seen;
  };

  /// A weight of zero does not stop a NaN, so keys that no row sees are left out.
  Values values_seen(const KeyTile& tile, const Scores& scores, const Visibility& visible) {
    if (is_redoing_) seen_ = scores.seen_pairs();
    const bool scores_may_hide = s_.bias_count > 0 || s_.score_mod != nullptr;
    rows_may_differ_ = rows_may_differ_ || scores_may_hide || !visible.rows_agree();
    return {v_.turn_to(tile), scores_may_hide ? scores.seen() : visible.seen_by_any()};
  }

  void add_weighted(Index /*n*/, Values values, const Scores& weights, const PerRow& shrink) {
    const Lookahead ahead = scores_.expect(next_.kv_head, next_.keys);
    if (is_redoing_) {
      add_row_by_row(values.rows, weights, shrink);
      return;
    }
    for_each_row_group(s_.v.dtype, scores_.rows(), [&]<DType dtype, int rows>(int first) {
      stream_sums<dtype, rows>({values.rows, values.seen, weights.of_key, shrink, first},
                               s_.sizes.value, outputs_[first], ahead);
    });
  }

  /// Whether the head must be run once more. Rows share each load of V, so a value that is not
  /// finite may have reached one that does not see it, and to look for that earlier would cost.
  bool must_redo() {
    is_redoing_ = !is_redoing_ && rows_may_differ_ && scores_.rows() > 1 && !are_outputs_finite();
    return is_redoing_;
  }

  /// A factor of 0 writes zeros, whatever has been summed.
  void store(Index /*n*/, const Strip& strip, const PerRow& factor) const {
    with_access(out_, [&, channels = s_.sizes.value](const auto access) {
      for (int r = 0; r < strip.rows; ++r) {
        std::byte* const row = out_.at(strip.head[r], strip.token[r]);
        const Real by = factor.of_row(r);
        for (int c = 0; c < channels; c += lanes) {
          access.store(row + c * access.column_stride,
                       by == 0 ? Vec{} : outputs_[r][c / lanes] * by, min(lanes, channels - c));
        }
      }
    });
  }

 private:
  bool are_outputs_finite() const {
    Bits faults{};
    for (const Vec x : Span<Vec>{outputs_[0], Index{scores_.rows()} * outputs_.length()}) {
      faults |= Bits(x * 0);
    }
    return !any(Vec(faults) != 0);
  }

  /// Each row takes only its own keys. The others had weights of zero, so its bits are the same.
  [[gnu::noinline]] void add_row_by_row(const KeyRows& values, const Scores& weights,
                                        const PerRow& shrink) {
    with_stored_type(s_.v.dtype, [&]<DType dtype>() {
      for (int r = 0; r < scores_.rows(); ++r) {
        stream_sums<dtype, 1>({values, seen_.of_row(r), weights.of_key, shrink, r}, s_.sizes.value,
                              outputs_[r], v_.idle());
      }
    });
  }

  const Sequence& s_;
  const MutableSlice& out_;
  StreamedScores scores_;
  StreamedOperand v_;
  Table<Vec> outputs_;
  Upcoming next_{};
  bool rows_may_differ_ = false;  ///< In the keys that they have seen.
  bool is_redoing_ = false;
  PairSet seen_{};  ///< Set only while redoing.
};

}  // namespace rapt::cpu::RAPT_ISA
