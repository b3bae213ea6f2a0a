#include "support/accuracy.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include "support/formula.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

constexpr int tight_seeds = 9;
constexpr double tight_limit = 2;
constexpr double loosest_weight_error = 1e-2;

double epsilon_of(DType dtype) {
  switch (dtype) {
    case DType::bf16: return 0x1p-7;
    case DType::f16: return 0x1p-10;
    case DType::f32: return 0x1p-23;
    default: return 0x1p-52;
  }
}

double least_normal_of(DType dtype) {
  return dtype == DType::f16 ? 0x1p-14 : dtype == DType::f64 ? 0x1p-1022 : 0x1p-126;
}

double largest_finite(const std::vector<double>& values) {
  double largest = 0;
  for (const double x : values) largest = std::max(largest, std::isfinite(x) ? std::abs(x) : 0);
  return largest;
}

bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

/// It is infinite unless NaN and the infinities match.
double distance(double a, double b) {
  if (is_same(a, b)) return 0;
  return std::isfinite(a - b) ? std::abs(a - b) : infinity;
}

double largest_distance(const std::vector<double>& a, const std::vector<double>& b) {
  if (a.size() != b.size()) return infinity;
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) largest = std::max(largest, distance(a[i], b[i]));
  return largest;
}

/// `plain_error` was measured in `precision`, or in float32 if that is float64.
Tolerance tolerance(std::string name, const TensorView& exact, DType precision, double plain_error,
                    double stable_term) {
  if (std::isinf(plain_error)) throw std::domain_error("the plain formula overflows on this call");
  if (precision == DType::f64) {
    // Nothing is wider, so the plain error is that of float32, scaled down. The reference then errs
    // as much as the result that it judges, which doubles the distance between them.
    plain_error *= 2 * epsilon_of(DType::f64) / epsilon_of(DType::f32);
    stable_term *= 2;
  }
  return {std::move(name), values_of(exact), precision, plain_error, stable_term};
}

}  // namespace

double Tolerance::error_of(const TensorView& actual) const {
  return largest_distance(values_of(actual), exact);
}

double Tolerance::plain_bound(DType stored_as) const {
  const auto rounding = [largest = largest_finite(exact)](DType dtype) {
    return epsilon_of(dtype) / 2 * std::max(largest, least_normal_of(dtype));
  };
  return 2 * plain_error + std::max(rounding(precision), rounding(stored_as));
}

AssertionResult Tolerance::admits(const TensorView& actual) const {
  const std::vector<double> values = values_of(actual);
  if (values.size() != exact.size()) return AssertionFailure() << name << " has the wrong size";
  const double bound = plain_bound(actual.dtype) + stable_term;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double allowed = !is_zero.empty() && is_zero[i] ? 0 : bound;
    if (distance(values[i], exact[i]) <= allowed) continue;
    return AssertionFailure() << name << "[" << i << "] is " << values[i] << "; expected "
                              << exact[i] << " within " << allowed;
  }
  return AssertionSuccess();
}

Expectation::Expectation(const Call& call) {
  Factory make;
  const Result exact = run(make, widened(make, call), "reference");
  // The plain formula is measured against itself, so a fault in it or the reference widens nothing.
  const Evaluation wide = evaluate(call, DType::f64);
  const Evaluation single = evaluate(call, DType::f32);
  const Evaluation plain = size_of(call.q.dtype) == 2 ? evaluate(call, call.q.dtype) : single;

  const double weight_error =
      epsilon_of(call.sum_type()) * (1 + wide.product_size + wide.added_size);
  if (weight_error > loosest_weight_error) throw std::domain_error("these scores are too large");

  out_ = tolerance("out", exact.out, call.q.dtype, largest_distance(plain.out, wide.out),
                   weight_error * largest_finite(wide.out_magnitude));
  for (const double magnitude : wide.out_magnitude) out_.is_zero.push_back(magnitude == 0);
  lse_ = tolerance("lse", exact.lse, call.sum_type(), largest_distance(single.lse, wide.lse),
                   weight_error * (1 + std::log1p(call.key_tokens())));
}

AssertionResult Expectation::admits(const Result& result) const {
  const AssertionResult of_out = out_.admits(result.out);
  return of_out ? lse_.admits(result.lse) : of_out;
}

AssertionResult is_accurate_everywhere(Factory& make, const Call& call) {
  const Expectation expected(call);
  for (const std::string& backend : backends_for(call)) {
    const Result result = outputs_for(make, call, Strides::tangled);
    run_into(result, call, backend);
    if (AssertionResult verdict = expected.admits(result); !verdict) {
      return verdict << " on " << backend;
    }
    if (!make.gaps_are_untouched(result.out) || !make.gaps_are_untouched(result.lse)) {
      return AssertionFailure() << backend << " wrote between the elements of an output";
    }
  }
  return AssertionSuccess();
}

AssertionResult is_tight(const std::function<Call(Factory&)>& draw,
                         const std::function<Result(Factory&, const Call&)>& compute) {
  std::array<double, tight_seeds> ratios{};
  for (int seed = 0; seed < tight_seeds; ++seed) {
    Factory make(seed);
    const Call call = draw(make);
    const Expectation expected(call);
    const TensorView out = compute(make, call).out;
    ratios.at(seed) = expected.out().error_of(out) / expected.out().plain_bound(out.dtype);
  }
  std::sort(ratios.begin(), ratios.end());
  const double median = ratios[tight_seeds / 2];
  return AssertionResult(median < tight_limit)
         << "the median error is " << median << " times the plain bound";
}

AssertionResult same_bits(const TensorView& actual, const TensorView& expected) {
  const std::vector<std::byte> got = bytes_of(actual);
  const std::vector<std::byte> wanted = bytes_of(expected);
  if (actual.dtype != expected.dtype || got.size() != wanted.size()) {
    return AssertionFailure() << "the types or the sizes differ";
  }
  const auto differs = std::mismatch(got.begin(), got.end(), wanted.begin()).first;
  if (differs == got.end()) return AssertionSuccess();
  const auto i = (differs - got.begin()) / size_of(actual.dtype);
  return AssertionFailure() << "element " << i << " is " << values_of(actual)[i] << ", not "
                            << values_of(expected)[i];
}

AssertionResult same_bits(const Result& actual, const Result& expected) {
  AssertionResult of_out = same_bits(actual.out, expected.out);
  return of_out ? same_bits(actual.lse, expected.lse) << " in lse" : of_out << " in out";
}

AssertionResult is_all(const TensorView& actual, double value) {
  if (actual.empty()) return AssertionFailure() << "the array is empty";
  if (is_untouched(actual)) return AssertionFailure() << "the array was never written";
  const std::vector<double> values = values_of(actual);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (is_same(values[i], value)) continue;
    return AssertionFailure() << "element " << i << " is " << values[i] << ", not " << value;
  }
  return AssertionSuccess();
}

}  // namespace rapt::test
