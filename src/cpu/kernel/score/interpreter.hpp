// Runs a score function's program, each level of it as seldom as it can be.
//
// Rows lie across the lanes, as in the tile loops. A lone row, as in decoding, would leave all
// lanes but one idle, so there the same program runs with keys across the lanes.
#pragma once

#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernel/score/arithmetic.hpp"
#include "cpu/kernel/score/tables.hpp"
#include "cpu/kernel/score/visibility.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The pairs that a program runs on, and the memory that the tile loop lends it.
struct Pairs {
  const Strip& strip;
  const KeyTile& tile;
  const Visibility& visible;
  PerRow* scores;
  PerRow* answers;  ///< A derivative finds the answers' gradients here.
  double* table_sums;
};

class Interpreter {
 public:
  /// Without a program, an interpreter takes no memory and does nothing.
  Interpreter(Arena& arena, const Sequence& s, const Program* program, Index strips)
      : s_(s), program_(program), strips_(strips) {
    if (program == nullptr) return;
    const Index diagonals = stage(Level::diagonal).count == 0 ? 0 : tile_keys * program->group;
    const Index packs[] = {1, register_vectors, tile_keys,
                           ceil_div(max<Index>(diagonals + strip_rows, keys_ahead), lanes),
                           tile_keys};
    for (int level = 0; level < computed_levels; ++level) {
      const Index bytes = packs[level] * widest_pack_bytes;
      const Index copies = level == static_cast<int>(Level::row) ? strips : 1;
      banks_[level] = {arena.take<std::byte>(copies * program->stages[level].registers * bytes),
                       bytes, 0, level == 0 ? 0 : lanes};
    }
    rows_ = bank(Level::row).memory;
  }

  explicit operator bool() const { return program_ != nullptr; }

  /// Computes what strip number `n` keeps from tile to tile. Strip 0 begins a KV head.
  void prepare(Index n, const Strip& strip) {
    if (program_ == nullptr) return;
    strip_ = &strip;
    has_lone_row_ = strips_ == 1 && strip.rows == 1 && !program_->is_derivative;
    if (n == 0) run(Level::uniform, 1);
    turn_to_rows(n);
    run(Level::row, strip.vectors);
    first_key_ = -1;
  }

  /// `n` is the number under which the strip was prepared.
  [[gnu::noinline]] void run(Index n, const Pairs& pairs) {
    strip_ = &pairs.strip;
    pairs_ = &pairs;
    turn_to_rows(n);
    has_lone_row_ ? run_lone_row(pairs) : run_rows(pairs);
    pairs_ = nullptr;
  }

 private:
  /// A lone row's steps that need no score run for so many keys at once, which spreads the cost of
  /// decoding them.
  static constexpr int keys_ahead = tile_keys * min(lanes, 4);

  /// One level's registers, and where in each the packs of a step lie, in numbers.
  struct Bank {
    std::byte* memory;
    Index register_bytes;
    Index first;
    Index step;

    void walk(Index from, Index by) {
      first = from;
      step = by;
    }
  };

  Bank& bank(Level level) { return banks_[static_cast<int>(level)]; }
  const Program::Stage& stage(Level level) const {
    return program_->stages[static_cast<int>(level)];
  }

  void turn_to_rows(Index n) {
    Bank& rows = bank(Level::row);
    rows.memory = rows_ + n * stage(Level::row).registers * rows.register_bytes;
  }

  Packs packs_of(Register r) {
    const Bank& in = bank(r.level);
    const int bytes = lane_bytes(r.lane);
    return {in.memory + r.number * in.register_bytes + in.first * bytes, in.step * bytes};
  }

