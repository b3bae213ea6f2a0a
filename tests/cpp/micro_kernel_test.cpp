// Each micro-kernel alone, on each instruction set that this machine has.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <tuple>

#include "base/float_mode.hpp"
#include "support/accuracy.hpp"
#include "support/call.hpp"
#include "support/factory.hpp"
#include "support/formats.hpp"
#include "support/micro_kernels.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

std::vector<const MicroKernels*> runnable_sets() {
  std::vector<const MicroKernels*> sets = {&generic::micro_kernels, &generic64::micro_kernels};
  for ([[maybe_unused]] const std::string& backend : cpu_backends()) {
#if defined(__x86_64__)
    if (backend == "cpu-avx2") {
      sets.insert(sets.end(), {&avx2::micro_kernels, &avx2_64::micro_kernels});
    }
    if (backend == "cpu-avx512") {
      sets.insert(sets.end(), {&avx512::micro_kernels, &avx512_64::micro_kernels});
    }
#elif defined(__aarch64__)
    if (backend == "cpu-neon") sets.push_back(&neon::micro_kernels);
#endif
  }
  return sets;
}

class MicroKernel : public testing::TestWithParam<const MicroKernels*> {
 protected:
  using Lanes = std::array<double, 16>;

  double rounded(double x) const { return isa.is_single ? static_cast<float>(x) : x; }

  /// Each call uses the next lane, in the mode that kernels run in.
  template <class Function>
  double apply(const Function& function, double x) {
    const FloatMode mode(Subnormals::flush);
    Lanes numbers{};
    lane_ = (lane_ + 1) % isa.lanes;
    numbers.at(lane_) = x;
    function(numbers.data());
    return numbers.at(lane_);
  }

  double estimate(expr::Op op, double x, double exponent = 0) {
    Lanes exponents{};
    exponents.fill(exponent);
    return apply([&](double* numbers) { isa.estimate(op, numbers, exponents.data()); }, x);
  }

  /// Whether `got` is within `units` of `exact`, or else is what float32 makes of it.
  bool is_near(double got, double exact, double units, double slack = 0) const {
    if (std::isnan(exact)) return std::isnan(got);
    return got == rounded(exact) || std::abs(got - exact) <= slack + 0x1p-125 ||
           relative_error(got, exact) <= units;
  }

  /// In units of the type's epsilon.
  double relative_error(double got, long double exact) const {
    return static_cast<double>(std::abs(got / exact - 1)) / (isa.is_single ? 0x1p-23 : 0x1p-52);
  }

  const MicroKernels& isa = *GetParam();
  Factory make;

 private:
  int lane_ = 0;
};
INSTANTIATE_TEST_SUITE_P(, MicroKernel, testing::ValuesIn(runnable_sets()),
                         [](const auto& set) { return set.param->name; });

constexpr int samples = 40'000;

// Rounding x · log2(e) costs up to |x| units, as much as the rounding of the score itself has.
TEST_P(MicroKernel, ExpIsWithinTwoUnitsPlusTheSizeOfItsArgument) {
  const double lowest = isa.is_single ? -87 : -708;
  for (int i = 0; i < samples; ++i) {
    const double x = rounded(make.random().fraction() * make.random().pick({lowest, -2.0, -1e-3}));
    ASSERT_LE(relative_error(apply(isa.exp, x), std::exp(static_cast<long double>(x))), 2 - x) << x;
  }
}

TEST_P(MicroKernel, ExpIsExactAtItsEnds) {
  EXPECT_EQ(apply(isa.exp, 0.0), 1);
  EXPECT_EQ(apply(isa.exp, -0.0), 1);
  EXPECT_EQ(apply(isa.exp, -infinity), 0);
  EXPECT_TRUE(std::isnan(apply(isa.exp, not_a_number)));
  const double first_zero = isa.is_single ? -88 : -709;
  for (int step = 0; step < 8'000; ++step) {
    const double x = first_zero * std::pow(1.01, step);
    ASSERT_EQ(apply(isa.exp, x), 0) << x;
  }
}

TEST_P(MicroKernel, TanhIsWithinFourUnitsNearZeroToo) {
  for (int i = 0; i < samples; ++i) {
    const double size = make.random().pick({20.0, 1.0, 1.0, 1e-3, 1e-10, 1e-25});
    const double x = rounded(size * make.random().normal());
    ASSERT_LE(relative_error(apply(isa.tanh, x), std::tanh(static_cast<long double>(x))), 4) << x;
  }
}

TEST_P(MicroKernel, TanhIsExactAtItsEnds) {
  EXPECT_EQ(apply(isa.tanh, 0), 0);
  EXPECT_TRUE(std::isnan(apply(isa.tanh, not_a_number)));
  for (const double x : {30.0, 1e3, 1e10, 3e38, infinity}) {
    EXPECT_EQ(apply(isa.tanh, x), 1) << x;
    EXPECT_EQ(apply(isa.tanh, -x), -1) << x;
  }
}

constexpr auto corners = std::to_array<double>(
    {0, -0.0, 1, -1, 0.5, -2, 3, 88.5, 127.9, -1e30, 3e38, infinity, -infinity, not_a_number});

