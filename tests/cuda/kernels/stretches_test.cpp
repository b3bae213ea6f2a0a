// Stretches of keys, whose merged states and summed gradients must be the whole call's.
#include <algorithm>

#include "base/text.hpp"
#include "cases.hpp"
#include "core/argument.hpp"
#include "stretch.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/hosts.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

PartialResult on(OnGpu& gpu, const PartialResult& result) {
  return {gpu.output(result.out), gpu.output(result.statistics)};
}

/// Into the first part's place.
void merge_on(OnGpu& gpu, const std::vector<PartialResult>& parts, const MutableTensorView& lse) {
  std::vector<TensorView> outputs;
  std::vector<TensorView> statistics;
  for (const PartialResult& part : parts) {
    outputs.emplace_back(on(gpu, part).out);
    statistics.emplace_back(on(gpu, part).statistics);
  }
  const PartialResult first = on(gpu, parts.front());
  SerialHost().merge({outputs, statistics, first.out, first.statistics},
                     {.lse = gpu.output(lse), .stream = {gpu.stream().handle()}});
}

/// Adds a stretch's gradient to the whole call's, along whose other axes it lies as it is.
void add_to(const MutableTensorView& total, const TensorView& part, Index first_key) {
  for_each_index(part.shape, [&](const Dims& at) {
    Dims to = at;
    for (int axis = 0; axis < to.size(); ++axis) {
      if (part.shape[axis] != total.shape[axis]) to[axis] += first_key;
    }
    set(total, to, get(total, to) + get(part, at));
  });
}

/// Both passes, as a ring runs them. The gradients are summed in float64.
Training train_in_stretches(Factory& make, const Call& whole, const Gradients& asked,
                            const std::vector<Range>& cuts, const Case& each) {
  OnGpu gpu(each.card);
  const Call moved = gpu(whole);
  std::vector<Stretch> stretches;
  std::vector<PartialResult> parts;
  for (const Range keys : cuts) {
    Stretch& stretch = stretches.emplace_back(stretch_of(moved, keys));
    if (stretches.size() > 1) stretch.call.options.sinks.reset();  // A sink counts once.
    stretch.attend_into(on(gpu, parts.emplace_back(partial_result_for(make, whole))), each.backend);
  }
  const Result result{parts.front().out, outputs_for(make, whole).lse};
  merge_on(gpu, parts, result.lse);

  std::vector<Gradients> shares;
  for (const Stretch& stretch : stretches) {
    Gradients& share = shares.emplace_back(all_gradients(make, stretch.call));
    share.out = asked.out;
    share.lse = asked.lse;
    stretch.differentiate_into(gpu(share), on(gpu, parts.front()), each.backend);
  }
  gpu.finish();

  const Gradients totals = renewed(make, asked, DType::f64);
  const std::vector<Wanted> all = wanted_of(whole, totals);
  for (const Wanted& total : all) {
    if (total.gradient) fill(*total.gradient, 0);
  }
  for (std::size_t n = 0; n < cuts.size(); ++n) {
    auto total = all.begin();
    for (const Wanted& share : wanted_of(stretches[n].call, shares[n])) {
      if (share.gradient) add_to(present(total->gradient), *share.gradient, cuts[n].begin);
      ++total;
    }
  }
  return {result, totals};
}

/// The dense cases whose results have the type of sums, as a stretch's do. They need no new
/// variant.
std::vector<std::size_t> cases_of_stretches() {
  std::vector<std::size_t> numbers;
  for (std::size_t n = 0; n < cases().size(); ++n) {
    const Case& each = cases()[n];
    if (each.is_cached() || each.has("packed")) continue;
    if (each.has("mixed") || each.dtype == DType::f64) numbers.push_back(n);
  }
  return numbers;
}

class Stretches : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, Stretches, testing::ValuesIn(cases_of_stretches()),
                         [](const auto& each) { return name_of(cases()[each.param]); });

