// The score stage for few rows, whose scores stay packed. It gives the bits of ScoreStage.
#pragma once

#include "cpu/kernel/score/scores.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The scores of the rows from `first_row` on, against a run of keys. A spare row repeats the last.
template <int pitch>
class PackedStage {
 public:
  PackedStage(PackedScores& scores, const Strip& strip, int first_row, KeyRun run)
      : scores_(scores), strip_(strip), first_row_(first_row), run_(run) {}

  /// Applies every option but a score function.
  [[gnu::noinline]] void finish(const Sequence& s, const RowTerms& terms, const KeyTile& tile,
                                const Visibility& visible) const {
    if (s.softcap != 0) cap(s.softcap);
    if (s.alibi) add_alibi(terms, s.diagonal(strip_.token[0]) - tile.first);
    for (int n = 0; n < s.bias_count; ++n) add_bias(s.biases[n], tile.first + run_.begin);
    if (visible.hides_any()) hide(visible);
    scores_.end_at(run_.size() * pitch);
  }

 private:
  static constexpr int keys_per_line = lanes / pitch;

  int row(int r) const { return min(first_row_ + r, strip_.rows - 1); }

  /// Replaces each line with change(key, line), where `key` is its first, counted in the run.
  template <class Change>
  [[gnu::always_inline]] void update(const Change change) const {
    Vec* line = scores_.lines;
    for (int key = 0, end = run_.size(); key < end; key += keys_per_line, ++line) {
      *line = change(key, *line);
    }
  }

  void cap(double softcap) const {
    update([limit = static_cast<Real>(softcap), inverse = static_cast<Real>(1 / softcap)](
               int /*key*/, Vec x) { return limit * tanh(x * inverse); });
  }

  void add_alibi(const RowTerms& terms, Index lead) const {
    Vector<double, lanes> leads{};  // Doubles hold them exactly, so each is rounded only once.
    unrolled<lanes>([&](int lane) {
      const int key = lane / pitch;
      leads[lane] = -key;
    });
    leads += static_cast<double>(lead - run_.begin);
    update([leads, slopes = PackedScores::spread<pitch>(terms.slopes, first_row_),
            tokens = PackedScores::spread<pitch>(terms.tokens, first_row_)](int key, Vec x) {
      return with_alibi(x, slopes, tokens + __builtin_convertvector(leads - key, Vec));
    });
  }

  void add_bias(const Slice& bias, Index first_key) const {
    const int count = run_.size();
    Vec of_row[pitch][tile_keys / lanes];
    with_access(bias, [&](const auto access) {
      for (int r = 0; r < pitch; ++r) {
        const std::byte* const from = bias.at(strip_.head[row(r)], strip_.token[row(r)], first_key);
        for (int key = 0; key < count; key += lanes) {
          of_row[r][key / lanes] =
              access.load(from + key * access.column_stride, min(lanes, count - key));
        }
      }
    });
    for (int key = 0; key < count; key += lanes) {
      Vec lines[pitch];
      unrolled<pitch>([&](int r) { lines[r] = of_row[r][key / lanes]; });
      interleave(lines);
      Vec* const to = scores_.lines + key / keys_per_line;
      for (int n = 0; n < pitch && key + n * keys_per_line < count; ++n) {
        to[n] = with_bias(to[n], lines[n]);
      }
    }
  }

  void hide(const Visibility& visible) const {
    Bits halves[2] = {};
    Bits bit{};
    unrolled<pitch>([&](int r) {
      const KeySet seen = visible.seen_by(row(r)) >> run_.begin;
      Bits row_of_lane{};
      unrolled<lanes>([&](int lane) { row_of_lane[lane] = lane % pitch; });
      unrolled<2>([&](int n) {
        const Bits half = Bits{} + static_cast<std::uint32_t>(seen >> 32 * n);
        halves[n] = row_of_lane == static_cast<Bit>(r) ? half : halves[n];
      });
    });
    unrolled<lanes>([&](int lane) { bit[lane] = Bit{1} << lane / pitch; });
    update([&halves, bit](int key, Vec x) {
      return (halves[key / 32] & bit << key % 32) != 0 ? x : splat(-infinity);
    });
  }

  PackedScores& scores_;
  const Strip& strip_;
  int first_row_;
  KeyRun run_;
};

}  // namespace rapt::cpu::RAPT_ISA
