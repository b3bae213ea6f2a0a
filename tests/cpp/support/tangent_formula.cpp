#include "support/tangent_formula.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/argument.hpp"
#include "support/formula.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

/// A number, and what the same steps give on absolute values.
struct Sized {
  double value = 0;
  double size = 0;

  friend Sized operator+(Sized a, Sized b) { return {a.value + b.value, a.size + b.size}; }
  friend Sized operator-(Sized a, Sized b) { return {a.value - b.value, a.size + b.size}; }
  friend Sized operator*(Sized a, Sized b) { return {a.value * b.value, a.size * b.size}; }
  friend Sized operator*(Sized a, double b) { return {a.value * b, a.size * std::abs(b)}; }
  Sized& operator+=(Sized b) { return *this = *this + b; }
};

Sized exactly(double x) { return {x, std::abs(x)}; }
Sized as_weight(double x) { return {x, std::max(x, least_weight)}; }

/// A slope that follows from the score shares its error, however small the slope is.
Sized as_slope(double x) { return {x, std::max(std::abs(x), 1.0)}; }

/// An array as rows of its last axis. One that is absent has only empty rows.
class Matrix {
 public:
  explicit Matrix(const std::optional<TensorView>& array) {
    if (!array) return;
    values_ = values_of(*array);
    width_ = array->shape[array->rank() - 1];
  }

  std::span<const double> operator[](Index row) const {
    return std::span(values_).subspan(row * width_, width_);
  }

 private:
  std::vector<double> values_;
  Index width_ = 0;
};

/// The roundings of n equal terms do not cancel, and may reach n / 4 eps of their sum. The bound
/// allows 4 eps of a size, so there the size is n / 16 times the sum's.
Sized inner(std::span<const double> a, std::span<const double> b) {
  const std::size_t count = std::min(a.size(), b.size());
  Sized sum;
  bool are_equal = true;
  for (std::size_t c = 0; c < count; ++c) {
    sum += exactly(a[c] * b[c]);
    are_equal = are_equal && a[c] * b[c] == a[0] * b[0];
  }
  if (are_equal) sum.size *= std::max(static_cast<double>(count) / 16, 1.0);
  return sum;
}

class TangentFormula {
 public:
  TangentFormula(const Call& call, const Tangents& tangents, const std::optional<Gradients>& given,
                 const std::optional<TensorView>& stored_out)
      : call_(call),
        tangents_(tangents),
        scale_(call.options.scale.value_or(1 / std::sqrt(call.key_size()))),
        q_(call.q),
        k_(call.k),
        v_(call.v),
        dot_q_(tangents.q),
        dot_k_(tangents.k),
        dot_v_(tangents.v),
        grad_out_(given ? std::optional(given->out) : std::nullopt),
        stored_out_(stored_out),
        stored_dot_out_(stored_out ? std::optional<TensorView>(tangents.out) : std::nullopt) {
    add_result(call.out_shape());
    add_result(call.lse_shape());
    if (!given) return;
    grad_lse_ = given->lse ? values_of(*given->lse) : results_[of_lse].values;
    for (const Wanted& wanted : wanted_of(call, *given)) add_result(wanted.input.shape);
  }

  TangentEvaluation evaluate() && {
    const Evaluation plain = evaluate_rows(call_, [this](const SeenRow& row) { attend(row); });
    return {std::move(results_), plain.product_size + plain.added_size};
  }

 private:
  enum Place : std::uint8_t { of_out, of_lse, of_q, of_k, of_v, of_biases };

  /// The tangents of one pair, at each step of the score stage.
  struct Steps {
    Sized product;
    Sized input;  ///< What the score function is given.
    Sized logit;
  };

  /// What the backward pass needs of a row.
  struct RowSums {
    Sized dot_lse;
    Sized delta;
    Sized dot_delta;
  };

  void add_result(const Dims& shape) {
    Index count = 1;
    for (const Index size : shape) count *= size;
    const std::vector<double> zeros(count);
    results_.push_back({zeros, zeros, zeros});
  }

  void add(std::size_t place, Index number, Sized term) {
    results_[place].values[number] += term.value;
    results_[place].magnitude[number] += term.size;
  }

  void add_product(Place place, Index row, Sized factor, std::span<const double> numbers) {
    for (Index n = row * std::ssize(numbers); const double x : numbers) {
      results_[place].terms[n] += std::abs(factor.value * x);
      add(place, n++, factor * x);
    }
  }

  std::size_t table_of(const Modified::Read& read) const {
    const std::span<const TensorView> tables = call_.tables();
    return std::ranges::find(tables, read.table, &TensorView::data) - tables.begin();
  }

  static double entry_of(const std::optional<TensorView>& tangent, const Dims& index) {
    return tangent ? get(*tangent, index) : 0;
  }

  double tangent_of(const Modified::Read& read) const {
    return tangents_.tables.empty() ? 0 : entry_of(tangents_.tables[table_of(read)], read.index);
  }

  static Dims index_of(const SeenRow& row, const SeenKey& seen) {
    return joined(row.entry, {row.h, row.i, seen.j});
  }

  static Sized cap_slope_of(const SeenKey& seen) {
    return as_slope(1 - seen.squashed * seen.squashed);
  }

