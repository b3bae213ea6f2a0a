// What the examples share: an array that owns its numbers, and a way to check and report results.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <rapt/rapt.hpp>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

/// Rapt owns no arrays: it takes views of whatever its caller has.
struct Array {
  rapt::Dims shape;
  std::vector<float> values;

  explicit Array(const rapt::Dims& sizes)
      : shape(sizes),
        values(std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies())) {}

  rapt::TensorView view() const { return {values.data(), shape}; }
  rapt::MutableTensorView mutable_view() { return {values.data(), shape}; }
};

inline Array random_array(const rapt::Dims& shape, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Array array(shape);
  for (float& value : array.values) value = normal(generator);
  return array;
}

/// NaN if either holds one.
inline double largest_difference(std::span<const float> a, std::span<const float> b) {
  double largest = 0;
  for (std::size_t at = 0; at < a.size(); ++at) {
    const double difference = std::abs(a[at] - b[at]);
    if (difference > largest || std::isnan(difference)) largest = difference;
  }
  return largest;
}

inline void expect_small(const std::string& what, double error, double bound) {
  std::cout << what << ": off by " << error << '\n';
  if (std::isnan(error) || error > bound) throw std::runtime_error(what + " is wrong");
}

/// Rapt reports bad arguments by a rapt::Error, whose message names the one at fault.
inline int run(void (*example)()) {
  try {
    example();
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
