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
//
// A gradient's plain bound has three times the plain formula's error, and its stable term is
// 4 · eps · (1 + N) · M. The backward pass reads the stored out, so if that has fewer bits than the
// sums, a quarter of its eps times M is added. A sink's gradient is proportional to its weight,
// however small, so there the sink's size enters N in full. The terms of a table's gradient have
// the type that its entries are computed in, as in PyTorch, so in a float64 call the gradient of a
// narrower table has float32's eps times M added.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/call.hpp"

namespace rapt::test {

double epsilon_of(DType dtype);

double largest_finite(const std::vector<double>& values);

/// It is infinite unless the sizes, NaN and the infinities match.
double largest_distance(const std::vector<double>& a, const std::vector<double>& b);

/// What one array should hold, and the terms of its bound.
struct Tolerance {
  std::string name;
  std::vector<double> exact;
  DType precision = DType::f32;
  double plain_term = 0;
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
  explicit Expectation(const Call& call, const std::optional<Gradients>& asked = {});

  const Tolerance& out() const { return out_; }
  /// In the order of wanted_of.
  const Tolerance& gradient(std::size_t n) const { return gradients_.at(n); }

  /// The stable bound.
  testing::AssertionResult admits(const Result& result) const;
  testing::AssertionResult admits_gradients(const Gradients& gradients) const;

 private:
  Call call_;
  Tolerance out_;
  Tolerance lse_;
  std::vector<Tolerance> gradients_;
};

/// The stable bound, on every back end that takes the call, of its results and of any gradients.
testing::AssertionResult is_accurate_everywhere(Factory& make, const Call& call,
                                                const std::optional<Gradients>& asked = {});

/// The same bound between the reference and the plain formula, both in float64.
testing::AssertionResult reference_matches_formula(Factory& make, const Call& call,
                                                   const std::optional<Gradients>& asked = {});

/// The tight check of `compute`, on the calls that `draw` makes.
testing::AssertionResult is_tight(const std::function<Call(Factory&)>& draw,
                                  const std::function<Result(Factory&, const Call&)>& compute);

/// The same for the gradients of q, k and v.
testing::AssertionResult has_tight_gradients(
    const std::function<Call(Factory&)>& draw,
    const std::function<Gradients(Factory&, const Call&, const Gradients& asked)>& compute);

testing::AssertionResult same_bits(const TensorView& actual, const TensorView& expected);
testing::AssertionResult same_bits(const Result& actual, const Result& expected);
testing::AssertionResult same_bits(const Call& call, const Gradients& actual,
                                   const Gradients& expected);

/// Whether every element is exactly `value`. Any NaN equals any other.
testing::AssertionResult is_all(const TensorView& actual, double value);

}  // namespace rapt::test