  Steps steps_of(const SeenRow& row, const SeenKey& seen) const {
    Steps steps;
    steps.product =
        (inner(dot_q_[row.query], k_[seen.key]) + inner(q_[row.query], dot_k_[seen.key])) * scale_;
    steps.input = steps.product * cap_slope_of(seen);
    for (const auto& bias : tangents_.bias) {
      steps.input += exactly(entry_of(bias, index_of(row, seen)));
    }
    steps.logit = steps.input * as_slope(seen.modified.slope);
    for (const Modified::Read& read : seen.modified.reads) {
      steps.logit += as_slope(read.slope) * tangent_of(read);
    }
    return steps;
  }

  void attend(const SeenRow& row) {
    const double dot_sink = entry_of(tangents_.sinks, {row.h});
    RowSums sums{.dot_lse = as_weight(row.sink_weight) * dot_sink, .delta = {}, .dot_delta = {}};
    const Index channels = call_.value_size();
    std::vector<Sized> out(channels);
    std::vector<Steps> steps;
    for (const SeenKey& seen : row.keys) {
      const Sized logit = steps.emplace_back(steps_of(row, seen)).logit;
      const Sized kept = as_weight(seen.weight) * seen.kept;
      sums.dot_lse += as_weight(seen.weight) * logit;
      add_product(of_out, row.query, kept * logit, v_[seen.key]);
      add_product(of_out, row.query, kept, dot_v_[seen.key]);
      for (Index c = 0; c < channels; ++c) out[c] += kept * v_[seen.key][c];
    }
    add(of_lse, row.lse, sums.dot_lse);

    const bool is_stored = !stored_out_[row.query].empty();
    const bool has_gradients = results_.size() > of_q;
    for (Index c = 0, n = row.query * channels; c < channels; ++c, ++n) {
      if (is_stored) out[c].value = stored_out_[row.query][c];
      add(of_out, n, sums.dot_lse * out[c] * -1);
      if (!has_gradients) continue;
      const Motion& own = results_[of_out];
      const Sized dot_out{is_stored ? stored_dot_out_[row.query][c] : own.values[n],
                          own.magnitude[n]};
      sums.delta += out[c] * grad_out_[row.query][c];
      sums.dot_delta += dot_out * grad_out_[row.query][c];
    }
    if (!has_gradients) return;

    sums.delta += exactly(-grad_lse_[row.lse]);
    for (std::size_t n = 0; n < steps.size(); ++n) differentiate(row, row.keys[n], steps[n], sums);
    if (!call_.options.sinks) return;
    const Sized change = (exactly(dot_sink) - sums.dot_lse) * sums.delta + sums.dot_delta;
    add(results_.size() - 1, row.h, as_weight(row.sink_weight) * change * -1);
  }

  void differentiate(const SeenRow& row, const SeenKey& seen, const Steps& steps,
                     const RowSums& sums) {
    const std::span<const double> upstream = grad_out_[row.query];
    const Sized weight = as_weight(seen.weight);
    const Sized dot_weight = weight * (steps.logit - sums.dot_lse);
    add_product(of_v, seen.key, dot_weight * seen.kept, upstream);

    const Sized excess = inner(upstream, v_[seen.key]) * seen.kept - sums.delta;
    const Sized dot_excess = inner(upstream, dot_v_[seen.key]) * seen.kept - sums.dot_delta;
    Sized grad = weight * excess;
    Sized dot_grad = dot_weight * excess + weight * dot_excess;
    if (call_.options.score_mod) through_score_mod(seen.modified, steps.input, grad, dot_grad);

    const std::vector<TensorView>& biases = call_.options.bias;
    for (std::size_t n = 0; n < biases.size(); ++n) {
      add(of_biases + n, number_in(biases[n], index_of(row, seen)), dot_grad);
    }
    if (const auto& cap = call_.options.softcap) {
      dot_grad += grad * steps.product * as_slope(seen.squashed) * (-2 / *cap);
    }
    grad = grad * cap_slope_of(seen) * scale_;
    dot_grad = dot_grad * cap_slope_of(seen) * scale_;
    add_product(of_q, row.query, dot_grad, k_[seen.key]);
    add_product(of_q, row.query, grad, dot_k_[seen.key]);
    add_product(of_k, seen.key, dot_grad, q_[row.query]);
    add_product(of_k, seen.key, grad, dot_q_[row.query]);
  }

  void through_score_mod(const Modified& modified, Sized dot_input, Sized& grad, Sized& dot_grad) {
    Sized dot_slope = dot_input * as_slope(modified.curvature);
    for (const Modified::Read& read : modified.reads) {
      const std::size_t table = table_of(read);
      dot_slope += as_slope(read.mixed) * tangent_of(read);
      add(of_biases + call_.options.bias.size() + table,
          number_in(call_.tables()[table], read.index),
          dot_grad * as_slope(read.slope) + grad * dot_input * as_slope(read.mixed));
    }
    dot_grad = dot_grad * as_slope(modified.slope) + grad * dot_slope;
    grad = grad * as_slope(modified.slope);
  }

  const Call& call_;
  const Tangents& tangents_;
  double scale_;
  Matrix q_;
  Matrix k_;
  Matrix v_;
  Matrix dot_q_;
  Matrix dot_k_;
  Matrix dot_v_;
  Matrix grad_out_;
  Matrix stored_out_;
  Matrix stored_dot_out_;
  std::vector<double> grad_lse_;
  std::vector<Motion> results_;
};

}  // namespace

TangentEvaluation evaluate_tangents(const Call& call, const Tangents& tangents,
                                    const std::optional<Gradients>& given,
                                    const std::optional<TensorView>& stored_out) {
  return TangentFormula(call, tangents, given, stored_out).evaluate();
}

}  // namespace rapt::test
