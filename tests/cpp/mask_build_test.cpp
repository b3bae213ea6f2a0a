// Every answer that a block mask gives is the one that evaluating its function, pair by pair,
// gives.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "expr/evaluate.hpp"
#include "mask/build.hpp"
#include "mask/grid.hpp"
#include "mask/lookup.hpp"
#include "rapt/block_mask.hpp"
#include "support/allocations.hpp"
#include "support/fixtures.hpp"
#include "support/pages.hpp"
#include "support/random_function.hpp"

namespace rapt::test {
namespace {

using mask::Extent;
using mask::Grid;
using mask::Rows;
using mask::Visibility;
using mask::Word;

/// The pairs of a batch, with a function's answer for each.
class Truth {
 public:
  Truth(const Function& function, Index heads, const std::vector<Extent>& extents)
      : heads_(heads), extents_(extents) {
    std::vector<expr::Outcome> outcomes(function.graph().size());
    for (Index plane = 0; plane < batch() * heads && !faults_; ++plane) {
      const auto [positions, keys] = extents[plane / heads];
      std::vector<char>& seen = seen_.emplace_back();
      for (Index p = positions.begin; p < positions.end; ++p) {
        for (Index j = 0; j < keys; ++j) {
          const expr::Outcome outcome =
              expr::evaluate(function.graph(), {plane / heads, plane % heads, p, j}, outcomes);
          faults_ |= outcome.fault != expr::Outcome::sound;
          seen.push_back(static_cast<char>(outcome.value.integer));
        }
      }
    }
  }

  Index batch() const { return std::ssize(extents_); }
  Index heads() const { return heads_; }
  const Extent& extent(Index b) const { return extents_[b]; }
  bool faults() const { return faults_; }

  /// Of those keys that are covered.
  std::span<const char> row(Index b, Index h, Index p, Range keys) const {
    const Extent& covered = extents_[b];
    keys = keys.within({0, covered.keys});
    return std::span(seen_[b * heads_ + h])
        .subspan((p - covered.positions.begin) * covered.keys + keys.begin, keys.size());
  }

  Visibility visibility(const Rows& rows, Range keys) const {
    bool some = false;
    bool all = true;
    for (Index h = rows.heads.begin; h < rows.heads.end; ++h) {
      for (Index p = rows.positions.begin; p < rows.positions.end; ++p) {
        const std::span<const char> seen = row(rows.batch, h, p, keys);
        some = some || (!seen.empty() && std::memchr(seen.data(), 1, seen.size()) != nullptr);
        all = all && (seen.empty() || std::memchr(seen.data(), 0, seen.size()) == nullptr);
      }
    }
    return !some ? Visibility::hidden : all ? Visibility::full : Visibility::partial;
  }

  /// The whole blocks around `rows`.
  Rows widened(Rows rows) const {
    const Range all = extents_[rows.batch].positions;
    rows.positions = Range{all.begin + (rows.positions.begin - all.begin) / 64 * 64,
                           all.begin + (rows.positions.end - all.begin + 63) / 64 * 64}
                         .within(all);
    return rows;
  }

