// The forward pass's two products for one strip of few rows, straight from the cache.
#pragma once

#include "cpu/kernel/loops/tile_walk.hpp"
#include "cpu/kernel/products/streaming.hpp"
#include "cpu/kernel/products/token_scales.hpp"
#include "cpu/kernel/score/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// K or V, a tile at a time, where it lies. Only channels that lie apart are copied.
class StreamedOperand {
 public:
  StreamedOperand(Arena& arena, const KeySlice& source, int channels)
      : source_(source),
        channels_(channels),
        element_bytes_(size_of(source.dtype)),
        copies_(arena.take<std::byte>(Index{tile_keys} * channels * Index{sizeof(Real)})) {}

  /// Locates the next tile, up to one tile before its turn, and returns the memory to fetch.
  Lookahead::Runs expect(Index kv_head, Range keys) {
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
    return runs_;
  }

  /// Returns runs that fetch nothing from far away.
  Lookahead::Runs idle() {
    runs_[0] = {reinterpret_cast<std::uintptr_t>(copies_), Lookahead::endless};
    return runs_;
  }

  const KeyRows& turn_to(const KeyTile& tile) {
    if (expected_head_ != tile.kv_head || expected_key_ != tile.first) {
      expect(tile.kv_head, tile.keys());
    }
    expected_key_ = -1;
    current_ = 1 - current_;
    if (!is_adjacent()) copy(lists_[current_]);
    return lists_[current_];
  }

 private:
  bool is_adjacent() const { return source_.column_stride == element_bytes_ || channels_ == 1; }

