// The one rule for how far a result may lie from the reference.
//
// The plain bound is twice the largest error of the plain formula, run in the type of q, plus one
// rounding of the largest entry. Alone it fails correct kernels, since the plain formula is often
// lucky. So every result is held to the stable bound,
//
//     plain bound + eps · (1 + N) · M,
//
// and float32 kernels also to the tight check: on unit-normal inputs with 16 keys or more, the
// median over 9 seeds of error / plain bound stays under 2.
//
// eps is that of the type of sums. N is the size of a score, whose rounding moves its weight. M is
// the largest entry of the result computed on absolute values: P|V| for out, and 1 + log(Lk + 1)
// for lse.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "support/call.hpp"

namespace rapt::test {

/// What one array should hold, and the terms of its bound.
struct Tolerance {
  std::string name;
  std::vector<double> exact;
  DType precision = DType::f32;
  double plain_error = 0;
  double stable_term = 0;
  std::vector<bool> is_zero{};  ///< The entries to which nothing is added, and which are exact.

  double error_of(const TensorView& actual) const;
  double plain_bound(DType stored_as) const;
  testing::AssertionResult admits(const TensorView& actual) const;
};

/// The reference's answer to a call, worked out once to judge any number of results.
class Expectation {
 public:
  /// Throws if the scores are so large that the bound would admit almost anything.
  explicit Expectation(const Call& call);

  const Tolerance& out() const { return out_; }

  /// The stable bound.
  testing::AssertionResult admits(const Result& result) const;

 private:
  Tolerance out_;
  Tolerance lse_;
};

/// The stable bound, on every back end that takes the call.
testing::AssertionResult is_accurate_everywhere(Factory& make, const Call& call);

/// The tight check of `compute`, on the calls that `draw` makes.
testing::AssertionResult is_tight(const std::function<Call(Factory&)>& draw,
                                  const std::function<Result(Factory&, const Call&)>& compute);

testing::AssertionResult same_bits(const TensorView& actual, const TensorView& expected);
testing::AssertionResult same_bits(const Result& actual, const Result& expected);

/// Whether every element is exactly `value`. Any NaN equals any other.
testing::AssertionResult is_all(const TensorView& actual, double value);

}  // namespace rapt::test
