#include "support/accuracy.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <stdexcept>

#include "support/formula.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

constexpr int tight_seeds = 9;
constexpr double tight_limit = 2;
constexpr double loosest_weight_error = 1e-2;

double least_normal_of(DType dtype) {
  return dtype == DType::f16 ? 0x1p-14 : dtype == DType::f64 ? 0x1p-1022 : 0x1p-126;
}

bool is_same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

/// It is infinite unless NaN and the infinities match.
double distance(double a, double b) {
  if (is_same(a, b)) return 0;
  return std::isfinite(a - b) ? std::abs(a - b) : infinity;
}

/// `plain_term` was measured in `precision`, or in float32 if that is float64.
Tolerance tolerance(std::string name, const TensorView& exact, DType precision, double plain_term,
                    double stable_term, const std::vector<double>& magnitudes = {}) {
  if (std::isinf(plain_term)) throw std::domain_error("the plain formula overflows on this call");
  if (precision == DType::f64) {
    // Nothing is wider, so the plain error is that of float32, scaled down. The reference then errs
    // as much as the result that it judges, which doubles the distance between them.
    plain_term *= 2 * epsilon_of(DType::f64) / epsilon_of(DType::f32);
    stable_term *= 2;
  }
  Tolerance result{std::move(name), values_of(exact), precision, plain_term, stable_term};
  for (const double magnitude : magnitudes) result.is_zero.push_back(magnitude == 0);
  return result;
}

/// What the rounding of the saved out adds to a gradient's error, as a share of its magnitude.
double saved_error_of(const Call& call) {
  const DType saved = call.out_type.value_or(call.q.dtype);
  return size_of(saved) < size_of(call.sum_type()) ? epsilon_of(saved) / 4 : 0;
}

AssertionResult is_accurate_backward(Factory& make, const Call& call, const Gradients& asked,
                                     const Expectation& expected, const std::string& backend) {
  const Gradients gradients = differentiate(make, call, asked, backend);
  for (const Wanted& wanted : wanted_of(call, gradients)) {
    if (!wanted.gradient || make.gaps_are_untouched(*wanted.gradient)) continue;
    return AssertionFailure() << "the gaps of " << wanted.name << " were written";
  }
  return expected.admits_gradients(gradients);
}

AssertionResult has_small_median(std::array<double, tight_seeds> ratios) {
  std::sort(ratios.begin(), ratios.end());
  const double median = ratios[tight_seeds / 2];
  return AssertionResult(median < tight_limit)
         << "the median error is " << median << " times the plain bound";
}

}  // namespace

double epsilon_of(DType dtype) {
  switch (dtype) {
    case DType::bf16: return 0x1p-7;
    case DType::f16: return 0x1p-10;
    case DType::f32: return 0x1p-23;
    default: return 0x1p-52;
  }
}

double largest_finite(const std::vector<double>& values) {
  double largest = 0;
  for (const double x : values) largest = std::max(largest, std::isfinite(x) ? std::abs(x) : 0);
  return largest;
}

double largest_distance(const std::vector<double>& a, const std::vector<double>& b) {
  if (a.size() != b.size()) return infinity;
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) largest = std::max(largest, distance(a[i], b[i]));
  return largest;
}

double Tolerance::error_of(const TensorView& actual) const {
  return largest_distance(values_of(actual), exact);
}

