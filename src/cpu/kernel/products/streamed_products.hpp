// The forward pass's two products for few rows, straight from the cache. Each head is one strip.
#pragma once

#include "cpu/kernel/products/streamed_operand.hpp"
#include "cpu/kernel/products/token_scales.hpp"
#include "cpu/kernel/score/packed_stage.hpp"
#include "cpu/kernel/score/softmax.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Up to this many rows always stream, and up to `most_streamed_rows` may: see KernelShape.
inline constexpr int few_rows = min(8, strip_rows);
inline constexpr int most_streamed_rows = min(max(3 * lanes / 2, few_rows), strip_rows);

class PlainArithmetic;

/// Products of pairs are quick enough to repay copying a tile for any but few rows.
template <class Arithmetic>
inline constexpr KernelShape shape_with{
    .lanes = lanes,
    .strip_rows = strip_rows,
    .real_bytes = sizeof(Real),
    .few_rows = few_rows,
    .most_streamed_rows =
        std::is_same_v<Arithmetic, PlainArithmetic> ? most_streamed_rows : few_rows};

/// Calls body<count>(first) for groups of rows that cover `rows`.
template <class Body>
[[gnu::always_inline]] inline void for_each_row_group(int rows, const Body& body) {
  for (int first = 0; first < rows; first += most_packed_rows) {
    with_width<most_packed_rows>(rows - first,
                                 [&]<int count>() { body.template operator()<count>(first); });
  }
}

/// Q Kᵀ. The backward pass uses it too, since its scores must round as the forward pass's did.
class StreamedScores {
 public:
  StreamedScores(Arena& arena, const Sequence& s, int most_rows = most_streamed_rows)
      : s_(s),
        k_(arena, s.k, s.sizes.key),
        queries_(arena, most_rows, ceil_div(s.sizes.key, lanes)),
        packed_(arena.take<PackedScores>(ceil_div(most_streamed_rows, most_packed_rows))) {}

  Lookahead ahead;

  void load_queries(Index n, const Strip& strip, double scale) {
    rows_ = strip.rows;
    with_access(s_.q, [&, channels = s_.sizes.key](const auto access) {
      for (int r = 0; r < rows_; ++r) {
        const std::byte* const row = s_.q.at(strip.head[r], strip.token[r]);
        for (int c = 0; c < channels; c += lanes) {
          const Vec x = access.load(row + c * access.column_stride, min(lanes, channels - c));
          queries_[n * rows_ + r][c / lanes] = x * static_cast<Real>(scale);
        }
      }
    });
  }

  /// Fetches the next K, with whatever else is queued. `queued` counts the channels of that, and
  /// `used` those that each group of rows reads besides K's.
  void expect(const Upcoming& next, int queued = 0, int used = 0) {
    k_.expect(ahead, next);
    ahead.start(s_.sizes.key + queued, (s_.sizes.key + used) * ceil_div(rows_, most_packed_rows));
  }

  /// Leaves the scores packed.
  [[gnu::noinline]] void score(Index n, const KeyTile& tile, KeyRun run) {
    if (rows_ == 1 && k_.is_transposed() && s_.k.pages == nullptr) {
      with_stored_type(s_.k.dtype, [&]<DType dtype>() {
        stream_transposed_dots<dtype>(s_.k.at(tile.kv_head, tile.first + run.begin),
                                      s_.k.column_stride, run.size(), s_.sizes.key,
                                      reinterpret_cast<Real*>(queries_[n]), packed(0), ahead);
      });
      return;
    }
    const StreamedRows keys = k_.rows_of(tile, run);
    for_each_row_group(rows_, [&]<int rows>(int first) {
      with_stored_type(k_.dtype(), [&]<DType dtype>() {
        const bool is_large = rows == 1 && size_of(dtype) > 1 && s_.sizes.key >= 128;
        (is_large ? stream_lone_dots<dtype> : stream_dots<dtype, rows>)(keys, s_.sizes.key,
                                                                        queries_[n * rows_ + first],
                                                                        packed(first), ahead);
      });
    });
  }