TEST_P(MicroKernel, ElementaryFunctionsAreWithinFourUnitsEverywhere) {
  using expr::Op;
  if (!isa.is_single) return;  // Float64 kernels call the standard library.
  const std::tuple<Op, double (*)(double), double> functions[] = {
      {Op::exp, std::exp, 0},
      {Op::exp2, std::exp2, 0},
      {Op::expm1, std::expm1, 0},
      {Op::log, std::log, 0},
      {Op::log2, std::log2, 0},
      {Op::log1p, std::log1p, 0},
      {Op::erf, std::erf, 0},
      {Op::atan, std::atan, 0},
      {Op::sin, std::sin, 1e-10},
      {Op::cos, std::cos, 1e-10},
      {Op::sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, 0}};
  std::vector<double> points(corners.begin(), corners.end());
  for (int i = 0; i < samples / 10; ++i) {
    const double size = make.random().pick({1e20, 1e4, 60.0, 5.0, 1.0, 1.0, 1e-3, 1e-20});
    points.push_back(make.random().pick({0.0, 0.0, 1.0}) + size * make.random().normal());
  }
  for (const auto& [op, exact, slack] : functions) {
    for (const double point : points) {
      const double x = rounded(point);
      ASSERT_TRUE(is_near(estimate(op, x), exact(x), 4, slack))
          << "operation " << static_cast<int>(op) << " gives " << estimate(op, x) << " at " << x;
    }
  }
}

TEST_P(MicroKernel, PowerLosesAUnitForEachOctaveOfItsResult) {
  if (!isa.is_single) return;
  const auto check = [&](double x, double y) {
    const double exact = std::pow(x, y);
    const double octaves = std::min(std::abs(std::log2(std::abs(exact))), 32.0);
    const double got = estimate(expr::Op::power, x, y);
    EXPECT_TRUE(is_near(got, exact, 4 + 1.5 * octaves)) << x << " ^ " << y << " gives " << got;
  };
  for (const double x : corners) {
    for (const double y : corners) check(rounded(x), rounded(y));
  }
  for (int i = 0; i < samples / 10; ++i) {
    const double y = 4 * make.random().normal();
    check(rounded(3 * make.random().normal()), i % 2 == 0 ? std::round(y) : rounded(y));
  }
}

/// float16's subnormals are normal floats, so they survive the kernels' mode. bfloat16's do not.
Subnormals mode_for(DType dtype) {
  return dtype == DType::f16 ? Subnormals::flush : Subnormals::keep;
}

TEST_P(MicroKernel, LoadsEverySixteenBitValue) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    EXPECT_TRUE(decodes_every_value(dtype, [&](std::uint16_t bits) {
      const FloatMode mode(mode_for(dtype));
      const int lane = bits % isa.lanes;
      std::array<std::uint16_t, 16> row{};
      row.at(lane) = bits;
      Lanes numbers{};
      isa.load({std::as_bytes(std::span(row)).data(), dtype, 0, 0, 2}, isa.lanes, numbers.data());
      return numbers.at(lane);
    })) << name_of(dtype);
  }
}

TEST_P(MicroKernel, StoresSixteenBitValuesRoundedToNearestEven) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    int lane = 0;
    EXPECT_TRUE(rounds_to_nearest_even(dtype, [&](float x) {
      lane = (lane + 1) % isa.lanes;
      Lanes numbers{};
      numbers[lane] = x;
      std::array<std::uint16_t, 16> row{};
      const FloatMode mode(mode_for(dtype));
      isa.store({reinterpret_cast<std::byte*>(row.data()), dtype, 0, 0, 2}, isa.lanes,
                numbers.data());
      return row[lane];
    })) << name_of(dtype);
  }
}

TEST_P(MicroKernel, MovesPartOfAVectorAndNothingBesideIt) {
  for (int trial = 0; trial < 400; ++trial) {
    const DType dtype = make.random().pick({DType::f16, DType::bf16, DType::f32, DType::f64});
    const int count = trial % isa.lanes + 1;
    const TensorView from =
        make.array(dtype, {count}, [](const Dims& at) { return at[0] + 1; }, Strides::tangled);
    Lanes numbers{};
    numbers.fill(not_a_number);
    isa.load(
        {static_cast<const std::byte*>(from.data), dtype, 0, 0, from.strides[0] * size_of(dtype)},
        count, numbers.data());
    for (int i = 0; i < isa.lanes; ++i) ASSERT_EQ(numbers.at(i), i < count ? i + 1 : 0);

    const MutableTensorView to = make.poisoned(dtype, {count}, Strides::tangled);
    isa.store({static_cast<std::byte*>(to.data), dtype, 0, 0, to.strides[0] * size_of(dtype)},
              count, numbers.data());
    ASSERT_TRUE(same_bits(to, from));
    ASSERT_TRUE(make.gaps_are_untouched(to));
  }
}

TEST_P(MicroKernel, TransposesASquare) {
  const int lanes = isa.lanes;
  std::vector<double> square(static_cast<std::size_t>(lanes) * lanes);
  std::iota(square.begin(), square.end(), 0);
  isa.transpose(square.data());
  for (int i = 0; i < lanes * lanes; ++i) ASSERT_EQ(square[i], i % lanes * lanes + i / lanes);
}

TEST_P(MicroKernel, FindsAnyNonzeroByteInAnyPlace) {
  const Pages pages(64);
  auto* const bytes = reinterpret_cast<unsigned char*>(pages.bytes().data());
  for (const int others : {0x00, 0x01, 0x80, 0xff}) {
    for (int place = 0; place < 64; ++place) {
      const std::uint64_t bit = std::uint64_t{1} << place;
      std::fill_n(bytes, 64, others);
      for (int value = 0; value < 256; ++value) {
        bytes[place] = static_cast<unsigned char>(value);
        ASSERT_EQ(isa.nonzero_bytes(bytes), (others != 0 ? ~bit : 0) | (value != 0 ? bit : 0));
      }
    }
  }
}

}  // namespace
}  // namespace rapt::test