 private:
  Index heads_;
  std::vector<Extent> extents_;
  std::vector<std::vector<char>> seen_;
  bool faults_ = false;
};

Range part_of(Random& random, Range whole, Index longest) {
  const Index begin = random.between(whole.begin, whole.end - 1);
  return {begin, std::min(begin + random.between(1, longest), whole.end)};
}

void check_read_rows(const Grid& grid, const Truth& truth, Index b, Index h, Range positions,
                     Index key) {
  const Pages scratch(mask::scratch_bytes(grid));
  std::ranges::fill(scratch.bytes(), std::byte{0xa5});
  std::vector<Word> words(positions.size());
  const auto read = [&] {
    mask::read_rows(grid, b, h, positions, key, words.data(), scratch.bytes().data());
  };
  ASSERT_EQ(allocations_in(read), 0);
  for (Index p = positions.begin; p < positions.end; ++p) {
    Word expected = 0;
    int bit = 0;
    for (const char seen : truth.row(b, h, p, {key, key + 64}))
      expected |= static_cast<Word>(seen) << bit++;
    ASSERT_EQ(words[p - positions.begin], expected) << "position " << p << ", key " << key;
  }
}

void check_each_block(const Grid& grid, const Truth& truth, Index b, Index h) {
  const auto [positions, keys] = truth.extent(b);
  for (Index p = positions.begin; p < positions.end; p += 64) {
    const Rows rows{b, {h, h + 1}, Range{p, p + 64}.within(positions)};
    for (Index key = 0; key < keys; key += 64) {
      ASSERT_EQ(mask::stretch_from(grid, rows, key).visibility,
                truth.visibility(rows, {key, key + 64}))
          << "position " << p << ", key " << key;
      ASSERT_NO_FATAL_FAILURE(check_read_rows(grid, truth, b, h, rows.positions, key));
    }
  }
}

void check_lookups(const Grid& grid, const Truth& truth, const Rows& rows, Range keys) {
  const Index covered = truth.extent(rows.batch).keys;
  const mask::Stretch stretch = mask::stretch_from(grid, rows, keys.begin);
  ASSERT_GT(stretch.end, keys.begin);
  ASSERT_TRUE(stretch.visibility != Visibility::full || stretch.end <= covered);
  if (stretch.visibility != Visibility::partial) {
    ASSERT_EQ(stretch.visibility, truth.visibility(rows, {keys.begin, stretch.end}));
  }

  Index count = 0;
  std::optional<Range> around;
  for (Index key = keys.begin / 64 * 64; key < keys.end && keys.begin < covered; key += 64) {
    if (truth.visibility(truth.widened(rows), {key, key + 64}) == Visibility::hidden) continue;
    count += Range{key, key + 64}.within(keys.within({0, covered})).size();
    for (Index p = rows.positions.begin; p < rows.positions.end;) {
      const Rows block = truth.widened({rows.batch, rows.heads, {p, p + 1}});
      const Range part = block.positions.within(rows.positions);
      p = part.end;
      if (truth.visibility(block, {key, key + 64}) == Visibility::hidden) continue;
      const Range before = around.value_or(part);
      around = {std::min(before.begin, part.begin), std::max(before.end, part.end)};
    }
  }
  ASSERT_EQ(mask::count_keys(grid, rows, keys), count);
  const Range found = mask::positions_around(grid, rows, keys);
  ASSERT_EQ(found.size(), around.value_or(Range{}).size());
  ASSERT_EQ(found.begin, around.value_or(found).begin);
}

void check_grid(const Grid& grid, const Truth& truth, Random& random) {
  for (Index b = 0; b < truth.batch(); ++b) {
    const auto [positions, keys] = truth.extent(b);
    if (positions.empty()) continue;
    for (Index h = 0; h < truth.heads(); ++h) {
      ASSERT_NO_FATAL_FAILURE(check_each_block(grid, truth, b, h));
    }
    for (int trial = 0; trial < 6; ++trial) {
      const Rows rows{b, part_of(random, {0, truth.heads()}, 2),
                      part_of(random, positions, random.pick({8, 200, 4000}))};
      const Range some_keys = part_of(random, {0, keys + 10}, 200);
      ASSERT_NO_FATAL_FAILURE(check_lookups(grid, truth, rows, some_keys));
      ASSERT_NO_FATAL_FAILURE(check_read_rows(grid, truth, b, rows.heads.begin,
                                              part_of(random, positions, 64), some_keys.begin));
    }
  }
}

/// With room for every pattern, for two, and for none.
void check_function(const Function& function, Index heads, const std::vector<Extent>& extents,
                    Random& random) {
  SCOPED_TRACE(function.text());
  const Truth truth(function, heads, extents);
  for (const std::size_t cache_bytes : {mask::default_cache_bytes, 1024UL, 0UL}) {
    SCOPED_TRACE(cache_bytes);
    const auto build = [&] {
      return mask::build(function.graph(), truth.batch(), heads, extents, cache_bytes);
    };
    if (truth.faults()) {
      ASSERT_THROW(build(), Error);
    } else {
      ASSERT_NO_FATAL_FAILURE(check_grid(*build(), truth, random));
    }
  }
}

void check_function(const Function& function, const Extent& extent) {
  Random random(1);
  check_function(function, 1, {extent}, random);
}

TEST(MaskBuild, RandomFunctionsAgreeWithTheirDefinition) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const RandomFunction drawn = random_function(
        random, {.may_fault = random.chance(0.3), .length = 150, .depth = 2 + seed % 3});
    std::vector<Extent> extents(random.pick({1, 1, 2}));
    for (Extent& extent : extents) {
      const Index first = random.chance(0.6) ? 0 : random.between(-100, 100);
      extent = {{first, first + random.pick<Index>({1, 30, 64, 70, 128, 140})},
                random.pick<Index>({1, 40, 64, 100, 128, 150})};
    }
    ASSERT_NO_FATAL_FAILURE(
        check_function(drawn.function, random.pick({1, 1, 2}), extents, random));
  }
}

