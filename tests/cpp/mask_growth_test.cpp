// The work of building a mask follows what a call can see, and the answers stay exact.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "expr/evaluate.hpp"
#include "mask/equalities.hpp"
#include "mask/grid.hpp"
#include "mask/lookup.hpp"
#include "mask/survey.hpp"
#include "support/fixtures.hpp"
#include "support/pages.hpp"
#include "support/random_function.hpp"
#include "support/schedules.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

/// Checks each pair on the diagonals against the function's definition, faults included.
void expect_exact_on(Range diagonals, const Function& function, const mask::Extent& extent,
                     Index batch = 1, Index heads = 1,
                     std::size_t cache_bytes = mask::default_cache_bytes) {
  SCOPED_TRACE(function.text());
  std::shared_ptr<const mask::Grid> grid;
  try {
    grid = mask::build(function.graph(), batch, heads, {&extent, 1}, cache_bytes, diagonals);
  } catch (const Error&) {
    grid = nullptr;
  }
  const Pages scratch(grid ? mask::scratch_bytes(*grid) : 0);
  std::vector<expr::Outcome> outcomes(function.graph().size());
  Index faults = 0;
  Index wrong = 0;
  const auto check_row = [&](Index b, Index h, Index p) {
    const Range keys = Range{p + diagonals.begin, p + diagonals.end}.within({0, extent.keys});
    mask::Word word = 0;
    for (Index j = keys.begin; j < keys.end; ++j, word >>= 1) {
      if (grid && (j - keys.begin) % mask::block_size == 0) {
        mask::read_rows(*grid, b, h, {p, p + 1}, j, &word, scratch.bytes().data());
      }
      const expr::Outcome truth = expr::evaluate(function.graph(), {b, h, p, j}, outcomes);
      if (truth.fault != expr::Outcome::sound) ++faults;
      if (grid && truth.value.integer != static_cast<Index>(word & 1)) ++wrong;
    }
  };
  for (Index plane = 0; plane < batch * heads; ++plane) {
    for (Index p = extent.positions.begin; p < extent.positions.end; ++p) {
      check_row(plane / heads, plane % heads, p);
    }
  }
  EXPECT_EQ(grid == nullptr, faults > 0);
  EXPECT_EQ(wrong, 0);
}

Index blocks_evaluated(const Function& function, Index tokens,
                       Range diagonals = mask::all_diagonals, Index heads = 1) {
  const mask::Extent extent{{0, tokens}, tokens};
  const mask::Layout layout(function.graph().result().uses, 1, heads, {&extent, 1});
  return mask::survey(function.graph(), layout, mask::default_cache_bytes, diagonals)
      .evaluated_blocks;
}

Expr noise(Arg /*b*/, Arg /*h*/, Arg p, Arg j) { return p * j % 1009 < 500; }

TEST(MaskInABand, IsExactThereAndFaultsOnlyThere) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const RandomFunction drawn = random_function(
        random, {.may_fault = random.chance(0.4), .length = 250, .depth = 2 + seed % 3});
    const Index first = random.chance(0.4) ? 0 : random.between(-100, 300);
    const mask::Extent extent{{first, first + random.pick<Index>({1, 64, 70, 200})},
                              random.pick<Index>({1, 64, 150, 300})};
    const auto side = [&] { return random.pick<Index>({0, 1, 63, 64, 65, 100, Band::open}); };
    expect_exact_on({-side(), side() + 1}, drawn.function, extent, 1, 1,
                    random.pick<std::size_t>({0, mask::default_cache_bytes}));
  }
}

TEST(MaskInABand, SlidesAlongDiagonals) {
  const std::vector<std::int32_t> flags{1, 0, 0, 1, 1, 0, 1};
  const Function function = [&](Arg, Arg, Arg p, Arg j) {
    return Table(flags)[floor_div(p - j, 20)] == 1;
  };
  // The table serves p - j from -140 to 139.
  for (const Range diagonals : {Range{-139, 1}, Range{-140, 1}, Range{0, 141}, Range{0, 142}}) {
    expect_exact_on(diagonals, function, {{-20, 400}, 390});
    expect_exact_on(diagonals, function, {{230, 500}, 450});
  }
}

TEST(MaskInABand, EvaluatesOnlyTheBlocksThatItCrosses) {
  EXPECT_EQ(blocks_evaluated(&noise, 64 * 40, {-128, 1}), 40 + 39 + 38);
  EXPECT_EQ(blocks_evaluated(&noise, 64 * 40, {-Band::open, 1}), 40 * 41 / 2);
}

TEST(MaskInABand, GetsItFromTheCallsOptions) {
  const Problem problem = problem_of({.queries = 640, .keys = 640},
                                     {.causal = true, .window = {.left = 64}, .mask = &noise});
  EXPECT_EQ(mask::count_keys(*problem.masking.blocks, {0, {0, 1}, {320, 384}}, {0, 640}), 128);
}

TEST(MaskInABand, ReadsNoEntriesOfKeysFarOutside) {
  const auto keys = static_cast<Index>(4 * page_bytes());
  const Pages memory(keys);
  forbid(memory.bytes().data(), 3 * page_bytes());
  const Table ids(TensorView(memory.bytes().data(), DType::u8, {keys}, {1}));
  expect_exact_on({-1000, 1}, [&](Arg, Arg, Arg p, Arg j) { return ids[p] == ids[j]; },
                  {{keys - 2, keys}, keys});
}

