#pragma once

#include "cpu/kernel/loops/arena.hpp"
#include "cpu/kernel/products/key_rows.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr int panel_channels = 16;
static_assert(panel_channels % lanes == 0 && panel_channels % register_rows == 0);

/// A few channels of every key. The spare row keeps panels out of each other's cache sets.
struct Panel {
  Vec rows[tile_keys + 1][panel_channels / lanes];

  const Real* at(int key, int channel) const {
    return reinterpret_cast<const Real*>(rows) + (key * panel_channels + channel);
  }
};

/// A tile of K or V, copied once for all the strips of a block. The copy settles type and strides,
/// so the multiplies know theirs at compile time, and rows a power of two apart do not collide.
class Panels {
 public:
  Panels(Arena& arena, int channels)
      : panels_(arena.take<Panel>(ceil_div(channels, panel_channels))), channels_(channels) {}

  int channels() const { return channels_; }
  const Panel* begin() const { return panels_; }
  const Real* at(int key, unsigned channel) const {
    return panels_[channel / panel_channels].at(key, static_cast<int>(channel % panel_channels));
  }

  /// Whether every number that was loaded last is finite.
  bool finite() const { return finite_; }

  [[gnu::noinline]] void load(const KeySlice& from, const KeyTile& tile) {
    KeyRows rows;
    rows.locate(from, tile.kv_head, tile.keys());
    // Copies, since the compiler must assume that a store through Vec& changes anything else.
    const auto copy_all = [&rows, tile, this](const auto access) {
      const int channels = channels_;
      const int whole = channels / lanes;
      Panel* const panels = panels_;
      Bits faults{};
      for (int key = 0; key < tile.count; key += most_keys_per_step) {
        const std::byte* row[most_keys_per_step];
        unrolled<most_keys_per_step>([&](int n) { row[n] = rows.of_key[key + n]; });
        const auto copy = [&](int v, int width) __attribute__((always_inline)) {
          unrolled<most_keys_per_step>([&](int n) __attribute__((always_inline)) {
            const Vec x = access.load(row[n] + v * lanes * access.column_stride, width);
            faults |= Bits(x * 0);
            vector_at(panels, key + n, v) = x;
          });
        };
        for (int v = 0; v < whole; ++v) copy(v, lanes);
        if (channels % lanes != 0) copy(whole, channels % lanes);
      }
      finite_ = !any(Vec(faults) != 0);
    };
    with_stored_type(from.dtype,
                     [&]<DType dtype>() { with_access_as<dtype>(from.column_stride, copy_all); });
  }

  Real number(int key, int channel) const { return *at(key, channel); }

  /// Zeroes the numbers that are not finite in a tile of `count` keys, and returns their keys.
  KeySet zero_non_finite(int count) {
    KeySet faulty = 0;
    for (int key = 0; key < count; ++key) {
      Mask faults{};
      for (int v = 0; v < ceil_div(channels_, lanes); ++v) {
        Vec& x = vector_at(panels_, key, v);
        faults |= ~is_finite(x);
        x = is_finite(x) ? x : Vec{};
      }
      faulty |= KeySet{any(faults)} << key;
    }
    return faulty;
  }

 private:
  static Vec& vector_at(Panel* panels, int key, unsigned v) {
    constexpr unsigned per_panel = panel_channels / lanes;
    return panels[v / per_panel].rows[key][v % per_panel];
  }

  Panel* panels_;
  int channels_;
  bool finite_ = true;
};

}  // namespace rapt::cpu::RAPT_ISA
