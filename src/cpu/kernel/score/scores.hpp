// The score stage: from scale · q·k to the logit that softmax sees.
#pragma once

#include "cpu/kernel/score/interpreter.hpp"
#include "cpu/kernel/simd/math.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The scores of one strip against one tile, indexed by key. Only those of `keys` mean anything.
struct Scores {
  PerRow* of_key;
  KeyRun keys;
  int rows;
  int vectors;
  const KeySet* of_vector;  ///< Null, or the keys that each vector of rows sees.

  Scores(PerRow* memory, const Strip& strip, const Visibility& visible)
      : of_key(memory),
        keys(visible.keys()),
        rows(strip.rows),
        vectors(strip.vectors),
        of_vector(visible.keys_if_staggered(vectors)) {}

  /// Calls multiply<width>(first, keys) for parts, `width` vectors from `first` on, that hold every
  /// pair that is seen. Their keys may be none.
  template <class Multiply>
  [[gnu::always_inline]] void for_each_part(const Multiply& multiply) const {
    const bool is_whole = of_vector == nullptr;
    for (int v = 0; v < (is_whole ? 1 : vectors); ++v) {
      const KeyRun run = is_whole ? keys : of_vector[v] == 0 ? KeyRun{} : run_around(of_vector[v]);
      with_width(is_whole ? vectors : 1,
                 [&]<int width>() { multiply.template operator()<width>(v, run); });
    }
  }

  /// A run of rows that holds all that see any of `some` keys.
  KeyRun rows_that_see(KeyRun some) const {
    if (of_vector == nullptr) return {0, rows};
    const KeySet set = keys_in(some);
    int begin = 0;
    int end = vectors;
    while (begin < end && (of_vector[begin] & set) == 0) ++begin;
    while (begin < end && (of_vector[end - 1] & set) == 0) --end;
    return {min(begin * lanes, rows), min(end * lanes, rows)};
  }

  /// The lanes of the last vector that are among the rows, and so are not spare.
  [[gnu::always_inline]] Mask rows_in_last_vector() const {
    return lanes_before(rows - (vectors - 1) * lanes);
  }

  /// Replaces each vector of scores with change(key, v, scores).
  template <class Change>
  [[gnu::always_inline]] void update(const Change& change) const {
    with_width(vectors, [change, scores = of_key, run = keys]<int width>() {
      // A copy in registers, as the compiler must assume that a store of a Vec changes any other.
      const Change local = change;
      PerRow* const first = scores;
      for (int key = run.begin, end = run.end; key < end; ++key) {
#pragma GCC unroll 16
        for (int v = 0; v < width; ++v) first[key][v] = local(key, v, first[key][v]);
      }
    });
  }

  [[gnu::noinline]] void clear() const {
    update([](int /*key*/, int /*v*/, Vec /*x*/) { return Vec{}; });
  }

  [[gnu::noinline]] void copy_to(PerRow* other) const {
    update([other](int key, int v, Vec x) { return other[key][v] = x; });
  }

  /// The greatest absolute value in each lane, over all the vectors. NaN is passed over.
  Vec greatest_sizes() const {
    Vec all{};
    with_width(vectors, [&]<int width>() {
      PerRow top{};
      for (int key = keys.begin; key < keys.end; ++key) {
        unrolled<width>([&](int v) { top[v] = greater_of(abs(of_key[key][v]), top[v]); });
      }
      unrolled<width>([&](int v) { all = greater_of(top[v], all); });
    });
    return all;
  }

  /// The pairs that have a score other than -inf.
  [[gnu::noinline]] PairSet seen_pairs() const {
    PairSet pairs{};
    for (int key = keys.begin; key < keys.end; ++key) {
      for (int v = 0; v < vectors; ++v) pairs.add(key, v, of_key[key][v] != -infinity);
    }
    return pairs;
  }
};

/// Decoding takes its rows in groups of up to this many.
inline constexpr int most_packed_rows = min(4, lanes);

/// How many numbers each key has in a group of `rows`. It divides `lanes`.
constexpr int packed_pitch(int rows) { return rows == 3 ? 4 : rows; }

/// The scores of a group of rows against a run of keys. So few rows would leave most lanes idle, so
/// here the keys lie across the lanes too: number `key · pitch + row`, counted from the run's first
/// key. The lanes past its last key hold -inf.
struct PackedScores {
  Vec lines[tile_keys * most_packed_rows / lanes + 1];

  const Real* numbers() const { return reinterpret_cast<const Real*>(lines); }

  /// For each lane of a line, what `all` has for its row.
  template <int pitch>
  [[gnu::always_inline]] static Vec spread(const PerRow& all, int first_row) {
    Vec x;
    __builtin_memcpy(&x, all.numbers() + first_row, sizeof x);
    return shuffle(x, x, [](int lane) { return lane % pitch; });
  }

