// A layout that is wrong in the same way in a kernel and in the emulator would pass every other
// test.
#include <bit>
#include <utility>

#include "base/element.hpp"
#include "harness/cute_layouts.hpp"
#include "harness/subjects.hpp"
#include "support/random.hpp"

namespace rapt::test {
namespace {

constexpr std::size_t lanes = 32;

/// How many of the 128 results are wrong, if operands are dealt to the lanes by these layouts.
int wrong_products(const MultiplyLayouts& layouts, bool is_bfloat16) {
  // Small integers, so that every sum is exact.
  Random random(1);
  const auto draw = [&](std::size_t count) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = static_cast<float>(random.between(-100, 100));
    return numbers;
  };
  const std::vector<float> a = draw(256);
  const std::vector<float> b = draw(128);
  const std::vector<float> c = draw(128);

  std::vector<std::uint32_t> words(10 * lanes);
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    auto* half = reinterpret_cast<std::byte*>(&words[10 * lane]);
    const auto put = [&](float number) {
      write_float(std::exchange(half, half + 2), is_bfloat16 ? DType::bf16 : DType::f16, number);
    };
    for (const int element : layouts.a[lane]) put(a[element]);
    for (const int element : layouts.b[lane]) put(b[element]);
    for (std::size_t n = 0; n < 4; ++n) {
      words[10 * lane + 6 + n] = std::bit_cast<std::uint32_t>(c[layouts.c[lane][n]]);
    }
  }
  words = run_small("multiply", {}, words, is_bfloat16 ? 1 : 0);

  int wrong = 0;
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    for (std::size_t n = 0; n < 4; ++n) {
      const int element = layouts.c[lane][n];
      float sum = c[element];
      for (int k = 0; k < 16; ++k) sum += a[element % 16 + 16 * k] * b[element / 16 + 8 * k];
      if (std::bit_cast<float>(words[10 * lane + 6 + n]) != sum) ++wrong;
    }
  }
  return wrong;
}

/// How many of the 256 elements do not arrive where these layouts say.
int wrong_loads(const LoadLayouts& layouts, bool transposed) {
  const std::vector<std::uint32_t> words =
      run_small("load_four", {1, lanes, 512}, std::vector<std::uint32_t>(128), transposed ? 1 : 0);
  int wrong = 0;
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    for (std::size_t n = 0; n < 8; ++n) {
      const std::uint32_t source = words[4 * lane + n / 2] >> (n % 2 * 16) & 0xffff;
      if (layouts.given.at(source / 8).at(source % 8) != layouts.received[lane].at(n)) ++wrong;
    }
  }
  return wrong;
}

void swap_words(Holdings& holdings, std::size_t first, std::size_t second) {
  for (std::vector<int>& held : holdings) {
    std::swap(held[2 * first], held[2 * second]);
    std::swap(held[2 * first + 1], held[2 * second + 1]);
  }
}

TEST(Layouts, OfProductsMatchCutlass) {
  for (const bool is_bfloat16 : {false, true}) {
    EXPECT_EQ(wrong_products(cute_multiply_layouts(is_bfloat16), is_bfloat16), 0);
  }
}

TEST(Layouts, OfLoadsMatchCutlass) {
  for (const bool transposed : {false, true}) {
    EXPECT_EQ(wrong_loads(cute_load_layouts(transposed), transposed), 0);
  }
}

TEST(Layouts, ThatAreWrongAreNoticed) {
  for (const auto operand : {&MultiplyLayouts::a, &MultiplyLayouts::b, &MultiplyLayouts::c}) {
    MultiplyLayouts planted = cute_multiply_layouts(true);
    swap_words(planted.*operand, 0, 1);
    EXPECT_GT(wrong_products(planted, true), 120);
  }
  LoadLayouts planted = cute_load_layouts(false);
  swap_words(planted.received, 1, 2);
  EXPECT_EQ(wrong_loads(planted, false), 128);
  EXPECT_EQ(wrong_loads(cute_load_layouts(true), false), 256 - 32);  // All but the diagonals.
}

}  // namespace
}  // namespace rapt::test
