#include "support/weights.hpp"

#include <gtest/gtest.h>

#include <numeric>

#include "core/argument.hpp"
#include "support/accuracy.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Numbers = std::vector<Index>;

/// The same scores in the type of the sums, which is what weights are computed in.
Call with_values(Factory& make, Call call, Index channels) {
  const DType dtype = call.sum_type();
  call.q = make.copy(call.q, dtype);
  call.k = make.copy(call.k, dtype);
  const int rank = call.k.rank();
  call.v = make.array(dtype, joined(leading(call.k.shape, rank - 1), {channels}),
                      [rank](const Dims& index) { return index[rank - 3] == index[rank - 1]; });
  call.out_type = dtype;
  return call;
}

Numbers numbers_in(const std::optional<Numbers>& chosen, Index count) {
  Numbers numbers = chosen.value_or(Numbers(count));
  if (!chosen) std::iota(numbers.begin(), numbers.end(), 0);
  for (Index& number : numbers) number = (number + count) % count;
  return numbers;
}

/// The bound of the elements that `index_in_whole` picks from an array of shape `whole`.
Tolerance picked(const Tolerance& all, const Dims& whole, const Dims& shape,
                 const std::function<Dims(const Dims&)>& index_in_whole) {
  Tolerance part{all.name, {}, all.precision, all.plain_term, all.stable_term};
  const TensorView numbering{nullptr, DType::u8, whole, contiguous_strides(whole)};
  for_each_index(shape, [&](const Dims& index) {
    const Index n = offset_of(numbering, index_in_whole(index));
    part.exact.push_back(all.exact[n]);
    part.is_zero.push_back(all.is_zero[n]);
  });
  return part;
}

using Weigh = std::function<void(const TensorView&, const TensorView&, const MutableTensorView&,
                                 const Options&)>;

void expect_everywhere(Factory& make, const Call& call, const Dims& shape,
                       const Tolerance& expected, const Weigh& weigh) {
  const Inputs inputs = inputs_of(call);
  Options options = call.options;
  for (const std::string& backend : backends_for(call)) {
    options.backend = backend;
    const MutableTensorView out =
        make.poisoned(call.out_type.value_or(call.sum_type()), shape, Strides::tangled);
    weigh(inputs.q, inputs.k, out, options);
    EXPECT_TRUE(expected.admits(out)) << " on " << backend;
    EXPECT_TRUE(make.gaps_are_untouched(out)) << " on " << backend;
  }
}

/// All, a run, or any few in any order.
std::optional<Numbers> random_choice(Random& random, Index count) {
  if (count == 0 || random.chance(0.25)) return std::nullopt;
  Numbers chosen;
  if (random.chance(0.3)) {
    const Index first = random.between(0, count - 1);
    chosen.resize(random.between(1, count - first));
    std::iota(chosen.begin(), chosen.end(), first);
    return chosen;
  }
  chosen.resize(random.between(0, std::min<Index>(random.pick({3, 12, 70}), 2 * count)));
  for (Index& number : chosen) number = random.between(-count, count - 1);
  return chosen;
}

}  // namespace

void expect_accurate_weights(Factory& make, const Call& call, const Selection& selection) {
  const Call twin = with_values(make, call, std::max<Index>(call.key_tokens(), 1));
  const Numbers rows = numbers_in(selection.rows, call.query_tokens());
  const Numbers heads = numbers_in(selection.heads, call.heads());
  const int rank = call.batch().size();
  const Dims shape = joined(call.batch(), {std::ssize(heads), std::ssize(rows), call.key_tokens()});
  const Tolerance expected =
      picked(Expectation(twin).out(), twin.out_shape(), shape, [&](const Dims& at) {
        return joined(leading(at, rank), {rows[at[rank + 1]], heads[at[rank]], at[rank + 2]});
      });
  expect_everywhere(make, call, shape, expected,
                    [&](const auto& q, const auto& k, const auto& out, const Options& options) {
                      weights(q, k, out, selection, options);
                    });
}

void expect_accurate_totals(Factory& make, const Call& call) {
  const Call twin = with_values(make, call, 1);
  const Gradients asked{.out = make.filled(twin.q.dtype, twin.out_shape(), 1),
                        .v = make.poisoned(twin.q.dtype, twin.v.shape)};
  const int rank = call.batch().size();
  const Dims shape = joined(call.batch(), {call.kv_heads(), call.key_tokens()});
  const Tolerance expected = picked(
      Expectation(twin, asked).gradient(2), twin.v.shape, shape,
      [&](const Dims& at) { return joined(leading(at, rank), {at[rank + 1], at[rank], 0}); });
  expect_everywhere(make, call, shape, expected, key_weights);
}

Selection random_selection(Random& random, const Call& call) {
  return {random_choice(random, call.query_tokens()), random_choice(random, call.heads())};
}

}  // namespace rapt::test
