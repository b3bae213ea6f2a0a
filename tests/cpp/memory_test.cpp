// Single elements, and the tests for overlap.
#include "base/memory.hpp"

#include <gtest/gtest.h>

#include <array>
#include <bitset>

#include "base/text.hpp"
#include "support/formats.hpp"
#include "support/random.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

template <class Half>
class Halves : public testing::Test {};
using HalfTypes = testing::Types<Float16, BFloat16>;
TYPED_TEST_SUITE(Halves, HalfTypes);

TYPED_TEST(Halves, WidenExactly) {
  EXPECT_TRUE(decodes_every_value(dtype_of<TypeParam>(), [](std::uint16_t bits) {
    return static_cast<float>(TypeParam{bits});
  }));
}

TYPED_TEST(Halves, RoundToNearestEven) {
  EXPECT_TRUE(rounds_to_nearest_even(dtype_of<TypeParam>(),
                                     [](float x) { return TypeParam::from(x).bits; }));
}

/// Small arrays with any strides, all near the middle of one buffer.
class Overlap : public testing::Test {
 protected:
  static constexpr int buffer_bytes = 2048;
  using Footprint = std::bitset<buffer_bytes>;

  TensorView draw() {
    TensorView array;
    array.dtype = random_.pick({DType::boolean, DType::f16, DType::f32, DType::f64});
    array.data = &buffer_.at(buffer_bytes / 2 + random_.between(-8, 8) * size_of(array.dtype));
    for (Index rank = random_.between(0, 3); rank > 0; --rank) {
      array.shape.push_back(random_.chance(0.02) ? 0 : random_.between(1, 4));
      array.strides.push_back(random_.between(-12, 12));
    }
    return array;
  }

  Footprint footprint(const TensorView& array) const {
    Footprint bytes;
    const auto first = static_cast<const std::byte*>(array.data) - buffer_.data();
    for_each_index(array.shape, [&](const Dims& at) {
      for (int i = 0; i < size_of(array.dtype); ++i) bytes.set(first + offset_of(array, at) + i);
    });
    return bytes;
  }

  std::string words(const TensorView& array) const {
    const auto first = static_cast<const std::byte*>(array.data) - buffer_.data();
    return text(array.dtype, array.shape, " by ", array.strides, " at ", first);
  }

 private:
  Random random_{0};
  alignas(double) std::array<std::byte, buffer_bytes> buffer_{};
};

TEST_F(Overlap, OfTwoArraysIsThatOfTheirBytes) {
  int overlapping = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    const TensorView a = draw();
    const TensorView b = draw();
    const bool expected = (footprint(a) & footprint(b)).any();
    ASSERT_EQ(may_overlap(a, b), expected) << words(a) << " and " << words(b);
    overlapping += expected ? 1 : 0;
  }
  EXPECT_GT(overlapping, 2'000);
  EXPECT_LT(overlapping, 18'000);
}

TEST_F(Overlap, OfAnArrayWithItselfIsNeverMissed) {
  int cleared = 0;
  for (int trial = 0; trial < 10'000; ++trial) {
    const TensorView array = draw();
    if (may_overlap_itself(array)) continue;
    ++cleared;
    ASSERT_EQ(footprint(array).count(), bytes_of(array).size()) << words(array);
  }
  EXPECT_GT(cleared, 5'000);
}

TEST_F(Overlap, IsDecidedForLargeInterleavedArrays) {
  // Only addresses are compared, so the arrays may reach far beyond their memory.
  const std::array<float, 256> fused{};
  const auto part = [&](std::size_t first) {
    return TensorView(&fused.at(first), {64, 100'000, 32, 64}, {614'400'000, 6144, 192, 1});
  };
  EXPECT_FALSE(may_overlap(part(0), part(64)));
  EXPECT_FALSE(may_overlap(part(128), part(0)));
  EXPECT_TRUE(may_overlap(part(0), part(63)));
  EXPECT_TRUE(may_overlap(part(0), part(129)));
}

}  // namespace
}  // namespace rapt::test