  /// Calls body<pitch>(scores, first_row) for each group of rows.
  template <class Body>
  [[gnu::always_inline]] void for_each_group(const Body& body) const {
    for (int first = 0; first < rows_; first += most_packed_rows) {
      if (rows_ - first == 1) return body.template operator()<1>(packed(first), first);
      if (rows_ - first == 2) return body.template operator()<2>(packed(first), first);
      body.template operator()<most_packed_rows>(packed(first), first);
    }
  }

  [[gnu::noinline]] void unpack(const Scores& to) const {
    for_each_group(
        [&]<int pitch>(PackedScores& some, int first) { some.unpack<pitch>(to, first); });
  }

  [[gnu::noinline]] void pack(const Scores& from) const {
    for_each_group(
        [&]<int pitch>(PackedScores& some, int first) { some.pack<pitch>(from, first); });
  }

  PackedScores& packed(int first_row) const { return packed_[first_row / most_packed_rows]; }
  int rows() const { return rows_; }

 private:
  const Sequence& s_;
  StreamedOperand k_;
  Table<Vec> queries_;
  PackedScores* packed_;  ///< One for each group of rows.
  int rows_ = 0;
};

/// The next tile of K and V is fetched, for all the heads, while this one is used. The schedule
/// splits the keys of so few rows into runs that are too short to park.
class StreamedProducts {
 public:
  StreamedProducts(Arena& arena, const Sequence& s, Range /*rows*/, const MutableSlice& out)
      : s_(s),
        out_(out),
        scores_(arena, s, most_rows_together),
        v_(arena, s.v, s.sizes.value),
        k_scales_(s.k),
        v_scales_(s.v),
        outputs_(arena, most_rows_together, ceil_div(s.sizes.value, lanes)),
        terms_(arena.take<RowTerms>(most_heads_together)) {}

  void load_queries(Index n, const Strip& strip, double scale) {
    scores_.load_queries(n, strip, scale);
    outputs_.cleared(n * strip.rows, strip.rows);
    terms_[n].prepare(s_, strip);
    heads_ = n + 1;
    rows_may_differ_ = false;
  }

  void begin_tile(const KeyTile& tile, const Upcoming& next) {
    if (k_scales_ || v_scales_) next_ = next;
    const bool is_part_of_k = s_.v.data == s_.k.data;
    // One head reads all of its K before its V, so it need look only half a tile ahead.
    const Upcoming now{tile.kv_head, tile.keys(), false};
    if (!is_part_of_k) v_.expect(scores_.ahead, heads_ == 1 ? now : next);
    scores_.expect(next, is_part_of_k ? 0 : s_.sizes.value, s_.sizes.value);
  }

  /// Only a score function needs `scores` filled, and the stage run over them.
  bool needs_stage() const { return s_.score_mod != nullptr; }

  void score(Index n, const KeyTile& tile, const Scores& scores, const Visibility& visible) {
    if (k_scales_ || v_scales_) load_scales(n, tile);
    scores_.score(n, tile, visible.keys());
    if (k_scales_) scale_by(k_scales_, visible.keys());
    if (needs_stage()) scores_.unpack(scores);
  }

  void accumulate(Index n, OnlineSoftmax& softmax, const ForwardStrip& strip, const KeyTile& tile,
                  const Scores& scores, const Visibility& visible) {
    const KeyRun run = visible.keys();
    if (needs_stage()) {
      scores_.pack(scores);
    } else if (changes_scores(s_, visible)) {
      scores_.for_each_group([&]<int pitch>(PackedScores& some, int first) {
        PackedStage<pitch>(some, strip.rows, first, run).finish(s_, terms_[n], tile, visible);
      });
    }
    find_seen(visible);
    Vec shrink[ceil_div(most_streamed_rows, most_packed_rows)];
    scores_.for_each_group([&]<int pitch>(PackedScores& some, int first) {
      shrink[first / most_packed_rows] = softmax.weigh<pitch>(some, run.size(), first);
    });
    if (s_.dropout.threshold != 0) {
      scores_.unpack(scores);
      strip.dropout_mask.drop(scores, s_, tile);
      scores_.pack(scores);
    }
    if (v_scales_) scale_by(v_scales_, run);
    add_weighted(v_.rows_of(tile, run), shrink, n * scores_.rows());
  }

  /// Whether the heads must be run once more. Rows share each load of V, so a value that is not
  /// finite may have reached one that does not see it, and to look for that earlier would cost.
  bool must_redo() {
    is_redoing_ = !is_redoing_ && rows_may_differ_ && scores_.rows() > 1 && !are_outputs_finite();
    return is_redoing_;
  }

