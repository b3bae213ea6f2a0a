// BlockMask as a value: its size, its picture, its errors and its saved form.
#include "rapt/block_mask.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "mask/build.hpp"
#include "mask/hash.hpp"
#include "mask/lookup.hpp"
#include "mask/saved_form.hpp"
#include "mask/survey.hpp"
#include "support/fixtures.hpp"
#include "support/pages.hpp"
#include "support/random.hpp"
#include "support/saved_mask.hpp"

namespace rapt::test {
namespace {

using E = const Expr&;
using Bytes = std::vector<std::byte>;

Function causal() {
  return [](E, E, E p, E j) { return j <= p; };
}

Bytes copy_of(std::span<const std::byte> bytes) { return {bytes.begin(), bytes.end()}; }

Bytes version_1() { return copy_of(std::as_bytes(std::span(saved_mask_version_1))); }

void set_word(std::span<std::byte> bytes, std::size_t offset, std::uint64_t word) {
  std::memcpy(bytes.subspan(offset).data(), &word, sizeof word);
}

TEST(BlockMask, DrawsAPicture) {
  const BlockMask window([](E, E h, E p, E j) { return j <= p && p - j < 200 + 800 * h; }, 250, 300,
                         {.heads = 2});
  EXPECT_EQ(window.picture(0, 0, 5),
            "░░· · · · \n"
            "██░░· · · \n"
            "████░░· · \n"
            "░░████░░· ");
  EXPECT_EQ(window.picture(0, 1, 3), "░░· · \n██░░· ");
  EXPECT_EQ(BlockMask(causal(), 2, 3).picture(), "██· · \n████· ");
  EXPECT_TRUE(throws<ArgumentError>("2 heads", [&] { window.picture(0, 2); }));
  EXPECT_TRUE(throws<ArgumentError>("cells is 0", [&] { window.picture(0, 0, 0); }));
}

TEST(BlockMask, MayBeEmpty) {
  for (const BlockMask& empty : {BlockMask(causal(), 0, 100), BlockMask(causal(), 100, 0)}) {
    EXPECT_EQ(BlockMask::load(empty.bytes()).kv_len(), empty.kv_len());
    EXPECT_TRUE(empty.blocks(16, 16).empty());
    EXPECT_EQ(empty.picture(), "");
  }
}

TEST(BlockMask, SizeFollowsTheEdgesAndNotTheArea) {
  const Index tokens = Index{1} << 20;
  const BlockMask window([](E, E, E p, E j) { return j <= p && p - j < 1000; }, tokens, tokens,
                         {.batch = 64, .heads = 64});
  EXPECT_LT(window.bytes().size(), 2U * tokens);
  EXPECT_EQ(mask::scratch_bytes(*window.grid()), 0U);
  const mask::Rows last{63, {0, 64}, {tokens - 64, tokens}};
  EXPECT_EQ(mask::count_keys(*window.grid(), last, {0, tokens}), 17 * 64);
}

TEST(BlockMask, AlternatingPatternsStayWithinTheBound) {
  const Function dilated = [](E, E, E p, E j) { return (p - j) % 3 == 0; };
  const mask::Extent extent{{0, 1 << 14}, 1 << 14};
  const mask::Layout layout(0, 1, 1, {&extent, 1});
  const mask::OwnedLines lines = mask::survey(dilated.graph(), layout, 1 << 14);
  EXPECT_EQ(lines.patterns.size(), 3U);
  EXPECT_LT(std::span(lines.runs).size_bytes(), 1U << 15);

  // The saved form evaluates the blocks that it does not store.
  const BlockMask loaded = BlockMask::load(mask::save(dilated, layout, lines.view()));
  const Pages scratch(mask::scratch_bytes(*loaded.grid()));
  mask::Word word = 0;
  mask::read_rows(*loaded.grid(), 0, 0, {15000, 15001}, 0, &word, scratch.bytes().data());
  EXPECT_EQ(word, 0x9249249249249249);
}

TEST(BlockMask, HoldsACopyOfItsTablesWithoutExpandingThem) {
  std::vector<std::int16_t> limits{9, 3, 9, 1};
  const Table table(TensorView(limits.data() + 3, {Index{1} << 40, 2}, {0, -2}));
  const BlockMask blocks([&](E, E, E p, E j) { return j < table(j * 1000, p); }, 2, 4);
  std::ranges::fill(limits, 0);
  EXPECT_LT(blocks.bytes().size(), 1024U);
  EXPECT_EQ(BlockMask(blocks.function(), 2, 4).picture(), "██· · · \n██████· ");
  EXPECT_EQ(copy_of(BlockMask(blocks.function(), 2, 4).bytes()), copy_of(blocks.bytes()));
}

TEST(BlockMask, RefusesBadArguments) {
  const auto refuses = [](std::string_view words, FunctionRef<void()> body) {
    return throws<ArgumentError>(words, body);
  };
  const Function by_head = [](E b, E h, E p, E j) { return j <= p + b + h; };
  const Index huge = Index{1} << 62;
  EXPECT_TRUE(refuses("q_len is -1", [] { BlockMask(causal(), -1, 4); }));
  EXPECT_TRUE(refuses("heads is -2", [] { BlockMask(causal(), 4, 4, {.heads = -2}); }));
  EXPECT_TRUE(refuses("keys", [&] { BlockMask(causal(), 4, huge); }));
  EXPECT_TRUE(refuses("too large", [] { BlockMask(causal(), Index{1} << 34, Index{1} << 34); }));
  EXPECT_TRUE(refuses("too large", [&] { BlockMask(by_head, 4, 4, {huge >> 8, huge >> 8}); }));
  EXPECT_TRUE(refuses("at least 1", [] { BlockMask(causal(), 4, 4).blocks(0, 4); }));
  EXPECT_TRUE(refuses("larger blocks", [] { BlockMask(causal(), 1 << 17, 1 << 17).blocks(1, 1); }));
  EXPECT_TRUE(throws<ArgumentTypeError>(
      "int64", [] { BlockMask([](E, E, E p, E j) { return p - j; }, 4, 4); }));
  EXPECT_TRUE(throws<ArgumentTypeError>(
      "score", [] { BlockMask([](E score, E, E, E, E) { return score > 0; }, 4, 4); }));
}

TEST(BlockMask, SaysWhatItDoesNotCover) {
  const BlockMask blocks([](E b, E, E p, E j) { return j <= p + b; }, 100, 120, {.batch = 2});
  const auto check = [&](Index batch, const std::vector<mask::Extent>& extents) {
    return [&, batch] { mask::check_covers(*blocks.grid(), batch, 99, extents); };
  };
  EXPECT_NO_THROW(check(2, {{{99, 100}, 120}})());
  EXPECT_NO_THROW(check(2, {{{0, 100}, 7}, {}})());
  EXPECT_TRUE(
      throws<ArgumentError>("batch of 2, but the call has a batch of 3", check(3, {{{0, 1}, 1}})));
  EXPECT_TRUE(
      throws<ArgumentError>("positions [0, 100) and keys [0, 120), but the call has positions [20, "
                            "120) and keys [0, 120)",
                            check(1, {{{20, 120}, 120}})));
  EXPECT_TRUE(throws<ArgumentError>("sequence 1 has positions [0, 5) and keys [0, 121)",
                                    check(2, {{{0, 5}, 5}, {{0, 5}, 121}})));
  EXPECT_TRUE(throws<ArgumentError>("q_start=0", check(1, {{{-1, 5}, 5}})));
}

TEST(SavedMask, Version1KeepsItsMeaning) {
  const Bytes bytes = version_1();
  const BlockMask loaded = BlockMask::load(bytes);
  ASSERT_EQ((Dims{loaded.batch(), loaded.heads(), loaded.q_len(), loaded.kv_len()}),
            (Dims{2, 3, 130, 140}));
  std::vector<BlockKind> expected;
  for (int plane = 0; plane < 6; ++plane) {
    for (int pair = 0; pair < 130 * 140; ++pair) {
      const bool is_seen = saved_mask_sees(plane / 3, pair / 140, pair % 140);
      expected.push_back(is_seen ? BlockKind::full : BlockKind::hidden);
    }
  }
  EXPECT_TRUE(loaded.blocks(1, 1) == expected);
  EXPECT_TRUE(BlockMask::view(bytes).blocks(1, 1) == expected);
  EXPECT_TRUE(BlockMask(loaded.function(), 130, 140, {2, 3}).blocks(1, 1) == expected);
  const Range around = mask::positions_around(*loaded.grid(), {1, {0, 3}, {0, 130}}, {128, 140});
  EXPECT_EQ((Dims{around.begin, around.end}), (Dims{128, 130}));
}

TEST(SavedMask, AViewUsesTheBytesInPlaceAndALoadCopiesThem) {
  Bytes bytes = version_1();
  EXPECT_EQ(BlockMask::view(bytes).bytes().data(), bytes.data());
  bytes.insert(bytes.begin(), std::byte{});
  const std::span<const std::byte> shifted = std::span(bytes).subspan(1);
  EXPECT_TRUE(throws<ArgumentError>("aligned to 8", [&] { BlockMask::view(shifted); }));
  EXPECT_EQ(copy_of(BlockMask::load(shifted).bytes()), version_1());
}

TEST(SavedMask, ANewerVersionIsRefused) {
  Bytes bytes = version_1();
  set_word(bytes, 8, 2);
  EXPECT_TRUE(throws<ArgumentError>("version 2", [&] { BlockMask::load(bytes); }));
  EXPECT_TRUE(throws<ArgumentError>("Upgrade Rapt", [&] { BlockMask::view(bytes); }));
}

TEST(SavedMask, EveryTruncationIsRefused) {
  const Bytes intact = version_1();
  for (std::size_t n = 0; n < intact.size(); ++n) {
    const Bytes bytes = copy_of(std::span(intact).first(n));
    ASSERT_TRUE(throws<ArgumentError>("saved block mask", [&] { BlockMask::load(bytes); })) << n;
    ASSERT_TRUE(throws<ArgumentError>("saved block mask", [&] { BlockMask::view(bytes); })) << n;
  }
}

TEST(SavedMask, EveryDamagedByteIsRefused) {
  Bytes bytes = version_1();
  for (std::size_t n = 0; n < bytes.size(); ++n) {
    for (const std::byte change : {static_cast<std::byte>(1 << (n % 8)), std::byte{0xff}}) {
      bytes[n] ^= change;
      ASSERT_TRUE(throws<ArgumentError>("saved block mask", [&] { BlockMask::load(bytes); })) << n;
      if (n < saved_mask_description_bytes) {
        ASSERT_TRUE(throws<ArgumentError>("saved block mask", [&] { BlockMask::view(bytes); }))
            << n;
      }
      bytes[n] ^= change;
    }
  }
}

/// Asks a mask all that a kernel would, and holds the answers to what kernels rely on.
void exercise(const mask::Grid& grid, Random& random) {
  const mask::Layout& layout = grid.layout();
  if (layout.batch() == 0 || layout.heads() == 0) return;
  const auto [positions, keys] = layout.plane(0, 0).extent;
  const Pages scratch(mask::scratch_bytes(grid));
  for (int trial = 0; trial < 12 && !positions.empty(); ++trial) {
    const Index first = random.between(0, positions.end - 1);
    const Index key = random.between(0, keys);
    const mask::Rows rows{
        random.between(0, layout.batch() - 1), {0, 1}, Range{first, first + 64}.within(positions)};
    ASSERT_GT(mask::stretch_from(grid, rows, key).end, key);
    ASSERT_LE(mask::count_keys(grid, rows, {key, key + 100}), 100);
    const Range around = mask::positions_around(grid, rows, {key, key + 100});
    ASSERT_TRUE(around.begin >= first && around.end <= rows.positions.end);
    mask::Pattern words{};
    mask::read_rows(grid, rows.batch, 0, rows.positions, key, words.data(), scratch.bytes().data());
  }
}

TEST(SavedMask, DamageThatAViewDoesNotNoticeCausesNoStrayAccess) {
  const Bytes intact = version_1();
  int accepted = 0;
  for (int seed = 0; seed < 600; ++seed) {
    Random random(seed);
    const Pages pages(intact.size(), seed % 2 == 0 ? Edge::front : Edge::back);
    const std::span<std::byte> bytes = pages.bytes();
    std::ranges::copy(intact, bytes.begin());
    for (int n = random.pick({1, 1, 4}); n > 0; --n) {
      const Index place = random.between(4, std::ssize(bytes) / random.pick({8, 16, 64}) - 1);
      set_word(bytes, 8 * place,
               random.pick<Index>({0, 1, 2, 3, 7, -1, Index{1} << 32, random.between(0, 1 << 30)}));
    }
    // With a matching checksum, a changed description reaches the checks behind it.
    set_word(bytes, 16, mask::hash(bytes.first(saved_mask_description_bytes).subspan(24)));
    try {
      ASSERT_NO_FATAL_FAILURE(exercise(*BlockMask::view(bytes).grid(), random)) << seed;
      ++accepted;
    } catch (const Error& refusal) {
      EXPECT_STRNE(refusal.what(), "");
    }
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace rapt::test
