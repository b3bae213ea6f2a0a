// The weights of chosen rows, and those of keys, against the reference.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/text.hpp"
#include "cases.hpp"
#include "core/argument.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using List = std::vector<Index>;

/// Without a selection, these three are for the weights of keys.
Dims shape_of(const Call& call, const std::optional<Selection>& chosen) {
  if (!chosen) return joined(call.batch(), {call.kv_heads(), call.key_tokens()});
  return joined(call.batch(), {chosen->heads ? std::ssize(*chosen->heads) : call.heads(),
                               chosen->rows ? std::ssize(*chosen->rows) : call.query_tokens(),
                               call.key_tokens()});
}

void weigh_into(const MutableTensorView& out, const Call& call,
                const std::optional<Selection>& chosen, const std::string& backend) {
  Options options = call.options;
  options.backend = backend;
  const Inputs inputs = inputs_of(call);
  if (chosen) {
    weights(inputs.q, inputs.k, out, *chosen, options);
  } else {
    key_weights(inputs.q, inputs.k, out, options);
  }
}

MutableTensorView weigh_on_gpu(Factory& make, const Call& call,
                               const std::optional<Selection>& chosen, const std::string& backend,
                               Card card = {}, std::optional<DType> dtype = {}) {
  const MutableTensorView out =
      make.poisoned(dtype.value_or(call.sum_type()), shape_of(call, chosen),
                    dtype ? Strides::contiguous : Strides::tangled);
  OnGpu gpu(card);
  weigh_into(gpu.output(out), gpu(call), chosen, backend);
  gpu.finish();
  return out;
}

/// A weight is a term of the output for a V of ones, and a key's is dV for a dO of ones, so they
/// get those bounds. No weight is rounded to 16 bits, so the bounds are those of the type of sums.
class ExpectedWeights {
 public:
  ExpectedWeights(Factory& make, const Call& call)
      : make_(make), call_(with_ones(make, call)), bounds_(call_, ones_for(make, call_)) {}

  testing::AssertionResult admits(const TensorView& actual,
                                  const std::optional<Selection>& chosen) const {
    const MutableTensorView exact = make_.poisoned(DType::f64, shape_of(call_, chosen));
    weigh_into(exact, call_, chosen, "reference");
    Tolerance bound = chosen ? bounds_.out() : bounds_.gradient(2);
    bound.name = chosen ? "weights" : "key_weights";
    bound.exact = values_of(exact);
    bound.is_zero.clear();
    for (const double weight : bound.exact) bound.is_zero.push_back(weight == 0);
    return bound.admits(actual);
  }

 private:
  static Call with_ones(Factory& make, Call call) {
    const DType dtype = call.sum_type();
    call.q = make.copy(call.q, dtype);
    call.k = make.copy(call.k, dtype);
    call.v = make.filled(dtype, joined(leading(call.k.shape, call.k.rank() - 1), {1}), 1);
    call.out_type.reset();
    return call;
  }

  static Gradients ones_for(Factory& make, const Call& call) {
    return {.out = make.filled(call.sum_type(), call.out_shape(), 1),
            .v = make.poisoned(call.sum_type(), call.v.shape)};
  }

  Factory& make_;
  Call call_;
  Expectation bounds_;
};

/// In any order, with repeats, and some counted from the end.
List any_of(Random& random, Index among, Index most) {
  List numbers(random.between(1, most));
  for (Index& number : numbers) number = random.between(-among, among - 1);
  return numbers;
}

class WeightCases : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, WeightCases, testing::ValuesIn(cases_of_weights()),
                         [](const auto& each) { return name_of(cases()[each.param]); });

/// Odd seeds would compile a decoding kernel for each case, and `Weights` has that kernel.
TEST_P(WeightCases, AgreeWithTheReference) {
  const Case& each = cases()[GetParam()];
  for (int seed = 0; seed < seeds() && !HasFailure(); seed += is_whole_matrix() ? 1 : 2) {
    Draw draw(each, seed);
    Factory& make = draw.make;
    const Call& call = draw.drawn.call;
    SCOPED_TRACE(text("seed ", seed, ": ", summary_of(call)));
    const ExpectedWeights expected(make, call);
    const Selection some{any_of(make.random(), call.query_tokens(), 80),
                         any_of(make.random(), call.heads(), 3)};
    for (const std::optional<Selection>& chosen : {std::optional(Selection{}), {some}, {}}) {
      EXPECT_TRUE(
          expected.admits(weigh_on_gpu(make, call, chosen, each.backend, each.card), chosen));
    }
  }
}

RAPT_TEST_ON_EACH_GPU_BACKEND(Weights);

TEST_P(Weights, AreZeroInTheTilesThatAWindowSkips) {
  Call call = plain({.queries = 140, .keys = 333, .heads = {2, 1}});
  call.options = {.window = {20, 3}, .q_start = Index{-10}, .sinks = make.normal(DType::f32, {2})};
  const ExpectedWeights expected(make, call);
  for (const std::optional<Selection>& chosen :
       {std::optional(Selection{}), {{.rows = List{0}}}, {{.rows = List{-1}}}, {}}) {
    EXPECT_TRUE(expected.admits(weigh_on_gpu(make, call, chosen, backend()), chosen));
  }
}

