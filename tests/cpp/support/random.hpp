#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numbers>
#include <utility>
#include <vector>

#include "core/sequence.hpp"

namespace rapt::test {

/// Seeded draws. Unlike those of <random>, they are the same with every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  /// From 0 up to, but not including, 1. The generator is SplitMix64.
  double fraction() {
    std::uint64_t x = state_ += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return static_cast<double>((x ^ x >> 31) >> 11) * 0x1p-53;
  }

  bool chance(double probability) { return fraction() < probability; }

  /// Both ends are included.
  Index between(Index low, Index high) {
    return low + static_cast<Index>(fraction() * static_cast<double>(high - low + 1));
  }

  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - fraction()));
    return radius * std::cos(2 * std::numbers::pi * fraction());
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  /// The numbers from 0 up to `count`, in any order.
  std::vector<Index> permutation(Index count) {
    std::vector<Index> order;
    for (Index i = 0; i < count; ++i) {
      order.push_back(i);
      std::swap(order[i], order[between(0, i)]);
    }
    return order;
  }

 private:
  std::uint64_t state_;
};

}  // namespace rapt::test