  void finish_sums(Index /*n*/, OnlineSoftmax& /*softmax*/, const Strip& /*strip*/) const {}

  /// A factor of 0 writes zeros, whatever has been summed.
  void store(Index n, const Strip& strip, const PerRow& factor) const {
    with_access(out_, [&, channels = s_.sizes.value](const auto access) {
      for (int r = 0; r < strip.rows; ++r) {
        std::byte* const row = out_.at(strip.head[r], strip.token[r]);
        const Vec* const sums = outputs_[n * strip.rows + r];
        const Real by = factor.of_row(r);
        for (int c = 0; c < channels; c += lanes) {
          access.store(row + c * access.column_stride, by == 0 ? Vec{} : sums[c / lanes] * by,
                       min(lanes, channels - c));
        }
      }
    });
  }

 private:
  [[gnu::noinline]] void load_scales(Index n, const KeyTile& tile) {
    Upcoming next = next_;
    next.kv_head += min(n, next.heads - 1);
    if (k_scales_) k_scales_.turn_to(tile, next);
    if (v_scales_) v_scales_.turn_to(tile, next);
  }

  [[gnu::noinline]] void scale_by(const TokenScales& scales, KeyRun run) const {
    scores_.for_each_group(
        [&]<int pitch>(PackedScores& some, int /*first*/) { scales.apply<pitch>(some, run); });
  }

  /// A weight of zero does not stop a NaN, so the keys that no row sees must be known.
  void find_seen(const Visibility& visible) {
    const KeyRun run = visible.keys();
    bool scores_hide = is_redoing_;
    if (s_.bias_count > 0 || s_.score_mod != nullptr) {
      scores_.for_each_group([&]<int pitch>(PackedScores& some, int /*first*/) {
        scores_hide = scores_hide || some.hides_any(run.size() * pitch);
      });
    }
    rows_may_differ_ = rows_may_differ_ || scores_hide || !visible.rows_agree();
    seen_by_any_ = scores_hide ? 0 : visible.seen_by_any() >> run.begin;
    if (!scores_hide) return;
    scores_.for_each_group([&]<int pitch>(PackedScores& some, int first) {
      for (int r = first; r < min(first + pitch, scores_.rows()); ++r) {
        seen_by_any_ |= seen_by_[r] = some.seen_by<pitch>(r - first, run.size());
      }
    });
  }

  /// In a second run each row takes only its own keys. The others had weights of zero, so its bits
  /// are the same.
  [[gnu::noinline]] void add_weighted(const StreamedRows& all, const Vec* shrink,
                                      Index first_output) {
    KeptRows kept;
    const StreamedRows* values = kept.of(&all, seen_by_any_);
    for_each_row_group(scores_.rows(), [&]<int rows>(int first) {
      Weighing by{shrink[first / most_packed_rows], scores_.packed(first)};
      for (int r = 0; r < (is_redoing_ ? rows : 1); ++r) {
        const KeySet seen = is_redoing_ ? seen_by_[first + r] : seen_by_any_;
        if (is_redoing_) {
          values = kept.of(&all, seen);
          by.of_rows = 1U << r;
        }
        // The scale of a hidden key may be NaN.
        if (v_scales_)
          scores_.packed(first).clear<rows>(keys_before(all.count) & ~seen, by.of_rows);
        with_stored_type(v_.dtype(), [&]<DType dtype>() {
          stream_sums<dtype, rows>(*values, s_.sizes.value, by, outputs_[first_output + first],
                                   scores_.ahead);
        });
      }
    });
  }

  bool are_outputs_finite() const {
    Bits faults{};
    for (const Vec x : Span<Vec>{outputs_[0], heads_ * scores_.rows() * outputs_.length()}) {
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
  RowTerms* terms_;
  Upcoming next_{};
  Index heads_ = 0;
  bool rows_may_differ_ = false;  ///< Whether the rows may have seen different keys.
  bool is_redoing_ = false;
  KeySet seen_by_any_ = 0;              ///< Counted from the run's first key.
  KeySet seen_by_[most_streamed_rows];  ///< Likewise, and set at least while redoing.
};

}  // namespace rapt::cpu::RAPT_ISA
