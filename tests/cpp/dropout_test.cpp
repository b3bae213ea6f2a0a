// Which pairs dropout keeps, and what it does to them.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

constexpr Index queries = 30;
constexpr Index keys = 128;

class Dropouts : public OnEachBackend {
 protected:
  Result dropping(double chance, std::uint64_t seed, const std::string& on = backend()) {
    call.options.dropout = chance;
    call.options.seed = seed;
    return run(make, call, on);
  }

  /// Every score is 0 and V is the identity, so each row of out is that row's weights.
  Call call{.q = make.filled(DType::f32, {2, queries, 2, 1}, 0),
            .k = make.filled(DType::f32, {2, keys, 1, 1}, 1),
            .v = make.array(DType::f32, {2, keys, 1, keys},
                            [](const Dims& at) { return at[1] == at[3] ? 1 : 0; })};
};
INSTANTIATE_TEST_SUITE_P(, Dropouts, testing::ValuesIn(cpu_backends()), name_of_backend);

/// Whether `count` is within five standard deviations of `chance` of `trials`.
testing::AssertionResult is_likely(Index count, std::size_t trials, double chance) {
  const double mean = chance * static_cast<double>(trials);
  const double deviations = (static_cast<double>(count) - mean) / std::sqrt(mean * (1 - chance));
  return testing::AssertionResult(std::abs(deviations) < 5) << count << " of " << trials;
}

/// Whether two patterns of a chance of one half agree only as often as independent ones do.
testing::AssertionResult are_unrelated(const TensorView& one, const TensorView& other) {
  const std::vector<double> a = values_of(one);
  const std::vector<double> b = values_of(other);
  Index agreements = 0;
  for (std::size_t i = 0; i < a.size(); ++i) agreements += a[i] == b[i] ? 1 : 0;
  return is_likely(agreements, a.size(), 0.5);
}

TEST_P(Dropouts, DropTheirShareAndScaleTheRestButNotLse) {
  const Result whole = run(make, call, backend());
  const Result result = dropping(0.75, 1);
  const std::vector<double> weights = values_of(result.out);
  const Index dropped = std::count(weights.begin(), weights.end(), 0);
  EXPECT_TRUE(is_likely(dropped, weights.size(), 0.75));
  EXPECT_EQ(std::count(weights.begin(), weights.end(), 4.0 / keys), std::ssize(weights) - dropped);
  EXPECT_TRUE(same_bits(result.lse, whole.lse));
}

TEST_P(Dropouts, TakeTheirSeedFromAnArrayToo) {
  const Result expected = dropping(0.5, 77);
  call.options.seed.reset();
  call.options.seed_array = make.filled(DType::i32, {1}, 77);
  EXPECT_TRUE(same_bits(run(make, call, backend()), expected));
}

TEST_P(Dropouts, DifferAlongEveryAxisAndBetweenSeeds) {
  const TensorView out = dropping(0.5, 1).out;
  for (int axis = 0; axis < out.rank(); ++axis) {
    const Index size = out.shape[axis];
    EXPECT_TRUE(are_unrelated(narrow(out, axis, {0, size - 1}), narrow(out, axis, {1, size})))
        << "axis " << axis;
  }
  EXPECT_TRUE(are_unrelated(out, dropping(0.5, 1 + (std::uint64_t{1} << 63)).out));
}

TEST_P(Dropouts, FollowAQuerysPositionAndNotItsPlaceInTheCall) {
  const TensorView all = dropping(0.5, 1, "reference").out;
  call.q = narrow(call.q, 1, {queries - 3, queries});
  EXPECT_TRUE(same_bits(dropping(0.5, 1).out, narrow(all, 1, {queries - 3, queries})));
}

TEST_P(Dropouts, LeaveOnlyZerosAtAChanceOfOne) {
  call = plain_call(make, {.queries = 9, .keys = 70});
  EXPECT_TRUE(is_all(dropping(1, 1).out, 0));
  Gradients asked = all_gradients(make, call);
  asked.lse.reset();
  for (const Wanted& wanted : wanted_of(call, differentiate(make, call, asked, backend()))) {
    EXPECT_TRUE(is_all(present(wanted.gradient), 0)) << wanted.name;
  }
}

}  // namespace
}  // namespace rapt::test