using E = const Expr&;

TEST(MaskBuild, FunctionsOfTheDistanceSlideAlongDiagonals) {
  const std::vector<std::int32_t> offsets{0, 1, 0, 0, 1, 1, 0};
  const Table table(offsets);
  for (const Function& function : std::initializer_list<Function>{
           [](E, E, E p, E j) { return j <= p && p - 130 < j; },
           [](E, E, E p, E j) { return (p - j) % 3 == 0 || abs(j - p) < 70; },
           [](E, E, E p, E j) { return 3 * cast(p, DType::i32) + 7 > j * 2 - -j; },
           [&](E, E, E p, E j) { return table[floor_div(p - j, 90)] == 1; }}) {
    EXPECT_TRUE(mask::Evaluator({function.graph(),
                                 {{0, 1}, {0, 1}, {-20, 310}, {0, 270}},
                                 nullptr,
                                 expr::Faults::tracked})
                    .slides())
        << function.text();
    check_function(function, {{-20, 310}, 270});
  }
}

TEST(MaskBuild, WrappingIntegersDoNotSlide) {
  const Index near_top = std::numeric_limits<Index>::max() - 100;
  check_function([=](E, E, E p, E j) { return p + near_top < j + near_top; }, {{0, 192}, 192});
  check_function([](E, E, E p, E j) { return cast(p, DType::i8) < j; }, {{0, 192}, 128});
  check_function([](E, E, E p, E j) { return p * (1 << 25) < j * (1 << 25) + p; }, {{0, 128}, 128});
}

TEST(MaskBuild, EveryKindOfOperationWorksPairByPair) {
  using Body = Expr (*)(E, E);
  for (const Body body : std::initializer_list<Body>{
           [](E x, E y) { return (x < 3) < (y < 2) || (x > 0) <= (x > y); },
           [](E x, E y) { return where(x == y, y > 1, detach(x > y) != (y < -2)); },
           [](E x, E y) { return where(x > y, x * y, minimum(x, ~y)) > cast(x < y, DType::i32); },
           [](E x, E y) { return ((x << y) ^ (x >> y)) % 3 == (floor_div(x, y | 1) & 1); },
           [](E x, E y) { return -(x * 0.1 + y / 3) < cast(x != y, DType::f32) - 1; },
           [](E x, E y) { return where(x < 0, sqrt(pow(x, 2) + pow(y, 2)), exp2(x - y)) < 5; },
           [](E x, E y) { return cast(cast(x, DType::f64) / y, DType::u8) > pow(y, x % 3); }}) {
    // The second has an integer that needs 64 bits.
    for (const Index far : {Index{0}, Index{1} << 40}) {
      check_function([=](E, E, E p, E j) { return body(floor_div(p, 2) % 11 - 5, j % 13 - 6); },
                     {{far, far + 30}, 70});
    }
  }
}

TEST(MaskBuild, TablesAreReadInAnyLayoutAndType) {
  Random random(5);
  for (const DType dtype : {DType::boolean, DType::i8, DType::u16, DType::i32, DType::u32,
                            DType::i64, DType::bf16, DType::f32, DType::f64}) {
    std::vector<std::int64_t> memory;
    const Table table(random_table(random, dtype, {70, 130}, true, memory));
    check_function([&](E, E, E p, E j) { return table(p, j) > table(floor_div(-p, 4), j % 9); },
                   {{0, 70}, 130});
  }
}

TEST(MaskBuild, TallMasksAnswerByColumn) {
  const Function function = [](E, E h, E p, E j) { return (floor_div(p, 200) + h) % 7 == j / 64; };
  const Truth truth(function, 2, {{{-7, 1500}, 66}});
  const auto grid = mask::build(function.graph(), 1, 2, {&truth.extent(0), 1});
  for (const Range heads : {Range{0, 1}, Range{1, 2}, Range{0, 2}}) {
    for (const Range positions : {Range{-7, 1500}, Range{270, 1400}, Range{500, 1100}}) {
      check_lookups(*grid, truth, {0, heads, positions}, {0, 66});
      check_lookups(*grid, truth, {0, heads, positions}, {64, 100});
    }
  }
}

