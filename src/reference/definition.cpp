#include "reference/definition.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "base/element.hpp"

namespace rapt::reference {
namespace {

constexpr double hidden = -std::numeric_limits<double>::infinity();

template <class Byte>
double read(const BasicSlice<Byte>& slice, Index head, Index row = 0, Index column = 0) {
  return read_float(slice.at(head, row, column), slice.dtype);
}

/// K or V, wherever it lies and however it is stored.
double read(const KeySlice& stored, Index head, Index j, Index column) {
  double scale = stored.scale ? read(stored.scale, head) : 1;
  if (const PagedSlice& own = stored.token_scales) scale = read_float(own.key(head, j), own.dtype);
  return scale * read_float(stored.key(head, j, column), stored.dtype);
}

void write(const MutableSlice& slice, Index head, Index row, Index column, double value) {
  if (slice) write_float(slice.at(head, row, column), slice.dtype, value);
}

void add(const MutableSlice& slice, Index head, Index row, Index column, double value) {
  if (slice) write(slice, head, row, column, read(slice, head, row, column) + value);
}

bool allows(const Slice& mask, Index h, Index i, Index j) {
  return !mask || read_integer(mask.at(h, i, j), mask.dtype) != 0;
}

/// A sequence's inputs that have derivatives, as doubles or, with their tangents, as Duals.
template <class Number>
struct Numbers {
  const Sequence& s;
  const SequenceTangents& t;

  Number q(Index h, Index i, Index c) const { return number(s.q, t.dot_q, h, i, c); }
  Number k(Index h, Index j, Index c) const { return number(s.k, t.dot_k, h, j, c); }
  Number v(Index h, Index j, Index c) const { return number(s.v, t.dot_v, h, j, c); }
  Number sink(Index h) const { return number(s.sinks, t.dot_sinks, h, 0, 0); }
  Number bias(int n, Index h, Index i, Index j) const {
    return number(s.biases[n], t.dot_biases[n], h, i, j);
  }

  template <class Array>
  static Number number(const Array& x, const Array& dot_x, Index head, Index row, Index column) {
    return as<Number>({read(x, head, row, column), dot_x ? read(dot_x, head, row, column) : 0});
  }
};

constexpr SequenceTangents no_tangents{};

template <class Number>
struct Score {
  Number logit = hidden;
  Number slope = 0;  ///< The derivative by q·k of what the score function is given.

  bool is_hidden() const { return value_of(logit) == hidden; }
};

template <class Number>
Score<Number> score(const Numbers<Number>& in, Functions& functions, Index h, Index i, Index j) {
  using std::tanh;
  const Sequence& s = in.s;
  const Index ahead = j - s.diagonal(i);
  if (ahead < -s.band.left || ahead > s.band.right) return {};
  if (!allows(s.key_mask, h, i, j) || !allows(s.mask, h, i, j) || !functions.sees(j)) return {};
  const Index among_new = j - (s.keys - s.queries);
  if (among_new >= 0 && !allows(s.new_token_mask, h, i, among_new)) return {};

  const Index kv_head = h / s.heads.group();
  Number x = 0;
  for (int c = 0; c < s.sizes.key; ++c) x += in.q(h, i, c) * in.k(kv_head, j, c);
  x = x * s.scale;
  Number slope = s.scale;
  if (s.softcap != 0) {
    const Number squashed = tanh(x / s.softcap);
    x = s.softcap * squashed;
    slope = slope * (1 - squashed * squashed);
  }
  if (s.alibi) x += -read(s.alibi, h) * std::abs(static_cast<double>(ahead));
  for (int n = 0; n < s.bias_count; ++n) {
    const Number bias = in.bias(n, h, i, j);
    if (value_of(bias) == hidden) return {functions.modify(j, Number(hidden)), 0};
    x += bias;
  }
  return {functions.modify(j, x), slope};
}

/// What dropout multiplies a probability by.
double survival(const Sequence& s, Index h, Index i, Index j) {
  const std::uint64_t row = row_hash(s.dropout.seed, s.number, h, s.first_position + i);
  const std::uint32_t chance =
      draw(static_cast<std::uint32_t>(row), static_cast<std::uint32_t>(row >> 32),
           key_hash(s.dropout.seed, s.first_key + j));
  return chance < s.dropout.threshold ? 0 : s.dropout.scale;
}

/// The forward pass of one row.
template <class Number>
struct Row {
  Number sink = hidden;
  double max = hidden;  ///< It cancels, so it needs no tangent.
  Number sum = 0;
  std::array<Number, max_head_size> out{};

  /// What is hidden weighs nothing, even if everything is.
  Number weight(Number logit) const {
    using std::exp;
    return value_of(logit) == hidden ? 0 : exp(logit - max);
  }

  bool is_empty() const { return value_of(sum) == 0; }

  Row(const Numbers<Number>& in, Functions& functions, Index h, Index i) {
    const Sequence& s = in.s;
    functions.start_row(s, h, i);
    if (s.sinks) sink = in.sink(h);
    max = value_of(sink);
    for (Index j = 0; j < s.keys; ++j) {
      max = std::fmax(max, value_of(score(in, functions, h, i, j).logit));
    }

    sum = weight(sink);
    for (Index j = 0; j < s.keys; ++j) {
      const Score<Number> pair = score(in, functions, h, i, j);
      if (pair.is_hidden()) continue;
      sum += weight(pair.logit);
      const Number w = weight(pair.logit) * survival(s, h, i, j);
      for (int c = 0; c < s.sizes.value; ++c) out[c] += w * in.v(h / s.heads.group(), j, c);
    }
    for (int c = 0; c < s.sizes.value && !is_empty(); ++c) out[c] = out[c] / sum;
  }

