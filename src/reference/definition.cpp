#include "reference/definition.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "core/element.hpp"

namespace rapt::reference {
namespace {

constexpr double hidden = -std::numeric_limits<double>::infinity();

double read(const Slice& slice, Index head, Index row = 0, Index column = 0) {
  return read_float(slice.at(head, row, column), slice.dtype);
}

void write(const MutableSlice& slice, Index head, Index row, Index column, double value) {
  if (slice) write_float(slice.at(head, row, column), slice.dtype, value);
}

bool allows(const Slice& mask, Index h, Index i, Index j) {
  return !mask || read_integer(mask.at(h, i, j), mask.dtype) != 0;
}

double score(const Sequence& s, Index h, Index i, Index j) {
  const Index ahead = j - s.diagonal(i);
  if (ahead < -s.band.left || ahead > s.band.right) return hidden;
  if (!allows(s.key_mask, h, i, j) || !allows(s.mask, h, i, j)) return hidden;

  const Index kv_head = h / s.heads.group();
  double x = 0;
  for (int c = 0; c < s.sizes.key; ++c) x += read(s.q, h, i, c) * read(s.k, kv_head, j, c);
  x *= s.scale;
  if (s.softcap != 0) x = s.softcap * std::tanh(x / s.softcap);
  if (s.alibi) x -= read(s.alibi, h) * std::abs(static_cast<double>(ahead));
  for (int n = 0; n < s.bias_count; ++n) {
    const double bias = read(s.biases[n], h, i, j);
    if (bias == hidden) return hidden;
    x += bias;
  }
  return x;
}

/// e^(logit - max), where what is hidden weighs nothing even if everything is.
double weight(double logit, double max) { return logit == hidden ? 0 : std::exp(logit - max); }

}  // namespace

void attend_row(const Sequence& s, Index h, Index i, const SequenceOutputs& outputs) {
  const double sink = s.sinks ? read(s.sinks, h) : hidden;
  double max = sink;
  for (Index j = 0; j < s.keys; ++j) max = std::fmax(max, score(s, h, i, j));

  double sum = weight(sink, max);
  std::array<double, max_head_size> out{};
  for (Index j = 0; j < s.keys; ++j) {
    const double logit = score(s, h, i, j);
    if (logit == hidden) continue;
    const double w = weight(logit, max);
    sum += w;
    for (int c = 0; c < s.sizes.value; ++c) out[c] += w * read(s.v, h / s.heads.group(), j, c);
  }

  for (int c = 0; c < s.sizes.value; ++c) write(outputs.out, h, i, c, sum == 0 ? 0 : out[c] / sum);
  write(outputs.lse, h, i, 0, max + std::log(sum));
}

}  // namespace rapt::reference
