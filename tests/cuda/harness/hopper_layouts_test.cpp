// Hopper's descriptors, swizzles and fragments, against CUTLASS's.
#include <bit>
#include <utility>

#include "base/element.hpp"
#include "harness/cute_layouts.hpp"
#include "harness/hopper_subjects.hpp"
#include "support/random.hpp"

namespace rapt::test {
namespace {

/// On a host, CuTe prints that it cannot form a shared address.
SharedLayout shared_layout(Major major) {
  testing::internal::CaptureStdout();
  SharedLayout layout = cute_shared_layout(major);
  testing::internal::GetCapturedStdout();
  return layout;
}

/// How many results are wrong, if a and b are the first 64 and `columns` lines of such a matrix.
int wrong_wide_products(const SharedLayout& shared, subject::Form form, int columns, DType type) {
  constexpr int address_of_a = 1024 + subject::image_bytes / 2;
  constexpr int address_of_b = 1024;
  const MultiplyLayouts held = cute_warpgroup_layouts();
  Random random(1);
  const auto draw = [&](std::size_t count) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = static_cast<float>(random.between(-100, 100));
    return numbers;
  };
  const std::vector<float> a = draw(1024);
  const std::vector<float> b = draw(2048);
  const std::vector<float> c = draw(8192);

  std::vector<std::uint32_t> words(subject::image_bytes / 4 + 128 * subject::words_per_thread);
  auto* image = reinterpret_cast<std::byte*>(words.data());
  for (int k = 0; k < 16; ++k) {
    for (int line = 0; line < 128; ++line) {
      const int place = shared.places[line][described_step + k];
      write_float(image + (address_of_b - 1024 + place), type, b[line + 128 * k]);
      if (line < 64) write_float(image + (address_of_a - 1024 + place), type, a[line + 64 * k]);
    }
  }
  const auto own = [&](std::size_t thread) {
    return &words[subject::image_bytes / 4 + thread * subject::words_per_thread];
  };
  for (std::size_t thread = 0; thread < 128; ++thread) {
    auto* half = reinterpret_cast<std::byte*>(own(thread));
    for (const int element : held.a[thread]) {
      write_float(std::exchange(half, half + 2), type, a[element]);
    }
    for (int n = 0; n < 64; ++n)
      own(thread)[4 + n] = std::bit_cast<std::uint32_t>(c[held.c[thread][n]]);
  }
  OnHopper gpu;
  gpu.run("multiply_wide", {1, 128, subject::image_bytes},
          subject::Wide{gpu(words), shared.descriptor + address_of_a / 16,
                        shared.descriptor + address_of_b / 16, form, columns, type == DType::bf16});

  int wrong = 0;
  for (std::size_t thread = 0; thread < 128; ++thread) {
    for (int n = 0; n < columns / 2; ++n) {
      const int element = held.c[thread][n];
      float sum = c[element];
      for (int k = 0; k < 16; ++k) sum += a[element % 64 + 64 * k] * b[element / 64 + 128 * k];
      if (std::bit_cast<float>(own(thread)[4 + n]) != sum) ++wrong;
    }
  }
  return wrong;
}

TEST(HopperLayouts, OfProductsMatchCutlass) {
  using subject::Form;
  for (const auto& [major, form] : {std::pair{Major::k, Form::from_shared},
                                    {Major::mn_in_slabs, Form::transposed},
                                    {Major::mn_in_slabs, Form::from_registers},
                                    {Major::mn_interleaved, Form::transposed}}) {
    EXPECT_EQ(wrong_wide_products(shared_layout(major), form, 64, DType::f16), 0);
    EXPECT_EQ(wrong_wide_products(shared_layout(major), form, 128, DType::bf16), 0);
  }
}

TEST(HopperLayouts, ThatAreWrongAreNoticed) {
  SharedLayout planted = shared_layout(Major::mn_in_slabs);
  planted.descriptor = shared_layout(Major::k).descriptor;
  EXPECT_GT(wrong_wide_products(planted, subject::Form::from_shared, 128, DType::bf16), 8000);
}

TEST(HopperLayouts, OfBoxesMatchCutlass) {
  // The heads lie further apart than the tokens, and a box has more of each than the array has.
  constexpr int channels = 100;
  constexpr int heads = 3;
  constexpr int tokens = 10;
  constexpr int row = 104;
  std::vector<std::uint16_t> numbers(std::size_t{2} * heads * tokens * row);
  for (std::size_t n = 0; n < numbers.size(); ++n) numbers[n] = n + 1;
  const SharedLayout shared = shared_layout(Major::k);

  for (const auto& [channel, head, token, entry] :
       {std::array{0, 0, 0, 0}, {64, 1, 3, 1}, {-8, -1, -2, 1}, {0, 0, -64, 0}, {0, 0, 0, 2}}) {
    OnHopper gpu;
    const MapRequest map{gpu(numbers),
                         {channels, heads, tokens, 2},
                         {2ULL * tokens * row, 2ULL * row, 2ULL * heads * tokens * row},
                         {64, 4, 16, 1}};
    std::vector<std::uint16_t> got(4096, 0xffff);
    gpu.run("load_one_box", {1, 32, 8200},
            subject::Box{{},
                         map.encode(),
                         reinterpret_cast<std::uint32_t*>(gpu(got)),
                         {channel, head, token, entry}});
    std::vector<std::uint16_t> expected(4096);
    for (int n = 0; n < 4096; ++n) {
      const int c = channel + n % 64;
      const int h = head + n / 64 % 4;
      const int t = token + n / 256;
      if (c < 0 || c >= channels || h < 0 || h >= heads || t < 0 || t >= tokens || entry > 1)
        continue;
      expected[shared.places[n / 64][n % 64] / 2] =
          numbers[((entry * heads + h) * tokens + t) * row + c];
    }
    EXPECT_EQ(got, expected) << channel << ' ' << head << ' ' << token << ' ' << entry;
  }
}

TEST(HopperLayouts, OfStoresMatchCutlass) {
  std::vector<std::uint16_t> rows(256);
  OnHopper gpu;
  gpu.run("store_four", {1, 32, 512},
          subject::Small{reinterpret_cast<std::uint32_t*>(gpu(rows)), 16});
  const LoadLayouts layouts = cute_store_layouts();
  for (std::size_t n = 0; n < rows.size(); ++n) {
    ASSERT_EQ(layouts.given.at(rows[n] / 8).at(rows[n] % 8), layouts.received[n / 8][n % 8]) << n;
  }
}

}  // namespace
}  // namespace rapt::test