  /// Takes the row as it was saved, over keys that the sequence lacks too.
  void restore(const Sequence& s, const SequenceGradients& g, Index h, Index i) {
    max = read(g.statistics, h, i, 0);
    sum = g.has_lse ? static_cast<double>(!std::isinf(max)) : read(g.statistics, h, i, 1);
    for (int c = 0; c < s.sizes.value; ++c) out[c] = read(g.out, h, i, c);
  }
};

template <class Number>
void attend(const Numbers<Number>& in, Functions& functions, Index h, Index i,
            const SequenceOutputs& outputs) {
  using std::log;
  const Row row(in, functions, h, i);
  for (int c = 0; c < in.s.sizes.value; ++c) write(outputs.out, h, i, c, result_of(row.out[c]));
  write(outputs.lse, h, i, 0, result_of(row.max + log(row.sum)));
  write(outputs.statistics, h, i, 0, row.max);
  write(outputs.statistics, h, i, 1, value_of(row.sum));
}

template <class Number>
double differentiate(const Numbers<Number>& in, Functions& functions, Index h, Index i,
                     const SequenceGradients& g) {
  const Sequence& s = in.s;
  Row row(in, functions, h, i);
  if (s.lacks_keys || g.has_lse) row.restore(s, g, h, i);
  if (row.is_empty()) return 0;
  const Index kv_head = h / s.heads.group();

  Number delta = g.grad_lse ? -read(g.grad_lse, h, i) : 0;
  for (int c = 0; c < s.sizes.value; ++c) delta += read(g.grad_out, h, i, c) * row.out[c];

  for (Index j = 0; j < s.keys; ++j) {
    const Score<Number> pair = score(in, functions, h, i, j);
    if (pair.is_hidden()) continue;
    const Number p = row.weight(pair.logit) / row.sum;
    const double kept = survival(s, h, i, j);
    Number dp = 0;
    for (int c = 0; c < s.sizes.value; ++c) {
      dp += kept * read(g.grad_out, h, i, c) * in.v(kv_head, j, c);
      add(g.grad_v, kv_head, j, c, result_of(p * kept * read(g.grad_out, h, i, c)));
    }
    const Number ds = functions.backpropagate(p * (dp - delta));
    for (int n = 0; n < s.bias_count; ++n) add(g.grad_biases[n], h, i, j, result_of(ds));
    for (int c = 0; c < s.sizes.key; ++c) {
      add(g.grad_q, h, i, c, result_of(ds * pair.slope * in.k(kv_head, j, c)));
      add(g.grad_k, kv_head, j, c, result_of(ds * pair.slope * in.q(h, i, c)));
    }
  }
  return result_of(-row.weight(row.sink) / row.sum * delta);
}

}  // namespace

void attend_row(const Sequence& s, Functions& functions, Index h, Index i,
                const SequenceOutputs& outputs, const SequenceTangents* t) {
  t == nullptr ? attend(Numbers<double>{s, no_tangents}, functions, h, i, outputs)
               : attend(Numbers<Dual>{s, *t}, functions, h, i, outputs);
}

double differentiate_row(const Sequence& s, Functions& functions, Index h, Index i,
                         const SequenceGradients& g, const SequenceTangents* t) {
  return t == nullptr ? differentiate(Numbers<double>{s, no_tangents}, functions, h, i, g)
                      : differentiate(Numbers<Dual>{s, *t}, functions, h, i, g);
}

void weigh_row(const Sequence& s, Functions& functions, Index h, Index i, double* totals) {
  const Numbers<double> in{s, no_tangents};
  const Row row(in, functions, h, i);
  for (Index j = 0; j < s.keys; ++j) {
    const double logit = score(in, functions, h, i, j).logit;
    const double kept = survival(s, h, i, j);
    if (logit != hidden && kept != 0) totals[j] += row.weight(logit) / row.sum * kept;
  }
}

void merge_row(const Merge& merge, Index b, Index h, Index i) {
  double max = hidden;
  for (const Merge::Part& part : merge.parts) {
    max = std::fmax(max, read(merge.state(part, b).max, h, i));
  }

  const int channels = merge.call.sizes.value;
  std::array<double, max_head_size> out{};
  double sum = 0;
  for (const Merge::Part& part : merge.parts) {
    const State own = merge.state(part, b);
    const double own_max = read(own.max, h, i);
    const double own_sum = own.sum ? read(own.sum, h, i) : 1;
    if (own_max == hidden && !std::isnan(own_sum)) continue;
    const double weight = own_sum * std::exp(own_max - max);
    sum += weight;
    for (int c = 0; c < channels; ++c) out[c] += weight * read(own.out, h, i, c);
  }
  const SequenceOutputs outputs = merge.outputs_of(b);
  for (int c = 0; c < channels; ++c) write(outputs.out, h, i, c, sum == 0 ? 0 : out[c] / sum);
  write(outputs.lse, h, i, 0, max + std::log(sum));
  write(outputs.statistics, h, i, 0, max);
  write(outputs.statistics, h, i, 1, sum);
}

}  // namespace rapt::reference
