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

struct Score {
  double logit = hidden;
  double slope = 0;  ///< The derivative by q·k of what the score function is given.
};

Score score(const Sequence& s, Functions& functions, Index h, Index i, Index j) {
  const Index ahead = j - s.diagonal(i);
  if (ahead < -s.band.left || ahead > s.band.right) return {};
  if (!allows(s.key_mask, h, i, j) || !allows(s.mask, h, i, j) || !functions.sees(j)) return {};
  const Index among_new = j - (s.keys - s.queries);
  if (among_new >= 0 && !allows(s.new_token_mask, h, i, among_new)) return {};

  const Index kv_head = h / s.heads.group();
  double x = 0;
  for (int c = 0; c < s.sizes.key; ++c) x += read(s.q, h, i, c) * read(s.k, kv_head, j, c);
  x *= s.scale;
  double slope = s.scale;
  if (s.softcap != 0) {
    const double squashed = std::tanh(x / s.softcap);
    x = s.softcap * squashed;
    slope *= 1 - squashed * squashed;
  }
  if (s.alibi) x -= read(s.alibi, h) * std::abs(static_cast<double>(ahead));
  for (int n = 0; n < s.bias_count; ++n) {
    const double bias = read(s.biases[n], h, i, j);
    if (bias == hidden) return {functions.modify(j, hidden), 0};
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
struct Row {
  double sink = hidden;
  double max = hidden;
  double sum = 0;
  std::array<double, max_head_size> out{};

  /// What is hidden weighs nothing, even if everything is.
  double weight(double logit) const { return logit == hidden ? 0 : std::exp(logit - max); }

  Row(const Sequence& s, Functions& functions, Index h, Index i) {
    functions.start_row(s, h, i);
    if (s.sinks) max = sink = read(s.sinks, h);
    for (Index j = 0; j < s.keys; ++j) max = std::fmax(max, score(s, functions, h, i, j).logit);

    sum = weight(sink);
    for (Index j = 0; j < s.keys; ++j) {
      const double logit = score(s, functions, h, i, j).logit;
      if (logit == hidden) continue;
      sum += weight(logit);
      const double w = weight(logit) * survival(s, h, i, j);
      for (int c = 0; c < s.sizes.value; ++c) out[c] += w * read(s.v, h / s.heads.group(), j, c);
    }
    for (int c = 0; c < s.sizes.value && sum != 0; ++c) out[c] /= sum;
  }

  /// Takes the row as it was saved, over keys that the sequence lacks too.
  void restore(const Sequence& s, const SequenceGradients& g, Index h, Index i) {
    max = read(g.statistics, h, i, 0);
    sum = g.has_lse ? static_cast<double>(!std::isinf(max)) : read(g.statistics, h, i, 1);
    for (int c = 0; c < s.sizes.value; ++c) out[c] = read(g.out, h, i, c);
  }
};

}  // namespace

void attend_row(const Sequence& s, Functions& functions, Index h, Index i,
                const SequenceOutputs& outputs) {
  const Row row(s, functions, h, i);
  for (int c = 0; c < s.sizes.value; ++c) write(outputs.out, h, i, c, row.out[c]);
  write(outputs.lse, h, i, 0, row.max + std::log(row.sum));
  write(outputs.statistics, h, i, 0, row.max);
  write(outputs.statistics, h, i, 1, row.sum);
}

double differentiate_row(const Sequence& s, Functions& functions, Index h, Index i,
                         const SequenceGradients& g) {
  Row row(s, functions, h, i);
  if (s.lacks_keys || g.has_lse) row.restore(s, g, h, i);
  if (row.sum == 0) return 0;
  const Index kv_head = h / s.heads.group();

  double delta = g.grad_lse ? -read(g.grad_lse, h, i) : 0;
  for (int c = 0; c < s.sizes.value; ++c) delta += read(g.grad_out, h, i, c) * row.out[c];

  for (Index j = 0; j < s.keys; ++j) {
    const auto [logit, slope] = score(s, functions, h, i, j);
    if (logit == hidden) continue;
    const double p = row.weight(logit) / row.sum;
    const double kept = survival(s, h, i, j);
    double dp = 0;
    for (int c = 0; c < s.sizes.value; ++c) {
      dp += kept * read(g.grad_out, h, i, c) * read(s.v, kv_head, j, c);
      add(g.grad_v, kv_head, j, c, p * kept * read(g.grad_out, h, i, c));
    }
    const double ds = functions.backpropagate(p * (dp - delta));
    for (int n = 0; n < s.bias_count; ++n) add(g.grad_biases[n], h, i, j, ds);
    for (int c = 0; c < s.sizes.key; ++c) {
      add(g.grad_q, h, i, c, ds * slope * read(s.k, kv_head, j, c));
      add(g.grad_k, kv_head, j, c, ds * slope * read(s.q, h, i, c));
    }
  }
  return -row.weight(row.sink) / row.sum * delta;
}

void weigh_row(const Sequence& s, Functions& functions, Index h, Index i, double* totals) {
  const Row row(s, functions, h, i);
  for (Index j = 0; j < s.keys; ++j) {
    const double logit = score(s, functions, h, i, j).logit;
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