TEST(MaskBuild, BlockKindsAreExactAtAnySize) {
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const RandomFunction drawn = random_function(random, {.length = 100, .depth = 3});
    const Extent extent{{0, random.between(1, 90)}, random.between(1, 140)};
    const Truth truth(drawn.function, 2, {extent, extent});
    const BlockMask blocks(drawn.function, extent.positions.end, extent.keys, {2, 2});
    const auto queries = random.pick<Index>({1, 7, 64, 128});
    const auto keys = random.pick<Index>({3, 16, 50, 128});
    std::vector<BlockKind> expected;
    for (Index plane = 0; plane < 4; ++plane) {
      for (Index p = 0; p < extent.positions.end; p += queries) {
        const Rows rows{
            plane / 2, {plane % 2, plane % 2 + 1}, Range{p, p + queries}.within(extent.positions)};
        for (Index key = 0; key < extent.keys; key += keys) {
          expected.push_back(static_cast<BlockKind>(truth.visibility(rows, {key, key + keys})));
        }
      }
    }
    ASSERT_EQ(blocks.blocks(queries, keys), expected) << seed << ": " << drawn.function.text();
  }
}

TEST(MaskBuild, AFaultRaisesOnlyIfTheAnswerNeedsIt) {
  const std::vector<std::int32_t> lengths(100, 1);
  const Table table(lengths);
  EXPECT_TRUE(throws<IndexError>(
      "100", [&] { BlockMask([&](E, E, E, E j) { return table[j] >= 0; }, 8, 101); }));
  EXPECT_TRUE(throws<ArgumentError>("zero", [&] {
    BlockMask([](E, E, E p, E j) { return j % (p - 4000) < 9999; }, 5000, 5000);
  }));
  check_function([&](E, E, E p, E j) { return j < 100 && table[j] > p - 70; }, {{0, 80}, 200});
  check_function([&](E, E, E p, E j) { return where(p >= j, table[p - j - 100], 0) > 0; },
                 {{0, 130}, 130});

  // Only the second sequence has the row that is out of range, and only the first the keys.
  const Function function = [&](E, E, E p, E j) { return table[p + j] > 0; };
  EXPECT_NO_THROW(mask::build(function.graph(), 2, 1, {{{{0, 10}, 90}, {{0, 90}, 10}}}));
}

TEST(MaskBuild, AGridOutlivesItsFunctionAndTables) {
  const Extent extent{{0, 64}, 64};
  auto limits = std::make_unique<std::vector<std::int64_t>>(64);
  std::iota(limits->begin(), limits->end(), 0);
  std::optional<Function> function([&](E, E, E p, E j) { return j < Table(*limits)[p]; });
  const Truth truth(*function, 1, {extent});
  const auto grid = mask::build(function->graph(), 1, 1, {&extent, 1}, 0);
  std::ranges::fill(*limits, 0);
  function.reset();
  limits.reset();
  EXPECT_GT(mask::scratch_bytes(*grid), 0U);
  check_each_block(*grid, truth, 0, 0);
}

TEST(MaskBuild, OneQueryFarAlongCostsAFewRuns) {
  const Index far = Index{1} << 35;
  const Extent extent{{far, far + 1}, far + 1};
  const Function window = [](E, E, E p, E j) { return j <= p && p - j < 100; };
  const auto grid = mask::build(window.graph(), 1000, 1000, {&extent, 1});
  EXPECT_EQ(grid->layout().lines(), 1);
  const Rows rows{999, {0, 1000}, extent.positions};
  EXPECT_EQ(mask::stretch_from(*grid, rows, 0).end, far - 128);
  EXPECT_EQ(mask::count_keys(*grid, rows, {0, far + 1}), 129);
}

TEST(MaskBuild, SequencesOfOneExtentShareTheirBlocks) {
  const Function causal = [](E, E, E p, E j) { return j <= p; };
  const std::vector<Extent> extents{{{0, 70}, 70}, {}, {{-3, 5}, 5}, {{0, 70}, 70}, {{0, 9}, 0}};
  EXPECT_EQ(mask::build(causal.graph(), 5, 2, extents)->layout().lines(), 4 + 1 + 1);
  Random random(2);
  check_function(causal, 2, extents, random);
}

}  // namespace
}  // namespace rapt::test
