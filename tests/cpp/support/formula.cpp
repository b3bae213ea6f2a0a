#include "support/formula.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/argument.hpp"
#include "portable/dropout.hpp"
#include "support/gradients.hpp"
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

Pair pair_of(const Member& member, Index h, Index i, Index j) {
  return {member.number, h, member.start + i, j};
}

/// Sums are in Real, and each step's result is rounded to `precision`.
template <class Real>
class Formula {
 public:
  Formula(const Call& call, DType precision, const std::optional<Gradients>& given)
      : call_(call),
        precision_(precision),
        scale_(call.options.scale.value_or(1 / std::sqrt(call.key_size()))),
        q_(values_as<Real>(call.q)),
        k_(values_as<Real>(call.k)),
        v_(values_as<Real>(call.v)) {
    if (!given) return;
    grad_out_ = values_as<Real>(given->out);
    if (given->lse) grad_lse_ = values_as<Real>(*given->lse);
    for (const Wanted& wanted : wanted_of(call, *given)) {
      const std::vector<double> zeros(values_of(wanted.input).size());
      result_.derivatives.push_back({zeros, zeros});
    }
  }

  Evaluation evaluate(const std::function<void(const SeenRow&)>& visit = {}) && {
    visit_ = visit;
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
    for (Derivative& derivative : result_.derivatives) {
      for (double& sum : derivative.values) sum = round(static_cast<Real>(sum));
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
    Index j = 0;
    Index key = 0;  ///< The row of K and V.
    Real squashed = 0;
    Real slope = 1;  ///< Of the softcap.
    Real kept = 0;   ///< What dropout multiplies the weight by.
    Real weight = 0;
    Modified modified{};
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

  Index lse_number(const Row& row) const {
    const Index token = row.member.queries.begin + row.i;
    return (row.entry * call_.heads() + row.h) * call_.query_tokens() + token;
  }

  Real survival(const Row& row, Index j) const {
    const double chance = call_.options.dropout;
    if (chance == 0 || chance == 1) return static_cast<Real>(1 - chance);
    const std::uint64_t seed = call_.options.seed.value_or(0);
    const std::uint64_t hash = row_hash(seed, row.member.number, row.h, row.member.start + row.i);
    const std::uint32_t drawn = draw(static_cast<std::uint32_t>(hash),
                                     static_cast<std::uint32_t>(hash >> 32), key_hash(seed, j));
    return drawn < std::round(chance * 0x1p32) ? 0 : static_cast<Real>(1 / (1 - chance));
  }

  Term term(const Row& row, Index j) const {
    const Options& options = call_.options;
    const Index token = row.entry * call_.key_tokens() + row.member.keys.begin + j;
    const Index key = token * call_.kv_heads() + row.h / (call_.heads() / call_.kv_heads());
    const Index channels = call_.key_size();
    const Real* q = &q_[query_number(row) * channels];
    Real product = 0;
    for (Index c = 0; c < channels; ++c) product += q[c] * k_[key * channels + c];

    Term term{&v_[key * call_.value_size()], round(round(product) * static_cast<Real>(scale_)), 0,
              j, key};
    term.kept = survival(row, j);
    if (options.softcap) {
      const auto cap = static_cast<Real>(*options.softcap);
      term.squashed = round(std::tanh(round(term.logit / cap)));
      term.logit = round(cap * term.squashed);
      term.slope = round(1 - term.squashed * term.squashed);
    }
    const auto add = [&](double x) {
      term.logit = round(term.logit + round(static_cast<Real>(x)));
      term.added_size += x == -infinity ? 0 : std::abs(x);
    };
    if (options.alibi) {
      const auto distance = static_cast<double>(std::abs(row.member.start + row.i - j));
      add(-get(*options.alibi, joined(row.member.entry, {row.h})) * distance);
    }
    for (const TensorView& bias : options.bias) {
      add(get(bias, joined(row.member.entry, {row.h, row.i, j})));
    }
    if (options.score_mod) {
      term.modified = call_.score_twin.plain(term.logit, pair_of(row.member, row.h, row.i, j));
      if (term.logit != -infinity) term.added_size += std::abs(term.modified.value - term.logit);
      term.logit = round(static_cast<Real>(term.modified.value));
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
    result_.lse[lse_number(row)] = max + std::log(sum);

    const Index channels = call_.value_size();
    const Index first = query_number(row) * channels;
    std::vector<Real> out(channels);
    double added_size = 0;
    for (Term& term : terms) {
      term.weight = round(std::exp(term.logit - max) / sum);
      added_size += term.weight * term.added_size;
      if (term.value == nullptr) continue;
      const Real weight = round(term.weight * term.kept);
      for (Index c = 0; c < channels; ++c) {
        out[c] += weight * term.value[c];
        result_.out_magnitude[first + c] += weight * std::abs(term.value[c]);
      }
    }
    for (Index c = 0; c < channels; ++c) result_.out[first + c] = round(out[c]);
    result_.added_size = std::max(result_.added_size, added_size);
    if (!result_.derivatives.empty()) differentiate(row, terms);
    if (visit_) visit_(seen_in(row, terms));
  }

  SeenRow seen_in(const Row& row, const std::vector<Term>& terms) const {
    SeenRow seen{row.member.entry, row.h, row.i, query_number(row), lse_number(row)};
    for (const Term& term : terms) {
      if (term.value == nullptr) {
        seen.sink_weight = term.weight;
      } else {
        seen.keys.push_back(
            {term.j, term.key, term.squashed, term.kept, term.weight, term.modified});
      }
    }
    return seen;
  }

  /// A number, and its like on absolute values.
  struct Share {
    Real value = 0;
    double size = 0;
  };

  void differentiate(const Row& row, const std::vector<Term>& terms) {
    const Index channels = call_.value_size();
    const Real* upstream = &grad_out_[query_number(row) * channels];
    std::vector<Share> grad_weights;
    Share delta;
    for (const Term& term : terms) {
      Share dot;
      for (Index c = 0; c < channels && term.value != nullptr; ++c) {
        dot.value += upstream[c] * term.value[c];
        dot.size += std::abs(upstream[c] * term.value[c]);
      }
      grad_weights.push_back({round(round(dot.value) * term.kept), dot.size * term.kept});
      delta.value += term.weight * grad_weights.back().value;
      delta.size += term.weight * grad_weights.back().size;
    }

    const Real grad_lse = grad_lse_.empty() ? 0 : grad_lse_[lse_number(row)];
    for (std::size_t n = 0; n < terms.size(); ++n) {
      const Term& term = terms[n];
      const double weight = std::max<double>(term.weight, least_weight);
      const Share grad_logit{
          round(term.weight * (grad_weights[n].value - delta.value + grad_lse)),
          weight * ((term.kept == 0 ? delta.size : grad_weights[n].size) + std::abs(grad_lse))};
      if (term.value == nullptr) {
        add(result_.derivatives.back(), row.h, grad_logit);
        continue;
      }
      add_row(result_.derivatives[2], term.key * channels,
              {round(term.weight * term.kept), weight * term.kept},
              {upstream, upstream + channels});
      through_logit(row, term, through_score_mod(term.modified, grad_logit));
    }
  }

  /// A slope that follows from the score shares its error, however small the slope is.
  Share through_score_mod(const Modified& modified, Share gradient) {
    const auto times = [&](double slope) {
      return Share{round(gradient.value * static_cast<Real>(slope)),
                   gradient.size * std::max(std::abs(slope), 1.0)};
    };
    const std::span<const TensorView> tables = call_.tables();
    for (const Modified::Read& read : modified.reads) {
      const auto table = std::ranges::find(tables, read.table, &TensorView::data);
      add(result_.derivatives[3 + call_.options.bias.size() + (table - tables.begin())],
          number_in(*table, read.index), times(read.slope));
    }
    return times(modified.slope);
  }

  void through_logit(const Row& row, const Term& term, Share grad_logit) {
    const std::vector<TensorView>& biases = call_.options.bias;
    for (std::size_t n = 0; n < biases.size(); ++n) {
      const Dims pair = joined(row.member.entry, {row.h, row.i, term.j});
      add(result_.derivatives[3 + n], number_in(biases[n], pair), grad_logit);
    }
    const Share grad_product{
        round(round(grad_logit.value * term.slope) * static_cast<Real>(scale_)),
        grad_logit.size * std::abs(scale_)};
    const Index channels = call_.key_size();
    const Index query = query_number(row) * channels;
    const Index key = term.key * channels;
    add_row(result_.derivatives[0], query, grad_product, std::span(k_).subspan(key, channels));
    add_row(result_.derivatives[1], key, grad_product, std::span(q_).subspan(query, channels));
  }

  static void add(Derivative& to, Index number, Share share) {
    to.values[number] = static_cast<Real>(to.values[number]) + share.value;
    to.magnitude[number] += share.size;
  }

  static void add_row(Derivative& to, Index first, Share factor, std::span<const Real> row) {
    for (const Real x : row) add(to, first++, {factor.value * x, factor.size * std::abs(x)});
  }

  const Call& call_;
  DType precision_;
  double scale_;
  std::vector<Real> q_;
  std::vector<Real> k_;
  std::vector<Real> v_;
  std::vector<Real> grad_out_;
  std::vector<Real> grad_lse_;
  std::function<void(const SeenRow&)> visit_;
  Evaluation result_;
};

}  // namespace

Evaluation evaluate(const Call& call, DType precision, const std::optional<Gradients>& given) {
  return precision == DType::f64 ? Formula<double>(call, precision, given).evaluate()
                                 : Formula<float>(call, precision, given).evaluate();
}

Evaluation evaluate_rows(const Call& call, const std::function<void(const SeenRow&)>& visit) {
  return Formula<double>(call, DType::f64, {}).evaluate(visit);
}

Index number_in(const TensorView& array, const Dims& index) {
  return offset_of({nullptr, DType::u8, array.shape, contiguous_strides(array.shape)}, index);
}

bool sees(const Call& call, const Member& member, Index h, Index i, Index j) {
  const Options& options = call.options;
  const Index p = member.start + i;
  if (options.causal && j > p) return false;
  if (options.window.left && j < p - *options.window.left) return false;
  if (options.window.right && j > p + *options.window.right) return false;
  if (options.key_mask && get(*options.key_mask, joined(member.entry, {j})) == 0) return false;
  const auto entry_of = [&](const TensorView& array) {
    return get(array, joined(member.entry, {h, i, j}));
  };
  if (const auto* array = std::get_if<TensorView>(&options.mask)) {
    if (entry_of(*array) == 0) return false;
  } else if (options.mask && !call.mask_twin.plain(pair_of(member, h, i, j))) {
    return false;
  }
  double score = 0;
  for (const TensorView& bias : options.bias) score += entry_of(bias);
  if (options.score_mod) score = call.score_twin.plain(score, pair_of(member, h, i, j)).value;
  return score != -infinity;
}

}  // namespace rapt::test