double Tolerance::plain_bound(DType stored_as) const {
  const auto rounding = [largest = largest_finite(exact)](DType dtype) {
    return epsilon_of(dtype) / 2 * std::max(largest, least_normal_of(dtype));
  };
  return plain_term + std::max(rounding(precision), rounding(stored_as));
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

Expectation::Expectation(const Call& call, const std::optional<Gradients>& asked) : call_(call) {
  Factory make;
  const Call wide_call = widened(make, call);
  const Result exact = run(make, wide_call, "reference");
  // The plain formula is measured against itself, so a fault in it or the reference widens nothing.
  const Evaluation wide = evaluate(call, DType::f64, asked);
  const Evaluation single = evaluate(call, DType::f32, asked);
  const Evaluation plain =
      size_of(call.q.dtype) == 2 ? evaluate(call, call.q.dtype, asked) : single;

  const double weight_error =
      epsilon_of(call.sum_type()) * (1 + wide.product_size + wide.added_size);
  if (weight_error > loosest_weight_error) throw std::domain_error("these scores are too large");

  out_ = tolerance("out", exact.out, call.q.dtype, 2 * largest_distance(plain.out, wide.out),
                   weight_error * largest_finite(wide.out_magnitude), wide.out_magnitude);
  lse_ = tolerance("lse", exact.lse, call.sum_type(), 2 * largest_distance(single.lse, wide.lse),
                   weight_error * (1 + std::log1p(call.key_tokens())));
  if (!asked) return;

  const std::vector<Wanted> all = wanted_of(
      call, differentiate(make, wide_call, renewed(make, *asked, DType::f64), "reference"));
  gradients_.resize(all.size());
  for (std::size_t n = 0; n < all.size(); ++n) {
    const auto& [name, input, gradient] = all[n];
    if (!gradient) continue;
    const auto& [values, magnitude] = wide.derivatives[n];
    const double own_size = name == "dsinks" ? largest_finite(values_of(input)) : 0;
    double share =
        4 * (weight_error + epsilon_of(call.sum_type()) * own_size) + saved_error_of(call);
    if (name.starts_with("dtable") && call.sum_type() == DType::f64 && input.dtype != DType::f64) {
      share += epsilon_of(DType::f32);
    }
    gradients_[n] = tolerance(name, *gradient, call.q.dtype,
                              3 * largest_distance(plain.derivatives[n].values, values),
                              share * largest_finite(magnitude), magnitude);
  }
}

AssertionResult Expectation::admits_gradients(const Gradients& gradients) const {
  std::size_t n = 0;
  for (const Wanted& wanted : wanted_of(call_, gradients)) {
    const Tolerance& bound = gradient(n++);
    if (!wanted.gradient) continue;
    if (AssertionResult verdict = bound.admits(*wanted.gradient); !verdict) return verdict;
  }
  return AssertionSuccess();
}

AssertionResult Expectation::admits(const Result& result) const {
  const AssertionResult of_out = out_.admits(result.out);
  return of_out ? lse_.admits(result.lse) : of_out;
}

AssertionResult is_accurate_everywhere(Factory& make, const Call& call,
                                       const std::optional<Gradients>& asked) {
  const Expectation expected(call, asked);
  for (const std::string& backend : backends_for(call)) {
    // The expectation has just run the reference's slow backward pass, with any strides.
    if (asked && backend == "reference") continue;
    const Result result = outputs_for(make, call, Strides::tangled);
    run_into(result, call, backend);
    if (AssertionResult verdict = expected.admits(result); !verdict) {
      return verdict << " on " << backend;
    }
    if (!make.gaps_are_untouched(result.out) || !make.gaps_are_untouched(result.lse)) {
      return AssertionFailure() << backend << " wrote between the elements of an output";
    }
    if (!asked) continue;
    AssertionResult verdict = is_accurate_backward(make, call, *asked, expected, backend);
    if (!verdict) return verdict << " on " << backend;
  }
  return AssertionSuccess();
}

AssertionResult reference_matches_formula(Factory& make, const Call& call,
                                          const std::optional<Gradients>& asked) {
  const Call wide = widened(make, call);
  const Evaluation plain = evaluate(wide, DType::f64, asked);
  const Expectation expected(wide, asked);
  const auto array_of = [&](const std::vector<double>& values) {
    return make.of(DType::f64, {std::ssize(values)}, values);
  };
  AssertionResult verdict = expected.admits({array_of(plain.out), array_of(plain.lse)});
  for (std::size_t n = 0; verdict && asked && n < plain.derivatives.size(); ++n) {
    if (!wanted_of(call, *asked)[n].gradient) continue;
    verdict = expected.gradient(n).admits(array_of(plain.derivatives[n].values));
  }
  return verdict;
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
  return has_small_median(ratios);
}

AssertionResult has_tight_gradients(
    const std::function<Call(Factory&)>& draw,
    const std::function<Gradients(Factory&, const Call&, const Gradients&)>& compute) {
  std::map<std::string, std::array<double, tight_seeds>> ratios;
  for (int seed = 0; seed < tight_seeds; ++seed) {
    Factory make(seed);
    const Call call = draw(make);
    const Gradients asked = all_gradients(make, call);
    const Expectation expected(call, asked);
    std::size_t n = 0;
    for (const Wanted& wanted : wanted_of(call, compute(make, call, asked))) {
      const Tolerance& bound = expected.gradient(n++);
      const TensorView got = present(wanted.gradient);
      ratios[wanted.name].at(seed) = bound.error_of(got) / bound.plain_bound(got.dtype);
    }
  }
  for (const auto& [name, of_one] : ratios) {
    if (AssertionResult verdict = has_small_median(of_one); !verdict)
      return verdict << " in " << name;
  }
  return AssertionSuccess();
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

AssertionResult same_bits(const Call& call, const Gradients& actual, const Gradients& expected) {
  const std::vector<Wanted> others = wanted_of(call, expected);
  std::size_t n = 0;
  for (const Wanted& wanted : wanted_of(call, actual)) {
    const Wanted& other = others[n++];
    if (!wanted.gradient) continue;
    AssertionResult verdict = same_bits(*wanted.gradient, present(other.gradient));
    if (!verdict) return verdict << " in " << wanted.name;
  }
  return AssertionSuccess();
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
