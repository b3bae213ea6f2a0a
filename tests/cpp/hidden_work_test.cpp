// Hidden tiles cost no multiplies. What only those tiles would need lies in inaccessible pages, so
// a kernel that works on one ends in a segmentation fault.
#include <gtest/gtest.h>

#include "cpu/kernels.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

constexpr Index tile = cpu::tile_keys;

RAPT_TEST_ON_EACH_BACKEND(HiddenTiles);

/// Forbids the K and V of the `hidden` tiles, out of five, and expects that nothing changes.
void expect_unread(const std::string& backend, const Options& options,
                   std::initializer_list<Index> hidden) {
  // A tile is then 64 KiB, which is whole pages on every system.
  constexpr int channels = 256;
  Factory make;
  Call call = plain_call(make, {.queries = 10, .keys = 5 * tile, .head = {channels, channels}});
  call.options = options;
  const Result expected = run(make, call, backend);
  const Gradients asked = all_gradients(make, call);
  const Gradients gradients = differentiate(make, call, asked, backend);
  for (const Index number : hidden) {
    for (const MutableTensorView& array : {call.k, call.v}) {
      const MutableTensorView keys = narrow(array, 0, {number * tile, (number + 1) * tile});
      forbid(keys.data, sizeof(float) * tile * channels);
    }
  }
  EXPECT_TRUE(same_bits(run(make, call, backend), expected));
  EXPECT_TRUE(same_bits(call, differentiate(make, call, asked, backend), gradients));
}

/// Parts of tiles 1 and 3.
double in_odd_tiles(const Dims& at) {
  const Index key = at[at.size() - 1];
  return key / tile % 2 == 1 && (key + at[0]) % 3 != 0 ? 1 : 0;
}

TEST_P(HiddenTiles, AreNotReadUnderCausal) {
  expect_unread(backend(), {.causal = true, .q_start = 2 * tile - 10}, {2, 3, 4});
}

TEST_P(HiddenTiles, AreNotReadOutsideAWindow) {
  expect_unread(backend(), {.window = {.left = 20, .right = 35}, .q_start = 2 * tile + 20},
                {0, 1, 4});
}

TEST_P(HiddenTiles, AreNotReadUnderAKeyMask) {
  const TensorView key_mask =
      make.array(DType::i64, {5 * tile}, [](const Dims& at) { return at[0] / tile % 2; });
  expect_unread(backend(), {.key_mask = key_mask}, {0, 2, 4});
}

TEST_P(HiddenTiles, AreNotReadUnderABoolMask) {
  expect_unread(backend(), {.mask = make.array(DType::boolean, {10, 5 * tile}, in_odd_tiles)},
                {0, 2, 4});
}

TEST_P(HiddenTiles, AreNotReadWhenOnlyTwoMasksTogetherHideThem) {
  const auto even = [](const Dims& at) { return at[0] % 2 == 0 ? 1 : 0; };
  const auto odd_or_last = [](const Dims& at) { return at[1] % 2 == 1 || at[1] >= 4 * tile; };
  expect_unread(backend(),
                {.key_mask = make.array(DType::boolean, {5 * tile}, even),
                 .mask = make.array(DType::boolean, {1, 5 * tile}, odd_or_last)},
                {0, 1, 2, 3});
}

Expr sees_odd_tiles(const Expr& /*b*/, const Expr& /*h*/, const Expr& p, const Expr& j) {
  return floor_div(j, tile) % 2 == 1 && (j + p) % 3 != 0;
}

TEST_P(HiddenTiles, AreNotReadUnderAMaskFunction) {
  expect_unread(backend(), {.mask = &sees_odd_tiles}, {0, 2, 4});
}

TEST_P(HiddenTiles, AreNotReadUnderABlockMaskWhoseBlocksOtherQueriesSee) {
  const auto mask = [](const Expr& b, const Expr& h, const Expr& p, const Expr& j) {
    return p >= 10 || sees_odd_tiles(b, h, p, j);
  };
  expect_unread(backend(), {.q_start = Index{0}, .mask = BlockMask(mask, tile, 5 * tile)},
                {0, 2, 4});
}

// When some rows see a tile its K and V are needed, but the other rows' biases are not: those are
// added to finished products.
TEST_P(HiddenTiles, AreSkippedByTheRowsThatDoNotSeeThem) {
  constexpr Index half = 192;  // Whole strips in every instruction set.
  Call call = plain_call(make, {.queries = 2 * half, .keys = 2 * tile, .head = {2, 2}});
  call.options.mask = make.array(DType::boolean, {2 * half, 2 * tile},
                                 [](const Dims& at) { return at[0] / half == at[1] / tile; });
  const Result expected = run(make, call, backend());

  // Each row of zeros has two pages, and its two tiles meet where the pages do.
  const auto page = static_cast<Index>(page_bytes());
  const Pages pages(2 * half * 2 * page);
  std::byte* const first = pages.bytes().data();
  for (Index i = 0; i < 2 * half; ++i) forbid(first + (2 * i + (i < half ? 1 : 0)) * page, page);
  call.options.bias = {TensorView(first + page - tile * sizeof(float), DType::f32,
                                  {2 * half, 2 * tile}, {2 * page / size_of(DType::f32), 1})};
  EXPECT_TRUE(same_bits(run(make, call, backend()), expected));
}

}  // namespace
}  // namespace rapt::test
