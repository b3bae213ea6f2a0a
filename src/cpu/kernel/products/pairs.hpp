// Operands in bfloat16, for instructions that take two neighbours along the summed axis at once.
#pragma once

#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernel/loops/strip.hpp"
#include "cpu/kernel/products/key_rows.hpp"

namespace rapt::cpu::RAPT_ISA {

/// The numbers in a vector of pairs.
inline constexpr int paired_lanes = 2 * lanes;

inline constexpr std::uint32_t second_half = 0xffff0000;

inline Vec first_of(Words pairs) { return Vec(pairs << 16); }
inline Vec second_of(Words pairs) { return Vec(pairs & second_half); }

/// The right operand of a product is a list of these: one pair for each lane of a register tile.
struct PairLine {
  Words vectors[register_vectors];

  Words& operator[](int v) { return vectors[v]; }
  const Words& operator[](int v) const { return vectors[v]; }
};

/// The left operand, in panels that are one vector deep. Sixteen rows of a panel are an AMX tile.
class PairMatrix {
 public:
  /// The spare row keeps panels out of each other's cache sets.
  PairMatrix(Arena& arena, int rows, int depth)
      : stride_(rows + 1), words_(arena.take<Words>(stride_ * ceil_div(depth, paired_lanes))) {}

  Words& at(int row, int panel) const { return words_[panel * stride_ + row]; }

 private:
  Index stride_;
  Words* words_;
};

[[gnu::noinline]] inline Words round_to_pairs(const Slice& from, const std::byte* first,
                                              int count) {
  Vec halves[2] = {};
  with_access(from, [&](const auto access) {
    for (int c = 0; c < count; c += lanes) {
      halves[c / lanes] = access.load(first + c * access.column_stride, min(lanes, count - c));
    }
  });
  return pair_neighbours(halves[0], halves[1]);
}

/// One panel of a row that has `channels`. Past them are zeros.
[[gnu::always_inline]] inline Words read_pairs(const Slice& from, const std::byte* row, int panel,
                                               int channels) {
  const std::byte* const first = row + from.column_stride * panel * paired_lanes;
  const int count = min(paired_lanes, channels - panel * paired_lanes);
  const bool is_ready = from.dtype == DType::bf16 && from.column_stride == 2;
  return is_ready ? load_pairs(first, count) : round_to_pairs(from, first, count);
}

/// A tile of K or V, as Panels is. Keys past the tile's end are zeros.
class PairPanels {
 public:
  PairPanels(Arena& arena, int channels)
      : channels_(channels),
        panels_(ceil_div(channels, paired_lanes)),
        by_key_(arena, tile_keys, channels),
        by_channel_(arena, panels_ * paired_lanes, tile_keys) {}

  int channels() const { return channels_; }
  bool finite() const { return finite_; }

  /// This layout serves sums over the channels.
  const PairMatrix& by_key() const { return by_key_; }

  /// This layout serves sums over the keys.
  const PairMatrix& by_channel() const {
    if (!is_transposed_) transpose_all();
    is_transposed_ = true;
    return by_channel_;
  }

  [[gnu::noinline]] void load(const KeySlice& from, const KeyTile& tile) {
    KeyRows rows;
    rows.locate(from, tile.kv_head, tile.keys());
    const Slice source = from;
    const PairMatrix to = by_key_;
    Words carries{};
    for (int key = 0, channels = channels_, panels = panels_; key < tile_keys; ++key) {
      for (int panel = 0; panel < panels; ++panel) {
        const Words x =
            key < tile.count ? read_pairs(source, rows.of_key[key], panel, channels) : Words{};
        // Only an exponent of all ones carries into the sign's place.
        carries |= (x & 0x7f807f80) + 0x00800080;
        to.at(key, panel) = x;
      }
    }
    finite_ = !any((carries & 0x80008000) != 0);
    is_transposed_ = false;
  }

  Real number(int key, int channel) const {
    const Words pairs = by_key_.at(key, channel / paired_lanes);
    const Vec numbers = channel % 2 == 0 ? first_of(pairs) : second_of(pairs);
    return numbers[channel % paired_lanes / 2];
  }

  KeySet zero_non_finite(int count) {
    KeySet faulty = 0;
    for (int key = 0; key < count; ++key) {
      Words faults{};
      for (int panel = 0; panel < panels_; ++panel) {
        Words& x = by_key_.at(key, panel);
        const Words kept = (Words(is_finite(first_of(x))) & ~second_half) |
                           (Words(is_finite(second_of(x))) & second_half);
        faults |= ~kept;
        x &= kept;
      }
      faulty |= KeySet{any(faults != 0)} << key;
    }
    is_transposed_ = false;
    return faulty;
  }

 private:
  /// Two keys' pairs of channels become two channels' pairs of keys, and then lanes become rows.
  [[gnu::noinline]] void transpose_all() const {
    const PairMatrix from = by_key_;
    const PairMatrix to = by_channel_;
    for (int n = 0, squares = panels_ * tile_keys / paired_lanes; n < squares; ++n) {
      const int panel = n % panels_;
      const int keys = n / panels_;
      const Words* const rows = &from.at(keys * paired_lanes, panel);
      Words* const channels = &to.at(panel * paired_lanes, keys);
      transpose([=](Index i) { return Vec((rows[2 * i] & ~second_half) | rows[2 * i + 1] << 16); },
                [=](Index c, Vec pairs) { channels[2 * c] = Words(pairs); });
      transpose([=](Index i) { return Vec(rows[2 * i] >> 16 | (rows[2 * i + 1] & second_half)); },
                [=](Index c, Vec pairs) { channels[2 * c + 1] = Words(pairs); });
    }
  }

  int channels_;
  int panels_;
  PairMatrix by_key_;
  PairMatrix by_channel_;
  bool finite_ = true;
  mutable bool is_transposed_ = false;
};

}  // namespace rapt::cpu::RAPT_ISA
