// The products of every pass, by wgmma. Each `start_` function commits one group, and its sums may
// not be touched until `await_sums` has covered that group.
#pragma once

#include "cuda/device/layout/pairs.hpp"
#include "cuda/device/score/exponent.hpp"
#include "cuda/device/sm90/matrix.hpp"

namespace rapt::gpu {

/// e^x. It errs about as much as the rounding of a score of that size.
RAPT_INLINE float exponential(float x) { return fast_exp2(x * log2_e); }

/// The tiles that one step of a main loop multiplies at once. They need not be neighbours, so a
/// mask is as sparse here as it is with single tiles.
inline constexpr int step_tiles = variant::step_tiles;

struct StepScores {
  Scores tiles[step_tiles];
};

template <int columns>
RAPT_INLINE void pin(Fragment<columns>& sums) {
  Fragment<columns>::for_each([&](int r, int c) { pin(sums.at(r, c)); });
}

RAPT_INLINE void pin(StepScores& scores) {
  RAPT_UNROLLED
  for (Scores& tile : scores.tiles) pin(tile);
}

/// Waits for all but the last `pending` groups of products, which leaves `sums` ready.
template <int pending, class... Any>
RAPT_INLINE void await_sums(Any&... sums) {
  await_products<pending>();
  (pin(sums), ...);
}

/// A step's weights in 16 bits, as the operands `a` of 16 columns each.
template <bool is_bfloat16>
struct Packed {
  static constexpr int count = step_tiles * tile_columns / 16;

  std::uint32_t operands[count][4];

  Packed() = default;
  RAPT_INLINE explicit Packed(const StepScores& weights) { pack(weights); }

  RAPT_INLINE void pack(const StepScores& weights) {
    RAPT_UNROLLED
    for (int n = 0; n < 4 * count; ++n) {
      // The layout of two blocks of sums is that of one `a`.
      const float* const two = &weights.tiles[n / 16].blocks[0][n / 2 % 8][n % 2 == 0 ? 0 : 2];
      operands[n / 4][n % 4] = pack_halves<is_bfloat16>(two[0], two[1]);
      pin(operands[n / 4][n % 4]);
    }
  }
};

/// scores = own · tileᵀ, summed over the channels in order. `own` starts at the warpgroup's rows.
template <class Own, class Tile>
RAPT_INLINE void start_dot(StepScores& scores, const Own& own, const Tile& tile) {
  static_assert(Own::is_bfloat16 == Tile::is_bfloat16 && Tile::boxes == step_tiles);
  const auto start = [&]<bool adds>(int channel) {
    const Descriptor a = own.channels_from(channel);
    const Descriptor b = tile.channels_from(channel);
    Sums low = scores.tiles[0].blocks[0];
    if constexpr (step_tiles == 1) {
      start_product<Tile::is_bfloat16, false, adds>(a, b, low);
    } else {
      start_product<Tile::is_bfloat16, false, adds>(a, b, low,
                                                    scores.tiles[step_tiles - 1].blocks[0]);
    }
  };
  fence_products();
  start.template operator()<false>(0);
  RAPT_UNROLLED
  for (int channel = 16; channel < Own::channels; channel += 16) {
    start.template operator()<true>(channel);
  }
  commit_products();
}

/// sums += weights · tile.
template <class Tile>
RAPT_INLINE void start_weighted(Fragment<Tile::channels>& sums,
                                const Packed<Tile::is_bfloat16>& weights, const Tile& tile) {
  const auto sums_of = [&](int slab) -> Sums { return &sums.blocks[0][slab * slab_channels / 8]; };
  pin(sums);
  fence_products();
  RAPT_UNROLLED
  for (int n = 0; n < Tile::rows / 16; ++n) {
    RAPT_UNROLLED
    for (int slab = 0; slab + 1 < Tile::slabs; slab += 2) {
      start_product<Tile::is_bfloat16>(weights.operands[n], tile.rows_from(16 * n, slab),
                                       sums_of(slab), sums_of(slab + 1));
    }
    if constexpr (constexpr int last = Tile::slabs - 1; last % 2 == 0) {
      start_product<Tile::is_bfloat16>(weights.operands[n], tile.rows_from(16 * n, last),
                                       sums_of(last));
    }
  }
  commit_products();
}

/// sums = aᵀ · b, for one slab of b's channels.
template <class A, class B>
RAPT_INLINE void start_transposed(Fragment<slab_channels>& sums, const A& a, const B& b, int slab) {
  static_assert(A::is_bfloat16 == B::is_bfloat16 && A::rows == B::rows && A::slabs == 1);
  const B of_slab{b.box(0, slab)};
  fence_products();
  start_product<A::is_bfloat16, true, false>(a.rows_from(0, 0), of_slab.rows_from(0, 0),
                                             sums.blocks[0]);
  RAPT_UNROLLED
  for (int row = 16; row < A::rows; row += 16) {
    start_product<A::is_bfloat16, true, true>(a.rows_from(row, 0), of_slab.rows_from(row, 0),
                                              sums.blocks[0]);
  }
  commit_products();
}

}  // namespace rapt::gpu