TEST_P(Weights, OfKeysAreAccurateWhenFewRowsSplitTheKeys) {
  Call call = plain({.batch = {2}, .queries = 3, .keys = 700, .heads = {4, 2}});
  call.options = {.causal = true, .sinks = make.normal(DType::f32, {4})};
  EXPECT_TRUE(ExpectedWeights(make, call).admits(weigh_on_gpu(make, call, {}, backend()), {}));
}

/// The lists are too long for one parameter, and the graph outlives them.
TEST_P(Weights, HaveTheSameBitsWhateverElseIsChosenAndCanBeCaptured) {
  Call call = plain({.queries = 130, .keys = 130, .heads = {2, 1}});
  call.options.causal = true;
  const TensorView all = weigh_on_gpu(make, call, Selection{}, backend());
  List rows(300);
  for (Index& row : rows) row = make.random().between(0, 129);

  OnGpu gpu;
  const MutableTensorView some = make.poisoned(DType::f32, {1, 300, 130});
  const MutableTensorView moved_out = gpu.output(some);
  const Call moved = gpu(call);
  const Graph graph(gpu.stream(),
                    [&] { weigh_into(moved_out, moved, Selection{rows, List{1}}, backend()); });
  graph.replay();
  gpu.finish();
  for (Index n = 0; n < std::ssize(rows); ++n) {
    ASSERT_TRUE(same_bits(narrow(some, 1, {n, n + 1}),
                          narrow(narrow(all, 0, {1, 2}), 1, {rows[n], rows[n] + 1})));
  }
}

TEST_P(Weights, KeepANanToThePairsThatItsRowSees) {
  Call call = plain({.queries = 70, .keys = 90});
  call.options = {.causal = true, .q_start = Index{0}};
  fill(narrow(call.q, 0, {5, 6}), not_a_number);
  fill(narrow(call.k, 0, {70, 90}), not_a_number);
  const TensorView pairs = weigh_on_gpu(make, call, Selection{}, backend());
  for_each_index(pairs.shape, [&](const Dims& at) {
    ASSERT_EQ(std::isnan(get(pairs, at)), at[1] == 5 && at[2] <= 5) << text(at);
    ASSERT_EQ(get(pairs, at) == 0, at[2] > at[1]) << text(at);
  });
  const std::vector<double> totals = values_of(weigh_on_gpu(make, call, {}, backend()));
  for (int j = 0; j < 90; ++j) {
    EXPECT_EQ(std::isnan(totals[j]), j <= 5) << j;
    EXPECT_EQ(totals[j] == 0, j >= 70) << j;
  }
}

TEST_P(Weights, OfASequenceWithAFaultAreNan) {
  Call call = plain({.batch = {2}, .queries = 70, .keys = 70});
  call.options.q_start = TensorView(make.of(DType::i64, {2}, {0, 0x1p60}));
  for (const std::optional<Selection>& chosen : {std::optional(Selection{}), {}}) {
    OnGpu gpu;
    const MutableTensorView out = make.poisoned(DType::f32, shape_of(call, chosen));
    const auto weigh_and_wait = [&] {
      weigh_into(gpu.output(out), gpu(call), chosen, backend());
      gpu.finish();
    };
    EXPECT_TRUE(throws<ArgumentError>(chosen ? "to weights" : "to key_weights", weigh_and_wait));
    const std::vector<double> sound = values_of(narrow(out, 0, {0, 1}));
    EXPECT_NEAR(std::accumulate(sound.begin(), sound.end(), 0.0), 70, 1e-3);
    EXPECT_TRUE(is_all(narrow(out, 0, {1, 2}), not_a_number));
  }
}

TEST_P(Weights, OfCallsWithNoPairsAreZerosOrNothing) {
  for (const Sizes& sizes : {Sizes{.queries = 0, .keys = 70}, Sizes{.keys = 3, .heads = {0, 2}}}) {
    EXPECT_TRUE(is_all(weigh_on_gpu(make, plain(sizes), {}, backend()), 0));
    EXPECT_TRUE(weigh_on_gpu(make, plain(sizes), Selection{}, backend()).empty());
  }
  EXPECT_TRUE(weigh_on_gpu(make, plain({.keys = 0}), {}, backend()).empty());
}

/// Tensor cores' kernels store two at a time where they can.
TEST(NarrowWeights, StayWithinRowsOfAnOddLength) {
  Factory make;
  const Call call = plain_call(make, {.queries = 70, .keys = 67}, DType::bf16);
  const ExpectedWeights expected(make, call);
  for (const std::optional<Selection>& chosen : {std::optional(Selection{}), {}}) {
    EXPECT_TRUE(expected.admits(weigh_on_gpu(make, call, chosen, sm80, {}, DType::f16), chosen));
  }
}

}  // namespace
}  // namespace rapt::test
