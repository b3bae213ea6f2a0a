#pragma once

#include "cpu/kernel/score/scores.hpp"
#include "portable/dropout.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Which of a strip's pairs survive dropout.
struct DropoutMask {
  Words low[register_vectors];
  Words high[register_vectors];

  void prepare(const Sequence& s, const Strip& strip) {
    if (s.dropout.threshold == 0) return;
    for (int r = 0; r < strip.vectors * lanes; ++r) {
      const std::uint64_t hash =
          row_hash(s.dropout.seed, s.number, strip.head[r], s.first_position + strip.token[r]);
      low[r / lanes][r % lanes] = static_cast<std::uint32_t>(hash);
      high[r / lanes][r % lanes] = static_cast<std::uint32_t>(hash >> 32);
    }
  }

  /// A function that tells, for a key of `tile` and a vector of rows, which lanes are kept.
  auto of(const Sequence& s, const KeyTile& tile) const {
    return [rows = *this, dropout = s.dropout, first = s.first_key + tile.first](int key, int v) {
      const Words chance = draw(rows.low[v], rows.high[v], key_hash(dropout.seed, first + key));
      return __builtin_convertvector(chance, Bits) >= dropout.threshold;
    };
  }

  /// Zeroes the dropped weights. The others are scaled later, once for each row.
  void drop(const Scores& weights, const Sequence& s, const KeyTile& tile) const {
    if (s.dropout.threshold == 0) return;
    weights.update(
        [kept = of(s, tile)](int key, int v, Vec w) { return kept(key, v) ? w : Vec{}; });
  }
};

}  // namespace rapt::cpu::RAPT_ISA