  void run_rows(const Pairs& pairs) {
    const KeyRun keys = pairs.visible.keys();
    const Index last = keys.end - 1 - keys.begin;
    if (first_key_ != pairs.tile.first) {
      first_key_ = pairs.tile.first;
      run(Level::key, pairs.tile.count);
    }
    run(Level::diagonal, ceil_div(last * program_->group, lanes) + strip_->vectors);

    bank(Level::score).memory = reinterpret_cast<std::byte*>(pairs.scores);
    bank(Level::answer).memory = reinterpret_cast<std::byte*>(pairs.answers);
    // One vector of rows at a time keeps a register at a few KiB.
    for (first_row_ = 0; first_row_ < strip_->rows; first_row_ += lanes) {
      bank(Level::row).walk(first_row_, 0);
      bank(Level::key).walk(Index{keys.begin} * lanes, lanes);
      bank(Level::diagonal).walk(first_row_ + last * program_->group, -program_->group);
      bank(Level::score).walk(first_row_ + keys.begin * strip_rows, strip_rows);
      bank(Level::answer).walk(first_row_ + keys.begin * strip_rows, strip_rows);
      bank(Level::grad_out) = bank(Level::answer);
      run(Level::pair, last + 1);
    }

    // A function of p - j does not repeat the last row in the spare lanes, and they must add to no
    // table's gradient, so they are hidden.
    if (program_->is_derivative || strip_->rows % lanes == 0) return;
    const Mask is_row = lanes_before(strip_->rows % lanes);
    for (int key = keys.begin, v = strip_->vectors - 1; key < keys.end; ++key) {
      pairs.answers[key][v] = is_row ? pairs.answers[key][v] : splat(-infinity);
    }
  }

  void run_lone_row(const Pairs& pairs) {
    const Index first = pairs.tile.first;
    if (first_key_ < 0 || first < first_key_ || first >= first_key_ + keys_ahead) {
      first_key_ = first;
      const Index packs = ceil_div(min<Index>(s_.keys - first, keys_ahead), lanes);
      run(Level::key, packs);
      run(Level::diagonal, packs);
    }

    const KeyRun keys = pairs.visible.keys();
    const int packs = ceil_div(keys.end, lanes);
    alignas(Vec) Real row[tile_keys];
    for (int n = 0; n < packs; ++n) {
      Vec pack{};
      unrolled<lanes>([&](int lane) { pack[lane] = pairs.scores[n * lanes + lane].numbers()[0]; });
      __builtin_memcpy(row + Index{n} * lanes, &pack, sizeof pack);
    }
    bank(Level::score) = bank(Level::answer) = {reinterpret_cast<std::byte*>(row), 0, 0, lanes};
    bank(Level::row).walk(0, 0);
    bank(Level::key).walk(first - first_key_, lanes);
    bank(Level::diagonal).walk(first - first_key_, lanes);
    run(Level::pair, packs);

    const Mask is_row = lanes_before(1);
    PerRow* const answers = pairs.answers;
    for (int key = keys.begin; key < keys.end; ++key) {
      answers[key][0] = is_row ? splat(row[key]) : splat(-infinity);
    }
  }

  void run(Level level, Index count) {
    if (level != Level::uniform) bank(level).walk(0, lanes);
    const bool lanes_agree =
        level == Level::uniform || level == (has_lone_row_ ? Level::row : Level::key);
    for (const Step& step : Span<const Step>{stage(level).steps, stage(level).count}) {
      const Operands x{packs_of(step.result), packs_of(step.operands[0]),
                       packs_of(step.operands[1]), packs_of(step.operands[2]),
                       static_cast<int>(count)};
      const bool is_wide = lane_bytes(step.operands[0].lane) == 8;
      if (step.code <= Code::distance) {
        lane_bytes(step.result.lane) == 8 ? fill<std::int64_t>(step, x)
                                          : fill<std::int32_t>(step, x);
      } else if (step.code == Code::gather) {
        (is_wide ? gather<std::uint64_t> : gather<std::uint32_t>)(program_->tables[step.detail], x,
                                                                  lanes_agree);
      } else if (step.code == Code::scatter) {
        (is_wide ? scatter<std::uint64_t> : scatter<std::uint32_t>)(program_->tables[step.detail],
                                                                    x, step.operands[0].level,
                                                                    pairs_->table_sums);
      } else if (step.code == Code::exact) {
        apply_exactly(step, x, lanes_agree);
      } else if (step.code == Code::check) {
        has_lone_row_ ? check_lone_row(x) : check(x);
      } else {
        compute(step, x);
      }
    }
  }

