// The two kinds of instruction that multiply pairs. Each hands take(row, v, sum) every vector of a
// product, and some rows beside those that were asked for.
#pragma once

#include "cpu/kernel/products/pairs.hpp"
#include "cpu/kernel/products/register_tile.hpp"
#include "cpu/kernel/simd/prefetch.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Σ_pair a[row][pair] · b[pair]. The operands are finite out to whole multiples of the engine's
/// `step` of pairs, and one of them is zero there.
struct PairProduct {
  PairMatrix a;
  const PairLine* b;
  KeyRun rows;
  KeyRun pairs;
  int vectors;
};

/// AVX512-BF16.
struct VectorEngine {
  static constexpr int step = 1;

  struct Session {};

  template <class Take>
  [[gnu::always_inline]] static void multiply(const PairProduct p, Prefetcher& ahead,
                                              const Take take) {
    with_width(p.vectors, [=, &ahead]<int width>() {
      for (int row = p.rows.begin - p.rows.begin % register_rows; row < p.rows.end;
           row += register_rows) {
        ahead.step(Index{2} * width * (p.pairs.end - p.pairs.begin));
        RegisterTile<width> sums;
        for (unsigned pair = p.pairs.begin, end = p.pairs.end; pair < end;) {
          const unsigned depth = min(lanes - pair % lanes, end - pair);
          const auto panel = static_cast<int>(pair / lanes);
          const auto* a = reinterpret_cast<const std::uint32_t*>(&p.a.at(row, panel));
          sums.template add_products<lanes, 1>(a + pair % lanes, p.b + pair,
                                               static_cast<int>(depth));
          pair += depth;
        }
        sums.for_each([=](int r, int v, Vec sum) { take(row + r, v, sum); });
      }
    });
  }
};

/// AMX. Three of its registers hold sums, three the vectors of b, and one holds a.
struct TileEngine {
  static constexpr int step = lanes;

  using Session = amx::Configured;

  /// A tile's store is slow to reach a load, so each square is taken while the next is multiplied.
  template <class Take>
  [[gnu::always_inline]] static void multiply(const PairProduct p, Prefetcher& ahead,
                                              const Take take) {
    PerRow squares[2][lanes];
    const int first = p.rows.begin / lanes;
    const int end = ceil_div(p.rows.end, lanes);
    for (int n = first; n <= end; ++n) {
      if (n < end) multiply_square(p, n * lanes, squares[n % 2]);
      if (n == first) continue;
      ahead.step(Index{2} * p.vectors * (p.pairs.end - p.pairs.begin) * lanes / register_rows);
      with_width(p.vectors, [=, sums = squares[(n - 1) % 2]]<int width>() {
        for (int r = 0; r < lanes; ++r) {
          unrolled<width>([=](int v) { take((n - 1) * lanes + r, v, sums[r][v]); });
        }
      });
    }
  }

  /// Runs `steps` rounds of independent tile multiplies, and returns the FLOPs done.
  static double burn_flops(Index steps) {
    const Session session;
    for (Index n = 0; n < steps; ++n) {
      for_each_tile(register_vectors, []<int v>() {
        amx::multiply_add<v, of_a, of_a + 1>();
        amx::multiply_add<first_of_b + v, of_a, of_a + 1>();
      });
    }
    return 2.0 * register_vectors * (2 * lanes * lanes * paired_lanes) * static_cast<double>(steps);
  }

 private:
  static_assert(lanes == 16 && register_vectors == 3);
  static constexpr int first_of_b = register_vectors;
  static constexpr int of_a = 2 * register_vectors;

  template <class Visit>
  [[gnu::always_inline]] static void for_each_tile(int count, const Visit& visit) {
    visit.template operator()<0>();
    if (count > 1) visit.template operator()<1>();
    if (count > 2) visit.template operator()<2>();
  }

  [[gnu::noinline]] static void multiply_square(const PairProduct& p, int row, PerRow* to) {
    const int vectors = p.vectors;
    for_each_tile(vectors, []<int v>() { amx::clear<v>(); });
    for (int panel = p.pairs.begin / lanes; panel * lanes < p.pairs.end; ++panel) {
      amx::load<of_a>(&p.a.at(row, panel), sizeof(Words));
      for_each_tile(vectors, [b = p.b + Index{panel} * lanes]<int v>() {
        amx::load<first_of_b + v>(&(*b)[v], sizeof(PairLine));
        amx::multiply_add<v, of_a, first_of_b + v>();
      });
    }
    for_each_tile(vectors, [to]<int v>() { amx::store<v>(&(*to)[v], sizeof(PerRow)); });
  }
};

}  // namespace rapt::cpu::RAPT_ISA
