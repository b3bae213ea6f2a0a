// What each fuzzer supplies, and what it reads its input with.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/random.hpp"

namespace rapt::test {

using Bytes = std::vector<std::byte>;

/// Hands out an input's bytes as choices. Past the end they are 0, the plainest choice.
class Choices {
 public:
  explicit Choices(std::span<const std::byte> bytes) : rest_(bytes) {}

  std::span<const std::byte> rest() const { return rest_; }

  int byte() {
    if (rest_.empty()) return 0;
    const int first = std::to_integer<int>(rest_.front());
    rest_ = rest_.subspan(1);
    return first;
  }

  /// `count` is at most 256.
  int below(Index count) { return byte() % static_cast<int>(count); }
  bool one_in(int count) { return below(count) == count - 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  /// Small, or near a power of two of either sign.
  Index integer() {
    const int kind = byte();
    const Index small = byte();
    if (kind < 128) return small - 32;
    const std::uint64_t power = std::uint64_t{1} << (kind % 64);
    return static_cast<Index>((kind < 192 ? power : -power) + (small % 5 - 2));
  }

  double real() {
    using Limits = std::numeric_limits<double>;
    if (!one_in(4)) return (byte() - 64) / 32.0;
    const double sign = pick({1.0, -1.0});
    return sign * pick({0.0, Limits::infinity(), Limits::quiet_NaN(), Limits::max(), 3e38, 4e38,
                        1e30, 0x1p63, 0x1p31, 65504.0, 89.0, 1e-30, 1e-40, Limits::denorm_min()});
  }

 private:
  std::span<const std::byte> rest_;
};

/// Ends the process if `holds` is false, so that libFuzzer keeps the input.
void require(bool holds, std::string_view promise);

/// One of the back ends whose kernels are instrumented.
std::string kernels_from(Choices& choices);

/// Each byte is 0 by the chance `plain`.
Bytes random_bytes(Random& random, Index count, double plain = 0);

// Each fuzzer defines these two.
void try_input(Choices choices);
Bytes seed_input(Random& random);

}  // namespace rapt::test
