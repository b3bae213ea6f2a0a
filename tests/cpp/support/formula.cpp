#include "support/formula.hpp"

#include <algorithm>
#include <cmath>

#include "core/argument.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

template <class Real>
std::vector<Real> values_as(const TensorView& array) {
  const std::vector<double> values = values_of(array);
  return {values.begin(), values.end()};
}

template <class Real>
double largest_norm(const std::vector<Real>& values, Index channels) {
  double largest = 0;
  for (Index first = 0; first < std::ssize(values); first += channels) {
    double squares = 0;
    for (Index c = first; c < first + channels; ++c) squares += values[c] * values[c];
    largest = std::max(largest, squares);
  }
  return std::sqrt(largest);
}

/// Sums are in Real, and each step's result is rounded to `precision`.
template <class Real>
class Formula {
 public:
  Formula(const Call& call, DType precision)
      : call_(call),
        precision_(precision),
        scale_(call.options.scale.value_or(1 / std::sqrt(call.key_size()))),
        q_(values_as<Real>(call.q)),
        k_(values_as<Real>(call.k)),
        v_(values_as<Real>(call.v)) {}

  Evaluation evaluate() && {
    const Index rows = std::ssize(q_) / call_.key_size();
    result_.out.resize(rows * call_.value_size());
    result_.out_magnitude = result_.out;
    result_.lse.resize(rows, -infinity);
    result_.product_size =
        std::abs(scale_) * largest_norm(q_, call_.key_size()) * largest_norm(k_, call_.key_size());
    Index entry = 0;
    for (const Member& member : members_of(call_)) {
      for (Index h = 0; h < call_.heads(); ++h) {
        for (Index i = 0; i < member.queries.size(); ++i) attend({member, entry, h, i});
      }
      if (!call_.offsets) ++entry;
    }
    return std::move(result_);
  }

 private:
  struct Row {
    const Member& member;
    Index entry;  ///< The batch entry's number; 0 for packed sequences.
    Index h;
    Index i;
  };

  /// A visible key, or the sink.
  struct Term {
    const Real* value;  ///< Null for the sink.
    Real logit;
    double added_size;
  };

  Real round(Real x) const {
    if (precision_ == DType::f16) return static_cast<float>(Float16::from(static_cast<float>(x)));
    if (precision_ == DType::bf16) return static_cast<float>(BFloat16::from(static_cast<float>(x)));
    return x;
  }

  Index query_number(const Row& row) const {
    const Index token = row.entry * call_.query_tokens() + row.member.queries.begin + row.i;
    return token * call_.heads() + row.h;
  }

  Term term(const Row& row, Index j) const {
    const Options& options = call_.options;
    const Index token = row.entry * call_.key_tokens() + row.member.keys.begin + j;
    const Index key = token * call_.kv_heads() + row.h / (call_.heads() / call_.kv_heads());
    const Index channels = call_.key_size();
    const Real* q = &q_[query_number(row) * channels];
    Real product = 0;
    for (Index c = 0; c < channels; ++c) product += q[c] * k_[key * channels + c];

    Term term{&v_[key * call_.value_size()], round(round(product) * static_cast<Real>(scale_)), 0};
    if (options.softcap) {
      const auto cap = static_cast<Real>(*options.softcap);
      term.logit = round(cap * round(std::tanh(round(term.logit / cap))));
    }
    const auto add = [&](double x) {
      term.logit = round(term.logit + round(static_cast<Real>(x)));
      term.added_size += std::abs(x);
    };
    if (options.alibi) {
      const auto distance = static_cast<double>(std::abs(row.member.start + row.i - j));
      add(-get(*options.alibi, joined(row.member.entry, {row.h})) * distance);
    }
    for (const TensorView& bias : options.bias) {
      add(get(bias, joined(row.member.entry, {row.h, row.i, j})));
    }
    return term;
  }

  void attend(const Row& row) {
    std::vector<Term> terms;
    for (Index j = 0; j < row.member.keys.size(); ++j) {
      if (sees(call_, row.member, row.h, row.i, j)) terms.push_back(term(row, j));
    }
    if (call_.options.sinks) {
      const double sink = get(*call_.options.sinks, {row.h});
      terms.push_back({nullptr, round(static_cast<Real>(sink)), std::abs(sink)});
    }
    if (terms.empty()) return;

    Real max = terms.front().logit;
    for (const Term& term : terms) max = std::max(max, term.logit);
    Real sum = 0;
    for (const Term& term : terms) sum += std::exp(term.logit - max);
    const Index token = row.member.queries.begin + row.i;
    result_.lse[(row.entry * call_.heads() + row.h) * call_.query_tokens() + token] =
        max + std::log(sum);

    const Index channels = call_.value_size();
    const Index first = query_number(row) * channels;
    std::vector<Real> out(channels);
    double added_size = 0;
    for (const Term& term : terms) {
      const Real weight = round(std::exp(term.logit - max) / sum);
      added_size += weight * term.added_size;
      if (term.value == nullptr) continue;
      for (Index c = 0; c < channels; ++c) {
        out[c] += weight * term.value[c];
        result_.out_magnitude[first + c] += weight * std::abs(term.value[c]);
      }
    }
    for (Index c = 0; c < channels; ++c) result_.out[first + c] = round(out[c]);
    result_.added_size = std::max(result_.added_size, added_size);
  }

  const Call& call_;
  DType precision_;
  double scale_;
  std::vector<Real> q_;
  std::vector<Real> k_;
  std::vector<Real> v_;
  Evaluation result_;
};

}  // namespace

Evaluation evaluate(const Call& call, DType precision) {
  return precision == DType::f64 ? Formula<double>(call, precision).evaluate()
                                 : Formula<float>(call, precision).evaluate();
}

bool sees(const Call& call, const Member& member, Index h, Index i, Index j) {
  const Options& options = call.options;
  const Index p = member.start + i;
  if (options.causal && j > p) return false;
  if (options.window.left && j < p - *options.window.left) return false;
  if (options.window.right && j > p + *options.window.right) return false;
  if (options.key_mask && get(*options.key_mask, joined(member.entry, {j})) == 0) return false;
  if (!options.mask && options.bias.empty()) return true;
  const Dims pair = joined(member.entry, {h, i, j});
  if (options.mask && get(*options.mask, pair) == 0) return false;
  return std::none_of(options.bias.begin(), options.bias.end(),
                      [&](const TensorView& bias) { return get(bias, pair) == -infinity; });
}

}  // namespace rapt::test