  [[gnu::noinline]] void copy(KeyRows& rows) const {
    const int count = rows.count;
    const Index row_bytes = channels_ * element_bytes_;
    for (int key = 0; key < count; ++key) {
      for (int c = 0; c < channels_; ++c) {
        __builtin_memcpy(copies_ + key * row_bytes + c * element_bytes_,
                         rows.of_key[key] + c * source_.column_stride, element_bytes_);
      }
    }
    for (int key = 0; key < count + most_keys_per_step; ++key) {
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
        queries_(arena, few_rows, ceil_div(s.sizes.key, lanes)),
        packed_(arena.take<PackedScores>(few_rows / most_packed_rows)) {}

  void load_queries(const Strip& strip, double scale) {
    rows_ = strip.rows;
    if (rows_ % 4 == 3) queries_.cleared(rows_);  // The last group overhangs.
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

  /// Leaves the scores packed.
  void score(const KeyTile& tile, KeyRun run, Lookahead::Runs ahead) {
    multiply(k_.turn_to(tile), run, ahead);
  }

  /// Where no V is read in between, the next tile's K is fetched while this one's is used.
  void score_before(const Upcoming& next, const KeyTile& tile, KeyRun run) {
    const KeyRows& keys = k_.turn_to(tile);
    multiply(keys, run, k_.expect(next.kv_head, next.keys));
  }

  [[gnu::noinline]] void unpack(const Scores& to) const {
    for_each_row_group(rows_, [&]<int rows>(int first) { packed(first).unpack<rows>(to, first); });
  }

  [[gnu::noinline]] void pack(const Scores& from) const {
    for_each_row_group(rows_, [&]<int rows>(int first) { packed(first).pack<rows>(from, first); });
  }

  bool hides_any(KeyRun run) const {
    bool hides = false;
    for_each_row_group(
        rows_, [&]<int rows>(int first) { hides |= packed(first).hides_any(run.size() * rows); });
    return hides;
  }

  PackedScores& packed(int first_row) const { return packed_[first_row / most_packed_rows]; }
  Lookahead::Runs expect(Index kv_head, Range keys) { return k_.expect(kv_head, keys); }
  Lookahead::Runs idle() { return k_.idle(); }
  int rows() const { return rows_; }

 private:
  void multiply(const KeyRows& keys, KeyRun run, Lookahead::Runs ahead) const {
    for_each_row_group(rows_, [&]<int rows>(int first) {
      with_stored_type(s_.k.dtype, [&]<DType dtype>() {
        stream_dots<dtype, rows>(keys, run, s_.sizes.key, queries_[first], packed(first), ahead);
      });
    });
  }

  const Sequence& s_;
  StreamedOperand k_;
  Table<Vec> queries_;
  PackedScores* packed_;  ///< One for each group of rows.
  int rows_ = 0;
};

/// A tile's V is fetched while its K is used, and the next tile's K while its V is. The schedule
/// splits the keys of so few rows into runs that are too short to park.
class StreamedProducts {
 public:
  StreamedProducts(Arena& arena, const Sequence& s, Range /*rows*/, const MutableSlice& out)
      : s_(s),
        out_(out),
        scores_(arena, s),
        v_(arena, s.v, s.sizes.value),
        k_scales_(s.k),
        v_scales_(s.v),
        outputs_(arena, few_rows, ceil_div(s.sizes.value, lanes)) {}

  void load_queries(Index /*n*/, const Strip& strip, double scale) {
    scores_.load_queries(strip, scale);
    outputs_.cleared(0, strip.rows % 4 == 3 ? strip.rows + 1 : strip.rows);
    rows_may_differ_ = false;
  }

  void begin_tile(const KeyTile& /*tile*/, const Upcoming& next) { next_ = next; }

  /// `scores` is filled only if something is going to read it.
  void score(Index /*n*/, const KeyTile& tile, const Scores& scores, const Visibility& visible) {
    scores_.score(tile, scores.keys, v_.expect(tile.kv_head, tile.keys()));
    if (k_scales_) scale_by(k_scales_, tile, scores.keys);
    is_unpacked_ = changes_scores(s_, visible) || is_redoing_;
    if (is_unpacked_) scores_.unpack(scores);
  }

  void accumulate(Index /*n*/, OnlineSoftmax& softmax, const ForwardStrip& strip,
                  const KeyTile& tile, const Scores& scores, const Visibility& visible) {
    if (is_unpacked_) scores_.pack(scores);
    if (is_redoing_) seen_ = scores.seen_pairs();
    // A weight of zero does not stop a NaN, so keys that no row sees are left out.
    const bool scores_hide =
        (s_.bias_count > 0 || s_.score_mod != nullptr) && scores_.hides_any(scores.keys);
    const KeySet seen = scores_hide ? scores.seen() : visible.seen_by_any();
    rows_may_differ_ = rows_may_differ_ || scores_hide || !visible.rows_agree();

    Vec shrink[few_rows / most_packed_rows];
    for_each_row_group(scores_.rows(), [&]<int rows>(int first) {
      shrink[first / most_packed_rows] =
          softmax.weigh<rows>(scores_.packed(first), scores.keys.size(), first);
    });
    if (s_.dropout.threshold != 0) {
      scores_.unpack(scores);
      strip.dropout_mask.drop(scores, s_, tile);
      scores_.pack(scores);
    }
    if (v_scales_) scale_by(v_scales_, tile, scores.keys);

    const KeyRows& values = v_.turn_to(tile);
    const Lookahead::Runs ahead = scores_.expect(next_.kv_head, next_.keys);
    for_each_row_group(scores_.rows(), [&]<int rows>(int first) {
      Weighing by{shrink[first / most_packed_rows], values, seen, scores_.packed(first),
                  scores.keys.begin};
      // In a second run each row takes only its own keys. The others had weights of zero, so its
      // bits are the same.
      for (int r = 0; r < (is_redoing_ ? rows : 1); ++r) {
        if (is_redoing_) {
          by.keys = seen_.of_row(first + r);
          by.of_rows = 1U << r;
        }
        with_stored_type(s_.v.dtype, [&]<DType dtype>() {
          stream_sums<dtype, rows>(by, s_.sizes.value, outputs_[first], ahead);
        });
      }
    });
  }

  /// Whether the head must be run once more. Rows share each load of V, so a value that is not
  /// finite may have reached one that does not see it, and to look for that earlier would cost.
  bool must_redo() {
    is_redoing_ = !is_redoing_ && rows_may_differ_ && scores_.rows() > 1 && !are_outputs_finite();
    return is_redoing_;
  }

  void finish_sums(Index /*n*/, OnlineSoftmax& /*softmax*/, const Strip& /*strip*/) const {}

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
  [[gnu::noinline]] void scale_by(TokenScales& scales, const KeyTile& tile, KeyRun run) const {
    scales.turn_to(tile, next_);
    for_each_row_group(scores_.rows(), [&]<int rows>(int first) {
      scales.apply<rows>(scores_.packed(first), run);
    });
  }

  bool are_outputs_finite() const {
    Bits faults{};
    for (const Vec x : Span<Vec>{outputs_[0], Index{scores_.rows()} * outputs_.length()}) {
      faults |= Bits(x * 0);
    }
    return !any(Vec(faults) != 0);
  }

  const Sequence& s_;
  const MutableSlice& out_;
  StreamedScores scores_;
  StreamedOperand v_;
  TokenScales k_scales_;
  TokenScales v_scales_;
  Table<Vec> outputs_;
  Upcoming next_{};
  bool is_unpacked_ = false;
  bool rows_may_differ_ = false;  ///< Whether the rows may have seen different keys.
  bool is_redoing_ = false;
  PairSet seen_{};  ///< Set only while redoing.
};

}  // namespace rapt::cpu::RAPT_ISA