  /// Zeroes the numbers of `keys` in each row r whose bit is set in `of_rows`.
  template <int rows>
  void clear(KeySet keys, unsigned of_rows) {
    for (; keys != 0; keys &= keys - 1) {
      Real* const of_key =
          reinterpret_cast<Real*>(lines) + Index{__builtin_ctzll(keys)} * packed_pitch(rows);
      unrolled<rows>([&](int r) { of_key[r] = contains(of_rows, r) ? 0 : of_key[r]; });
    }
  }

  /// Hides the lanes that follow the first `count` numbers.
  void end_at(int count) {
    if (count % lanes == 0) return;
    Vec& last = lines[count / lanes];
    last = lanes_before(count % lanes) ? last : splat(-infinity);
  }

  /// Which of the first `keys` have a score other than -inf in one row.
  template <int pitch>
  KeySet seen_by(int row, int keys) const {
    unsigned char seen[tile_keys];
    for (int key = 0; key < keys; ++key) seen[key] = numbers()[key * pitch + row] != -infinity;
    return nonzero_among(static_cast<const unsigned char*>(seen), keys);
  }

  /// Whether any of the first `count` numbers is -inf.
  bool hides_any(int count) const {
    Mask hidden{};
    for (int n = 0; n < count; n += lanes) {
      hidden |= lines[n / lanes] == -infinity && lanes_before(count - n);
    }
    return any(hidden);
  }

  /// Copies the group that begins at `first_row` from `scores`.
  template <int rows>
  void pack(const Scores scores, int first_row) {
    const Index count = scores.keys.size();
    lines[ceil_div(count * rows, lanes) - 1] = splat(-infinity);
    for (Index n = 0; n < count; ++n) {
      __builtin_memcpy(reinterpret_cast<Real*>(lines) + n * rows,
                       scores.of_key[scores.keys.begin + n].numbers() + first_row,
                       rows * sizeof(Real));
    }
  }

  /// Copies the group back. It writes whole vectors, so later rows get junk.
  template <int rows>
  void unpack(const Scores scores, int first_row) {
    const Index count = scores.keys.size();
    lines[ceil_div(count * rows, lanes)] = Vec{};
    for (Index n = 0; n < count; ++n) {
      __builtin_memcpy(scores.of_key[scores.keys.begin + n].numbers() + first_row,
                       numbers() + n * rows, sizeof(Vec));
    }
  }
};

/// What the score stage needs of a strip's rows, worked out once for all tiles.
struct RowTerms {
  PerRow slopes;
  PerRow tokens;  ///< Counted from the strip's first.

  void prepare(const Sequence& s, const Strip& strip) {
    if (!s.alibi) return;
    slopes = strip.read(s.alibi);
    for (int r = 0; r < strip.vectors * lanes; ++r) {
      tokens.set_row(r, static_cast<Real>(strip.token[r] - strip.token[0]));
    }
  }
};

/// A step of the chain rule. A hidden pair's slope may be NaN, so a factor of 0 gives 0.
inline Vec chain(Vec factor, Vec slope) { return factor == 0 ? factor : factor * slope; }

/// The softcap's derivative, given its tanh.
inline Vec cap_slope(Vec squashed) { return multiply_add(-squashed, squashed, splat(1)); }

/// `kept`, if given, receives the tanh.
inline void cap(const Scores& scores, double softcap, PerRow* kept) {
  const auto limit = static_cast<Real>(softcap);
  const auto inverse = static_cast<Real>(1 / softcap);
  const auto with = [&](const auto squash) {
    scores.update([=](int key, int v, Vec x) {
      const Vec squashed = squash(x * inverse);
      if (kept != nullptr) kept[key][v] = squashed;
      return limit * squashed;
    });
  };
  // Scores are usually far below their cap. Both ways give such a score the same bits.
  if (is_single && !any(scores.greatest_sizes() * inverse >= small_tanh_bound)) {
    with([](Vec x) { return small_tanh(x); });
  } else {
    with([](Vec x) { return tanh(x); });
  }
}

inline Vec with_alibi(Vec x, Vec slope, Vec distance) {
  return multiply_add(-slope, abs(distance), x);
}

/// `lead` is p - j for the strip's first row and the tile's first key.
inline void add_alibi(const Scores& scores, const RowTerms& terms, Index lead) {
  scores.update([terms, lead](int key, int v, Vec x) {
    return with_alibi(x, terms.slopes[v], terms.tokens[v] + static_cast<Real>(lead - key));
  });
}

/// A bias of -inf hides as a mask does, so it too leaves no NaN behind.
inline Vec with_bias(Vec x, Vec bias) {
  return bias == -infinity || x == -infinity ? splat(-infinity) : x + bias;
}