  /// A step that has no operands.
  template <class T>
  void fill(const Step& step, const Operands& x) const {
    const auto all = [&](int n, Index value) {
      x.result.store(n, 0, Vector<T, lanes>{} + static_cast<T>(value));
    };
    T* const numbers = reinterpret_cast<T*>(x.result.first);
    const auto each_row = [&](const Index* of_row, Index from) {
      for (int r = 0; r < x.count * lanes; ++r) numbers[r] = static_cast<T>(from + of_row[r]);
    };
    const auto each_key = [&, count = x.count * lanes](Index from, Index by) {
      for (int key = 0; key < count; ++key) numbers[key] = static_cast<T>(from + by * key);
    };
    switch (step.code) {
      case Code::constant: return all(0, step.detail);
      case Code::batch: return all(0, s_.number);
      case Code::first_head: return all(0, strip_->head[0] - strip_->head[0] % program_->group);
      case Code::head: return each_row(strip_->head, 0);
      case Code::query: return each_row(strip_->token, s_.first_position);
      case Code::key:
        if (has_lone_row_) return each_key(s_.first_key + first_key_, 1);
        for (int n = 0; n < x.count; ++n) all(n, s_.first_key + first_key_ + n);
        return;
      default:
        if (has_lone_row_) return each_key(s_.diagonal(strip_->token[0]) - first_key_, -1);
        return fill_distances(numbers, x.count * lanes);
    }
  }

  /// Entry r is p - j for row r and the last key. Rows past the strip's stand for earlier keys.
  template <class T>
  void fill_distances(T* distances, int count) const {
    const Index group = program_->group;
    Index distance = s_.diagonal(strip_->token[0]) - (first_key_ + pairs_->visible.keys().end - 1);
    if (group == 1) {
      for (int r = 0; r < count; ++r) distances[r] = static_cast<T>(distance + r);
      return;
    }
    for (Index r = 0, member = strip_->head[0] % group; r < count; ++r) {
      distances[r] = static_cast<T>(distance);
      if (++member < group) continue;
      member = 0;
      ++distance;
    }
  }

  static void apply_exactly(const Step& step, const Operands& x, bool lanes_agree) {
    const bool is_logarithm = step.op == expr::Op::log || step.op == expr::Op::log2;
    if (is_logarithm && static_cast<expr::Type>(step.detail) == expr::Type::f32 && !lanes_agree) {
      exact_logarithm(step.op, x);
      return;
    }
    for (int n = 0; n < x.count; ++n) {
      apply_to_lanes(step.op, static_cast<expr::Type>(step.detail), x.a.first + n * x.a.stride,
                     x.b.first + n * x.b.stride, x.result.first + n * x.result.stride,
                     lanes_agree ? 1 : lanes);
      if (!lanes_agree) continue;
      x.result.store(n, 0, Vector<std::int64_t, lanes>{} + x.result.number<std::int64_t>(n, 0));
    }
  }

  /// Reports each row's first visible pair that is faulty.
  void check(const Operands& x) const {
    Words faulty{};
    for (int n = 0; n < x.count; ++n) faulty |= x.a.load<std::uint32_t>(n);
    const int first = pairs_->visible.keys().begin;
    for (int lane = 0; lane < min(lanes, strip_->rows - first_row_); ++lane) {
      const int r = first_row_ + lane;
      KeySet keys = faulty[lane] == 0 ? 0 : pairs_->visible.seen_by(r);
      for (; keys != 0; keys &= keys - 1) {
        const int key = __builtin_ctzll(keys);
        if (x.a.number<std::uint32_t>(key - first, lane) == 0) continue;
        report(r, key);
        break;
      }
    }
  }

  void check_lone_row(const Operands& x) const {
    Words faulty{};
    for (int n = 0; n < x.count; ++n) faulty |= x.a.load<std::uint32_t>(n);
    if (!any(faulty != 0)) return;
    for (KeySet keys = pairs_->visible.seen_by(0); keys != 0; keys &= keys - 1) {
      const int key = __builtin_ctzll(keys);
      if (x.a.number<std::uint32_t>(key / lanes, key % lanes) == 0) continue;
      report(0, key);
      break;
    }
  }

  void report(int row, int key) const {
    report_fault(s_, strip_->head[row], strip_->token[row], pairs_->tile.first + key,
                 pairs_->scores[key].of_row(row));
  }

  const Sequence& s_;
  const Program* program_;
  Index strips_;
  Bank banks_[levels] = {};
  std::byte* rows_ = nullptr;  ///< The registers of the level `row`, strip after strip.

  // These tell where the program now stands.
  bool has_lone_row_ = false;
  const Strip* strip_ = nullptr;
  const Pairs* pairs_ = nullptr;
  Index first_key_ = -1;  ///< The first key that the registers of the level `key` hold.
  int first_row_ = 0;
};

}  // namespace rapt::cpu::RAPT_ISA
