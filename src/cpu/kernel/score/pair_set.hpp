#pragma once

#include "cpu/kernel/loops/strip.hpp"
#include "cpu/kernel/score/key_set.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Some of the pairs of a strip and a tile: a KeySet for each row, in halves that fit its lane.
struct PairSet {
  Bits halves[2][register_vectors];

  KeySet of_row(int row) const {
    const auto half = [&](int n) -> KeySet { return halves[n][row / lanes][row % lanes]; };
    return half(0) | half(1) << 32;
  }

  void set_row(int row, KeySet keys) {
    halves[0][row / lanes][row % lanes] = static_cast<std::uint32_t>(keys);
    halves[1][row / lanes][row % lanes] = static_cast<std::uint32_t>(keys >> 32);
  }

  /// Not zero in the lanes of vector `v` whose rows are paired with `key`.
  Bits of_key(int key, int v) const { return halves[key / 32][v] & Bit{1} << key % 32; }

  void add(int key, int v, Mask rows) { halves[key / 32][v] |= Bits(rows) & Bit{1} << key % 32; }
};

}  // namespace rapt::cpu::RAPT_ISA
