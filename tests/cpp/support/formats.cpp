#include "support/formats.hpp"

#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "support/views.hpp"

namespace rapt::test {
namespace {

constexpr int sign_bit = 0x8000;

class Format {
 public:
  explicit Format(DType dtype)
      : steps_(dtype == DType::f16 ? 1024 : 128), bias_(dtype == DType::f16 ? 15 : 127) {}
  Format(int steps, int bias) : steps_(steps), bias_(bias) {}

  int infinite_pattern() const { return (2 * bias_ + 1) * steps_; }

  /// The value of a positive pattern, as if the exponents never ran out.
  double unbounded(int pattern) const {
    const int exponent = pattern / steps_;
    const double fraction = static_cast<double>(pattern % steps_) / steps_;
    return exponent == 0 ? std::ldexp(fraction, 1 - bias_)
                         : std::ldexp(1 + fraction, exponent - bias_);
  }

  double value(int pattern) const {
    const int positive = pattern % sign_bit;
    if (positive > infinite_pattern()) return not_a_number;
    const double size = positive == infinite_pattern() ? infinity : unbounded(positive);
    return pattern >= sign_bit ? -size : size;
  }

 private:
  int steps_;  ///< Values from one power of two to the next.
  int bias_;
};

struct Rounding {
  float from;
  int to;
};

std::vector<Rounding> positive_roundings(const Format& format) {
  using Limits = std::numeric_limits<float>;
  std::vector<Rounding> all = {{Limits::denorm_min(), 0},
                               {Limits::max(), format.infinite_pattern()},
                               {Limits::infinity(), format.infinite_pattern()}};
  for (int low = 0; low < format.infinite_pattern(); ++low) {
    const auto tie = static_cast<float>((format.unbounded(low) + format.unbounded(low + 1)) / 2);
    all.push_back({static_cast<float>(format.unbounded(low)), low});
    all.push_back({std::nextafter(tie, 0.0F), low});
    all.push_back({tie, low + low % 2});
    all.push_back({std::nextafter(tie, Limits::infinity()), low + 1});
  }
  return all;
}

}  // namespace

double float8_value(int pattern) {
  if (pattern % 128 == 127) return not_a_number;
  const double size = Format(8, 7).unbounded(pattern % 128);
  return pattern >= 128 ? -size : size;
}

testing::AssertionResult decodes_every_value(DType dtype,
                                             const std::function<double(std::uint16_t)>& decode) {
  const Format format(dtype);
  for (int pattern = 0; pattern < 2 * sign_bit; ++pattern) {
    const double got = decode(static_cast<std::uint16_t>(pattern));
    const double wanted = format.value(pattern);
    if (std::isnan(wanted) && std::isnan(got)) continue;
    if (got == wanted && std::signbit(got) == std::signbit(wanted)) continue;
    return testing::AssertionFailure() << pattern << " gives " << got << ", not " << wanted;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult rounds_to_nearest_even(DType dtype,
                                                const std::function<std::uint16_t(float)>& encode) {
  const Format format(dtype);
  for (const auto [from, to] : positive_roundings(format)) {
    if (encode(from) == to && encode(-from) == to + sign_bit) continue;
    return testing::AssertionFailure() << "±" << from << " gives " << encode(from) << " and "
                                       << encode(-from) << ", not ±" << to;
  }
  // Truncation would turn the first into infinity, and a carry the others into zero.
  for (const std::uint32_t bits : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    if (std::isnan(format.value(encode(std::bit_cast<float>(bits))))) continue;
    return testing::AssertionFailure() << "the NaN " << bits << " became a number";
  }
  return testing::AssertionSuccess();
}

}  // namespace rapt::test
