// A weight of 0 does not stop a NaN, and wgmma reads its operand straight from shared memory. So
// where a step hides some pairs, the loaders *scrub* a matrix before they hand it over: they zero
// its non-finite numbers, and mark the rows that had any. In the rare case of a mark, the consumers
// read those numbers from global memory, and restore them for just the pairs that are seen.
#pragma once

#include "cuda/device/layout/operands.hpp"
#include "cuda/device/layout/pairs.hpp"
#include "cuda/device/sm90/matrix.hpp"
#include "cuda/device/sm90/roles.hpp"
#include "cuda/device/utility/widen.hpp"

namespace rapt::gpu {

/// A bit for each row of a matrix, in the lower half of a word for every 16.
template <int rows>
struct Marks {
  static constexpr int bytes = rows / 16 * 4;

  Shared first;

  RAPT_INLINE Shared word(int row) const { return first + row / 16 * 4; }

  RAPT_INLINE bool has(int row) const {
    return (load_shared<std::uint32_t>(word(row)) >> row % 16 & 1) != 0;
  }

  RAPT_INLINE bool any() const {
    std::uint32_t all = 0;
    RAPT_UNROLLED
    for (int row = 0; row < rows; row += box_rows) {
      for (const std::uint32_t bits : load_shared<EightHalves>(word(row)).words) all |= bits;
    }
    return all != 0;
  }
};

/// Every loader calls this, once the matrix has landed. Two lanes share each row.
template <class Matrix>
RAPT_INLINE void scrub(const Matrix& matrix, const Marks<Matrix::rows>& marks) {
  constexpr int pieces = Matrix::channels / 16;
  RAPT_ROLLED
  for (int row = loader() / warp_size * 16 + lane() % 16; row < Matrix::rows;
       row += 16 * loader_warps) {
    const auto place = [&](int n) {
      return matrix.first + Matrix::offset(row, 2 * n + lane() / 16);
    };
    std::uint32_t found = 0;
    RAPT_UNROLLED
    for (int n = 0; n < pieces; ++n) {
      for (const std::uint32_t word : load_shared<EightHalves>(place(n)).words) {
        found |= mark_non_finite<Matrix::is_bfloat16>(word);
      }
    }
    const bool is_marked = (found & signs_of_halves) != 0;
    RAPT_ROLLED
    for (int n = 0; n < pieces && is_marked; ++n) {
      auto piece = load_shared<EightHalves>(place(n));
      for (std::uint32_t& word : piece.words) word &= ~non_finite_halves<Matrix::is_bfloat16>(word);
      store_shared(place(n), piece);
    }
    const std::uint32_t votes = ballot(is_marked);
    if (lane() == 0) store_shared(marks.word(row), (votes | votes >> 16) & 0xffff);
  }
}

/// Adds to sums = weights · tile what was scrubbed from the tile, whose rows are those of `from`
/// from `first` on. No weight is negative, so its size does not matter.
template <int channels, class Rows>
RAPT_INLINE void restore_terms(Fragment<channels>& sums, PairSet seen, const Marks<box_rows>& marks,
                               const Rows& from, int first) {
  RAPT_ROLLED
  for (int n = 0; n < tile_columns; ++n) {
    const int held = n / 4;
    const int holder = n % 4;
    const int column = column_offset(held, holder);
    if (!marks.has(column)) continue;
    bool is_seen[held_rows];
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      is_seen[r] = (from_quad(seen.row(r), holder) >> held & 1) != 0;
    }
    if (!is_seen[0] && !is_seen[1]) continue;
    const int indent = pinned(channel_offset(0));
    const char* const row = from[from.locate(first + column)] + indent * size_of(Rows::type);
    Fragment<channels>::for_each([&](int r, int c) {
      if (column_step(c) >= from.channels - indent) return;
      const float x = read_float(row + column_step(c) * size_of(Rows::type), Rows::type);
      if (is_seen[r] && isnan(x * 0)) sums.at(r, c) += x;
    });
  }
}

/// Computes q·k again wherever is_marked(row, column), since q or k was scrubbed. Such a product is
/// not finite, so the order of its sum does not matter.
template <class IsMarked>
RAPT_INLINE void restore_products(Scores& products, const Cell& cell, const IsMarked& is_marked) {
  const Sequence s = cell.s.read_again();
  const KeyRows keys = keys_of(s);
  RAPT_ROLLED
  for (int n = 0; n < held_rows * Scores::held_columns; ++n) {
    const Pair pair = Pair::numbered(n);
    const Query query = cell.query(pair.q);
    const int key = cell.key(pair.k);
    if (query.token >= s.queries || key >= s.keys) continue;
    if (!is_marked(row_offset(pair.row()), column_offset(pair.column()))) continue;
    const char* const q = s.element(s.call.q, query.head, s.query_slot + query.token);
    // NOLINTNEXTLINE(readability-static-accessed-through-instance): only pages need the instance.
    const auto key_at = keys.locate(key);
    const char* const k = keys[key_at];
    float sum = 0;
    RAPT_ROLLED
    for (Index at = 0; at < 2 * Index{s.call.key_size} && !isnan(sum); at += 2) {
      sum =
          fma(read_float(q + at, variant::query_type), read_float(k + at, variant::key_type), sum);
    }
    for_each_pair(
        [&](Pair each) { each.in(products) = each.number() == n ? sum : each.in(products); });
  }
}

}  // namespace rapt::gpu