/// Runs of `length` equal ids, each with another, in no order.
template <class Id = std::int64_t>
std::vector<Id> shuffled_ids(Index tokens, Index length, Id step = 1, int seed = 0) {
  const std::vector<Index> order = Random(seed).permutation(tokens / length + 1);
  std::vector<Id> ids(tokens);
  for (Index n = 0; n < tokens; ++n) ids[n] = static_cast<Id>(order[n / length] - 3) * step;
  return ids;
}

TEST(EqualIds, TakeFewBlocksInAnyOrderAndSpelling) {
  constexpr Index blocks = 256;
  constexpr Index tokens = 64 * blocks;
  for (const Index length : {1, 50, 250}) {
    const auto hashes = shuffled_ids(tokens, length, std::int64_t{0x123456789ab});
    const auto small = shuffled_ids<std::int32_t>(tokens, length);
    const auto wide = shuffled_ids(tokens, length);
    const auto reals = shuffled_ids(tokens, length, 0.5F);
    const Table ids(hashes);
    const Table rows(TensorView(hashes.data(), {1, tokens}));
    for (const Function& function : std::initializer_list<Function>{
             [&](Arg, Arg, Arg p, Arg j) { return ids[p] == ids[j]; },
             [&](Arg, Arg, Arg p, Arg j) { return !(ids[j] != ids[p]) && j <= p; },
             [&](Arg b, Arg, Arg p, Arg j) { return rows(b, p) == rows(b, j) || j == p - 1; },
             [&](Arg, Arg, Arg p, Arg j) { return Table(small)[p] == Table(wide)[j]; },
             [&](Arg, Arg, Arg p, Arg j) { return Table(reals)[p] == Table(reals)[j]; },
             [&](Arg, Arg, Arg p, Arg j) { return ids[abs(p)] + 1 == ids[j] + 1; },
             [&](Arg, Arg, Arg p, Arg j) { return ids[p] == ids[j] && ids[p] != ids[0]; }}) {
      EXPECT_LE(blocks_evaluated(function, tokens), 4 * blocks) << length << function.text();
    }
  }
}

TEST(EqualIds, AreMatchedOnceForAllHeads) {
  const auto pairs = shuffled_ids(64 * 64, 32);
  const Function paired = [&](Arg, Arg h, Arg p, Arg j) {
    return Table(pairs)[p] == Table(pairs)[j] && h >= 0;
  };
  const Index one = blocks_evaluated(paired, 64 * 64);
  EXPECT_EQ(blocks_evaluated(paired, 64 * 64, mask::all_diagonals, 5), one + 4 * 64);
}

TEST(EqualIds, GiveTheDefinitionsAnswers) {
  constexpr Index tokens = 650;
  std::vector<std::int64_t> entries = shuffled_ids(4 * tokens, 23);
  for (std::int64_t& id : entries) id = id % 90 * (Index{1} << 33);  // Some recur.
  std::vector<float> reals = shuffled_ids(tokens, 20, 1.0F);
  reals[5] = 0.0F;
  reals[tokens - 1] = -0.0F;
  reals[70] = reals[500] = std::nanf("");
  const Table flat(entries);
  const Table ids(TensorView(entries.data(), {2, 2, tokens}));
  const auto check = [&](const Function& function, Index batch = 1, Index heads = 1) {
    expect_exact_on(mask::all_diagonals, function, {{-7, tokens - 20}, tokens}, batch, heads);
  };
  check([&](Arg b, Arg h, Arg p, Arg j) { return ids(b, h, p) == ids(b, h, j); }, 2, 2);
  check([&](Arg, Arg h, Arg p, Arg j) { return flat[j] != flat[p + 40 * h]; }, 1, 2);
  check([&](Arg, Arg, Arg p, Arg j) { return Table(reals)[p] == Table(reals)[j]; });
  check([&](Arg, Arg, Arg p, Arg j) {
    return (flat[p] == flat[j]) != (flat[p + 1000] == flat[j + 1100]);
  });
  // Only the first of these drops its faults.
  check([&](Arg, Arg, Arg p, Arg j) { return j < 520 && flat[p * 2] == flat[j * 5]; });
  check([&](Arg, Arg, Arg p, Arg j) { return flat[where(p == 600, 9999, p)] == flat[j]; });
  expect_exact_on({-500, 1}, [&](Arg, Arg, Arg p, Arg j) { return flat[p] == flat[j]; },
                  {{1300, 1900}, 2000});
}

TEST(EqualIds, MatchInExactlyTheBlocksThatShareOne) {
  Random random(3);
  std::vector<std::int32_t> ids(1000);
  for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random.between(-9000, 9000));
  const Function function = [&](Arg, Arg, Arg p, Arg j) { return Table(ids)[p] == Table(ids)[j]; };
  const expr::Operands& sides = function.graph().result().operands;
  const Range positions{5, 400};
  const Range keys{448, 1000};
  const mask::Matches matches(function.graph(), sides[0], sides[1],
                              {{0, 1}, {0, 1}, positions, keys});
  for (Index p = positions.begin; p < positions.end; p += 64) {
    for (Index j = keys.begin; j < keys.end; j += 64) {
      for (const Index side : {64, 128}) {
        const Range rows = Range{p, p + side}.within(positions);
        const Range columns = Range{j, j + side}.within(keys);
        const auto end = ids.begin() + rows.end;
        const auto shared = std::find_first_of(
            ids.begin() + rows.begin, end, ids.begin() + columns.begin, ids.begin() + columns.end);
        EXPECT_EQ(matches.any_in(rows, columns), shared != end) << p << ", " << j;
      }
    }
  }
}

}  // namespace
}  // namespace rapt::test
