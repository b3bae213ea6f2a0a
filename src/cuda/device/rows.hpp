// What comes before and after the backward pass and the tangent passes: the terms of each row,
// copies that tensor cores can read, and the small gradients.
#pragma once

#include "cuda/device/score/exponent.hpp"
#include "cuda/device/utility/elements.hpp"
#include "cuda/device/utility/exact_sum.hpp"
#include "portable/arithmetic.hpp"
#include "portable/calls.hpp"

namespace rapt::gpu {

/// A warp takes a row.
RAPT_INLINE void prepare_rows(const Parameter<RowCall>& call) {
  const Index number = block_number(call) * (simple_threads / warp_size) + warp();
  const Index line = number / call.tokens;
  if (line >= call.entries * call.heads) return;
  const Index head = line % call.heads;
  const auto row_of = [&](const Array& array) {
    return address_in(call, array, line / call.heads, head, number % call.tokens);
  };
  const auto read = [](const char* row, const Array& array, int column) {
    return read_float(row + column * array.column_stride, array.type);
  };

  const Array& copy = call.grad_out_copy;
  const char* const out = row_of(call.out);
  const char* const grad_out = row_of(call.grad_out);
  char* const copied = row_of(copy);
  Real delta = 0;
  for (int channel = lane(); channel < call.channels; channel += warp_size) {
    Real gradient = read(grad_out, call.grad_out, channel);
    if (copy.data != nullptr) {
      // dP is formed of the rounded numbers, and must cancel against this sum.
      write_float(copied + channel * copy.column_stride, copy.type, gradient);
      gradient = read(copied, copy, channel);
    }
    delta = fma(gradient, read(out, call.out, channel), delta);
  }
  delta = sum_of_warp(delta);
  if (lane() != 0) return;

  if (call.grad_lse.data != nullptr) delta -= read(row_of(call.grad_lse), call.grad_lse, 0);
  const char* const statistics = row_of(call.statistics);
  const Real max = read(statistics, call.statistics, 0);
  const Real sum_for_lse = max == hidden() || max == -hidden() ? 0 : 1;
  const Real sum = call.has_lse ? sum_for_lse : read(statistics, call.statistics, 1);
  RowTerms<Real> terms{};
  // An empty row takes no gradient, whatever arrives for it.
  if (sum != 0) {
    const Real offset = offset_for(max);
    terms = {exponent_of(offset, sum), delta, 0};
    if (const Array& sinks = call.sinks; sinks.data != nullptr) {
      const Real sink = read_float(sinks.data + head * sinks.head_stride, sinks.type);
      terms.sink = -exp(sink - offset) / sum * delta;
    }
  }
  store(row_of(call.row_terms), terms);
}

/// A thread takes a row. Its terms are linear in the output, so prepare_rows has made their
/// tangents from the output's. This adds what follows from the tangents of the lse and the sink.
RAPT_INLINE void finish_tangent_rows(const Parameter<TangentRowCall>& call) {
  const Index number = block_number(call) * simple_threads + thread_index();
  const Index line = number / call.tokens;
  if (line >= call.entries * call.heads) return;
  const Index head = line % call.heads;
  const auto row_of = [&](const Array& array) {
    return address_in(call, array, line / call.heads, head, number % call.tokens);
  };

  const Real dot_lse = load<Real>(row_of(call.dot_lse));
  auto dot_terms = load<RowTerms<Real>>(row_of(call.dot_row_terms));
  dot_terms.exponent = {dot_lse, 0};
  dot_terms.sink += arithmetic::chain(load<RowTerms<Real>>(row_of(call.row_terms)).sink,
                                      of_head(call.dot_sinks, head) - dot_lse);
  store(row_of(call.dot_row_terms), dot_terms);
}

/// A block takes a head.
RAPT_INLINE void sum_sinks(const Parameter<RowCall>& call) {
  const Index head = block_number(call);
  double sum = 0;
  for (Index n = thread_index(); n < call.entries * call.tokens; n += place_threads) {
    const char* const row =
        address_in(call, call.row_terms, n / call.tokens, head, n % call.tokens);
    sum += load<RowTerms<Real>>(row).sink;
  }
  sum = sum_of_block<place_threads>(sum);
  const Array& to = call.grad_sinks;
  if (thread_index() == 0) write_float(to.data + head * to.head_stride, to.type, sum);
}

/// Of the element that has this number in row-major order.
RAPT_INLINE Index offset_in(const Elementwise& array, Index number) {
  Index offset = 0;
  for (int axis = array.rank - 1; axis >= 0; number /= array.shape[axis--]) {
    offset += number % array.shape[axis] * array.strides[axis];
  }
  return offset;
}

RAPT_INLINE void gather(const Parameter<Gather>& call) {
  const Index number = block_number(call) * simple_threads + thread_index();
  if (number >= call.count) return;
  call.to[number] = load<std::uint16_t>(call.data + offset_in(call, number));
}

RAPT_INLINE void fill(const Parameter<Fill>& call) {
  const Index number = block_number(call) * simple_threads + thread_index();
  if (number >= call.count) return;
  const Index offset = offset_in(call, number);
  double sum = 0;
  if (call.sums != nullptr) {
    sum = call.has_exact_sums ? exact::value_of(static_cast<const ExactSum*>(call.sums)[number])
                              : static_cast<const double*>(call.sums)[number];
  }
  write_float(call.data + offset, call.type, sum);
}

}  // namespace rapt::gpu