inline void add_biases(const Scores& scores, const Sequence& s, const Strip& strip,
                       const KeyTile& tile) {
  const int first = scores.keys.begin;
  PerRow biases[tile_keys];
  for (int n = 0; n < s.bias_count; ++n) {
    strip.read_columns(s.biases[n], tile.first + first, scores.keys.end - first, splat_rows(1),
                       biases);
    scores.update(
        [&biases, first](int key, int v, Vec x) { return with_bias(x, biases[key - first][v]); });
  }
}

inline void add_bias_gradient(const Scores& grads, const MutableSlice& to, const Strip& strip,
                              const KeyTile& tile) {
  const KeyRun run = grads.keys;
  if (to.column_stride != 0) {
    strip.add_columns(to, tile.first + run.begin, run.end - run.begin, grads.of_key + run.begin);
    return;
  }
  PerRow over_keys[lanes] = {};
  for (int key = run.begin; key < run.end; ++key) {
    for (int v = 0; v < grads.vectors; ++v) over_keys[0][v] += grads.of_key[key][v];
  }
  strip.add_columns(to, 0, 1, over_keys);
}

/// Whether the score stage has anything to do.
inline bool changes_scores(const Sequence& s, const Visibility& visible) {
  return s.softcap != 0 || s.alibi || s.bias_count > 0 || s.score_mod != nullptr ||
         visible.hides_any();
}

/// Applies each option in its own pass over scores that are still in the L1 cache, so that the
/// multiplies are built once and not for every combination.
class ScoreStage {
 public:
  /// Makes the stage of a forward pass.
  ScoreStage(Arena& arena, const Sequence& s, const Functions& functions, Index strips)
      : s_(s),
        terms_(arena.take<RowTerms>(strips)),
        function_(arena, s, functions.score, strips),
        derivative_(arena, s, functions.derivative, strips) {}

  /// Here `finish` keeps what derivatives need. `g` is null if only tangents are taken.
  ScoreStage(Arena& arena, const Sequence& s, const Functions& functions, Index strips,
             const SequenceGradients* g)
      : ScoreStage(arena, s, functions, strips) {
    g_ = g;
    squashed_ = arena.take<PerRow>(tile_keys);
    if (functions.derivatives_read_score) inputs_ = arena.take<PerRow>(tile_keys);
  }

  const PerRow* squashed() const { return squashed_; }
  PerRow* inputs() const { return inputs_; }

  /// Called for each strip of a KV head's block, in order.
  void prepare(Index n, const Strip& strip) {
    terms_[n].prepare(s_, strip);
    function_.prepare(n, strip);
    derivative_.prepare(n, strip);
  }

  [[gnu::noinline]] void finish(const Scores& scores, Index n, const Strip& strip,
                                const KeyTile& tile, const Visibility& visible) {
    if (!changes_scores(s_, visible)) return;
    if (s_.softcap != 0) cap(scores, s_.softcap, squashed_);
    if (s_.alibi) add_alibi(scores, terms_[n], s_.diagonal(strip.token[0]) - tile.first);
    if (s_.bias_count > 0) add_biases(scores, s_, strip, tile);
    if (function_) {
      if (inputs_ != nullptr) scores.copy_to(inputs_);
      function_.run(n, {strip, tile, visible, scores.of_key, scores.of_key, nullptr});
    }
    visible.hide(scores.of_key, scores.vectors);
  }

  /// The stage backwards: hands the logits' gradients to the tables and the biases, and turns them
  /// into those of scale · q·k.
  [[gnu::noinline]] void differentiate(const Scores& grads, Index n, const Strip& strip,
                                       const KeyTile& tile, const Visibility& visible,
                                       double* table_sums) {
    if (derivative_) back_through_function(grads, n, strip, tile, visible, table_sums);
    give_to_biases(grads, strip, tile);
    if (s_.softcap != 0) back_through_cap(grads);
  }

  void back_through_function(const Scores& grads, Index n, const Strip& strip, const KeyTile& tile,
                             const Visibility& visible, double* table_sums) {
    derivative_.run(n, {strip, tile, visible, inputs_, grads.of_key, table_sums});
  }

  void give_to_biases(const Scores& grads, const Strip& strip, const KeyTile& tile) const {
    for (const MutableSlice& to : Span<const MutableSlice>{g_->grad_biases, s_.bias_count}) {
      if (to) add_bias_gradient(grads, to, strip, tile);
    }
  }

  [[gnu::noinline]] void back_through_cap(const Scores& grads) const {
    grads.update([squashed = squashed_](int key, int v, Vec x) {
      return chain(x, cap_slope(squashed[key][v]));
    });
  }

 private:
  const Sequence& s_;
  const SequenceGradients* g_ = nullptr;
  RowTerms* terms_;
  Interpreter function_;
  Interpreter derivative_;
  PerRow* squashed_ = nullptr;  ///< The softcap's tanh.
  PerRow* inputs_ = nullptr;    ///< The scores that the function was given.
};

}  // namespace rapt::cpu::RAPT_ISA
