// Joining partial results.
#include <gtest/gtest.h>

#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/hosts.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

class Merging : public OnEachBackend {
 protected:
  static void merge_into(const Result& result, const std::vector<Result>& parts,
                         Layout layout = Layout::bshd) {
    std::vector<TensorView> outputs;
    std::vector<TensorView> lses;
    for (const Result& part : parts) {
      outputs.emplace_back(in_layout(part.out, layout));
      lses.emplace_back(part.lse);
    }
    merge(outputs, lses, in_layout(result.out, layout), {layout, result.lse, backend()});
  }

  Result state(double lse, DType dtype = DType::f16) {
    return {make.normal(dtype, {1, 1, 64}), make.filled(DType::f32, {1, 1}, lse)};
  }
};
INSTANTIATE_TEST_SUITE_P(, Merging, testing::ValuesIn(cpu_backends()), name_of_backend);

TEST_P(Merging, PartsOfACausalCallGivesTheWhole) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f64}) {
    Call call = plain_call(
        make, {.batch = {2, 1}, .queries = 18, .keys = 17, .heads = {2, 1}, .head = {4, 19}},
        dtype);
    call.options.causal = true;
    std::vector<Result> parts;
    for (const Range keys : {Range{0, 5}, Range{5, 5}, Range{5, 16}, Range{16, 17}}) {
      Call part = call;
      part.k = narrow(call.k, -3, keys);
      part.v = narrow(call.v, -3, keys);
      part.options.q_start = -1 - keys.begin;
      part.out_type = keys.begin == 0 ? DType::f64 : call.sum_type();
      run_into(parts.emplace_back(outputs_for(make, part, Strides::tangled)), part, backend());
    }
    const Expectation expected(call);
    for (const Layout layout : {Layout::bshd, Layout::bhsd}) {
      const Result result = outputs_for(make, call, Strides::tangled);
      merge_into(result, parts, layout);
      EXPECT_TRUE(expected.admits(result)) << name_of(dtype);
      EXPECT_TRUE(make.gaps_are_untouched(result.out));
    }
  }
}

TEST_P(Merging, EmptyPartsAddNothingWhateverTheyHold) {
  const Result empty = state(-infinity);
  fill(empty.out, not_a_number);
  const Result result = state(1);
  merge_into(result, {empty, empty});
  EXPECT_TRUE(is_all(result.out, 0));
  EXPECT_TRUE(is_all(result.lse, -infinity));
  const Result full = state(-3e38);
  merge_into(result, {empty, full, empty});
  EXPECT_TRUE(same_bits(result, full));
}

TEST_P(Merging, KeepsNanAndSurvivesHugeLogits) {
  const Result result = state(0);
  const Result larger = state(1e30);
  merge_into(result, {state(1e20), larger});
  EXPECT_TRUE(same_bits(result, larger));
  for (const double other : {-infinity, 0.0}) {
    merge_into(result, {state(not_a_number), state(other)});
    EXPECT_TRUE(is_all(result.out, not_a_number));
    EXPECT_TRUE(is_all(result.lse, not_a_number));
  }
}

TEST_P(Merging, InPlaceAndOnThreadsChangesNoBit) {
  const auto part = [&] {
    return Result{make.normal(DType::f32, {3, 40, 2, 5}), make.normal(DType::f32, {3, 2, 40})};
  };
  const Result sum = part();
  const Result more = part();
  const Result expected = part();
  merge_into(expected, {more, sum});
  const std::array<TensorView, 2> outputs{more.out, sum.out};
  const std::array<TensorView, 2> lses{more.lse, sum.lse};
  SerialHost{3, {backend()}}.merge({outputs, lses, sum.out}, {.lse = sum.lse});
  EXPECT_TRUE(same_bits(sum, expected));
}

TEST(Merges, RefuseBadInputBeforeWriting) {
  Factory make;
  const MutableTensorView both = make.poisoned(DType::f32, {4, 2, 5});
  const MutableTensorView out = narrow(both, 0, {0, 3});
  const TensorView part = make.normal(DType::f32, {3, 2, 5});
  const TensorView lse = make.normal(DType::f32, {2, 3});
  const auto with = [&](const TensorView& second, const TensorView& its_lse) {
    return [=] { merge({part, second}, {lse, its_lse}, out); };
  };
  EXPECT_TRUE(throws<ArgumentError>("at least one part", [&] { merge({}, {}, out); }));
  EXPECT_TRUE(throws<ArgumentError>("lses has 1", [&] { merge({part, part}, {lse}, out); }));
  EXPECT_TRUE(throws<ArgumentError>("outputs[1] has shape", with(both, lse)));
  EXPECT_TRUE(
      throws<ArgumentError>("lses[1] has shape", with(part, make.normal(DType::f32, {3, 2}))));
  EXPECT_TRUE(
      throws<ArgumentTypeError>("lses[1] is float16", with(part, make.copy(lse, DType::f16))));
  EXPECT_TRUE(throws<ArgumentTypeError>("outputs[1] is float8",
                                        with(make.poisoned(DType::f8_e4m3, part.shape), lse)));
  EXPECT_TRUE(throws<ArgumentError>("out overlaps outputs[1]", with(narrow(both, 0, {1, 4}), lse)));
  EXPECT_TRUE(
      throws<BackendError>("no such", [&] { merge({part}, {lse}, out, {.backend = "tpu"}); }));
  EXPECT_TRUE(is_untouched(both));
}

}  // namespace
}  // namespace rapt::test