TEST_P(Stretches, GiveTheWholeCallsOutputAndGradients) {
  const Case& each = cases()[GetParam()];
  for (int seed = 0; seed < seeds() && !HasFailure(); ++seed) {
    Draw draw(each, seed);
    Factory& make = draw.make;
    const Call& call = draw.drawn.call;
    const Index keys = call.key_tokens();
    const Index one = make.random().between(0, keys / 2);
    const Index two = make.random().between(one, keys);
    SCOPED_TRACE(text("seed ", seed, ", cut at ", one, " and ", two, ": ", summary_of(call)));
    const Gradients asked = all_gradients(make, call);
    const Training ring =
        train_in_stretches(make, call, asked, {{one, two}, {two, keys}, {0, one}}, each);
    const Expectation expected(call, asked);
    EXPECT_TRUE(expected.admits(ring.result));
    EXPECT_TRUE(expected.admits_gradients(ring.gradients));
  }
}

TEST(StretchList, HasTheOptionsThatNumberOrCutKeysOnEachBackEnd) {
  for (const std::string_view backend : {sm90, sm80, generic}) {
    for (const char* option :
         {"key_mask", "function", "blocks", "alibi", "bias", "score_mod", "dropout", "starts"}) {
      const auto covers = [&](std::size_t n) {
        return cases()[n].backend == backend && cases()[n].has(option);
      };
      EXPECT_TRUE(std::ranges::any_of(cases_of_stretches(), covers)) << option << ", " << backend;
    }
  }
}

TEST(MergesOfStatistics, KeepSumsThatAnLseWouldRoundAwayAndTheNanOfARowWithNoMaximum) {
  Factory make;
  const auto part = [&](const std::vector<double>& out, const std::vector<double>& statistics) {
    return PartialResult{make.of(DType::f32, {3, 1, 1}, out),
                         make.of(DType::f32, {1, 3, 2}, statistics, Strides::tangled)};
  };
  const std::vector parts = {part({1, not_a_number, 1}, {0x1p100, 3, -infinity, 0, 0, 1}),
                             part({5, 7, 0}, {0x1p100, 1, -infinity, 0, -infinity, not_a_number})};
  OnGpu gpu;
  merge_on(gpu, parts, make.poisoned(DType::f32, {1, 3}));
  gpu.finish();
  const auto [out, statistics] = parts.front();
  EXPECT_EQ(values_of(narrow(out, 0, {0, 2})), (std::vector<double>{2, 0}));
  EXPECT_EQ(values_of(narrow(statistics, 1, {0, 2})),
            (std::vector<double>{0x1p100, 4, -infinity, 0}));
  EXPECT_TRUE(std::isnan(get(out, {2, 0, 0})) && std::isnan(get(statistics, {0, 2, 1})));
}

TEST(StretchLimits, KeysAreNumberedUpToTheLimitAndRefusedPastIt) {
  constexpr Index limit = Index{1} << 29;
  Factory make;
  Call call = plain_call(make, {.queries = 70, .keys = 90});
  call.options = {.causal = true, .q_start = limit - 75};
  OnGpu gpu;
  const PartialResult result = partial_result_for(make, call);
  const auto attend_from = [&](Index first_key) {
    Stretch{gpu(call), first_key}.attend_into(on(gpu, result), generic);
    gpu.finish();
  };
  EXPECT_TRUE(throws<BackendError>(text("has ", limit + 1), [&] { attend_from(limit - 89); }));
  attend_from(limit - 90);
  call.options.q_start = Index{15};
  EXPECT_TRUE(Expectation(call).out().admits(result.out));
}

TEST(StretchLimits, ABlockMaskMustCoverTheLastKeysNumber) {
  Factory make;
  Call call = plain_call(make, {.queries = 2, .keys = 90}, DType::f32);
  // Positions that lie on the GPU leave the check to it.
  call.options = {.q_start = TensorView(make.filled(DType::i32, {}, 5)),
                  .mask = BlockMask([](Arg, Arg, Arg p, Arg j) { return j != p; }, 7, 100)};
  OnGpu gpu;
  const PartialResult result = partial_result_for(make, call);
  const auto attend_from = [&](Index first_key) {
    Stretch{gpu(call), first_key}.attend_into(on(gpu, result), generic);
    gpu.finish();
  };
  attend_from(10);
  EXPECT_TRUE(throws<ArgumentError>("and keys [0, 101)", [&] { attend_from(11); }));
  EXPECT_TRUE(std::isnan(get(result.out, {0, 0, 0})));
}

}  // namespace
}  // namespace rapt::test
