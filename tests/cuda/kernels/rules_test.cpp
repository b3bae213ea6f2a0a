// The promises that hold on every device: the same bits, NaN, empty rows and large sizes.
#include <array>
#include <cmath>

#include "core/argument.hpp"
#include "on_gpu.hpp"
#include "support/accuracy.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

RAPT_TEST_ON_EACH_GPU_BACKEND(SameBits);

TEST_P(SameBits, DoNotDependOnBatchMates) {
  Call packed = ragged({{1, 700}, {90, 150}, {0, 5}, {20, 1100}, {33, 0}, {3, 40}});
  packed.options.causal = true;
  const Gradients asked = usual_gradients(make, packed);
  const Training together = train_on_gpu(make, packed, asked, backend());
  for (const Member& member : members_of(packed)) {
    SCOPED_TRACE(member.number);
    const Call call = alone(packed, member);
    const auto own = [&](const Gradients& all) {
      return Gradients{.out = narrow(all.out, 0, member.queries),
                       .lse = narrow(present(all.lse), 1, member.queries),
                       .q = narrow(present(all.q), 0, member.queries),
                       .k = narrow(present(all.k), 0, member.keys),
                       .v = narrow(present(all.v), 0, member.keys)};
    };
    const Training apart = train_on_gpu(make, call, own(asked), backend());
    EXPECT_TRUE(same_bits(apart.result, rows_of(together.result, member.queries)));
    EXPECT_TRUE(same_bits(call, apart.gradients, own(together.gradients)));
  }
}

TEST_P(SameBits, DoNotDependOnWherePagesLieOrOnTheCachesRoom) {
  Call packed = ragged({{1, 1300}, {40, 100}, {4, 257}});
  packed.options.window.left = 900;
  const Result expected = run_on_gpu(make, packed, backend());
  for (const Index page_size : {0, 1, 16, 50}) {
    const CachedCall cached(make, packed, {page_size});
    EXPECT_TRUE(same_bits(run_on_gpu(make, cached, backend()), expected)) << page_size;
  }
}

RAPT_TEST_ON_EACH_GPU_BACKEND(Nan);

TEST_P(Nan, InKeysThatNoQuerySeesReachesNothing) {
  for (const int way : {0, 1, 2}) {
    SCOPED_TRACE(way);
    Call call = plain({.queries = 70, .keys = 150});
    const auto is_seen = [&](Index j) { return way == 0 ? j >= 70 && j < 143 : j % 7 != 3; };
    if (way == 0) {
      call.options = {.window = {5, 0}, .q_start = Index{75}};
      call.q = narrow(call.q, 0, {0, 68});
    } else if (way == 1) {
      call.options.key_mask =
          make.array(DType::boolean, {150}, [&](const Dims& at) { return is_seen(at[0]); });
    } else {
      call.options.bias = {make.array(
          DType::f32, {1, 150}, [&](const Dims& at) { return is_seen(at[1]) ? 0 : -infinity; })};
    }
    const Gradients asked = usual_gradients(make, call);
    const Training clean = train_on_gpu(make, call, asked, backend());
    for (Index j = 0; j < 150; ++j) {
      if (is_seen(j)) continue;
      fill(narrow(call.k, 0, {j, j + 1}), not_a_number);
      fill(narrow(call.v, 0, {j, j + 1}), j % 2 == 0 ? infinity : not_a_number);
    }
    const Training poisoned = train_on_gpu(make, call, asked, backend());
    EXPECT_TRUE(same_bits(poisoned.result, clean.result));
    for (auto Gradients::* const of : {&Gradients::q, &Gradients::k, &Gradients::v}) {
      EXPECT_EQ(values_of(present(poisoned.gradients.*of)),
                values_of(present(clean.gradients.*of)));
    }
  }
}

TEST_P(Nan, ThatARowSeesStaysInIt) {
  for (const Index queries : {1, 70}) {
    for (const auto array : {&Call::q, &Call::k, &Call::v}) {
      const Call call = plain({.queries = queries, .keys = 600});
      fill(narrow(call.*array, 0, {0, 1}), not_a_number);
      const Result result = run_on_gpu(make, call, backend());
      EXPECT_TRUE(is_all(make.copy(narrow(result.out, 0, {0, 1}), DType::f32), not_a_number));
    }
  }
}

/// The key lies inside a tile, so rows that see it share their products with rows that do not.
TEST_P(Nan, InAValueReachesOnlyTheRowsThatSeeIt) {
  for (const Index queries : {12, 40, 70}) {
    SCOPED_TRACE(queries);
    Call call = plain({.queries = queries, .keys = 90});
    call.options.causal = true;
    const Range blind{0, queries - 5};
    const Range seeing{queries - 5, queries};
    const Gradients asked = usual_gradients(make, call);
    const Training clean = train_on_gpu(make, call, asked, backend());
    const std::array garbage{not_a_number, infinity, -infinity};
    for (Index n = 0; n < 3; ++n) set(call.v, {85, 0, n}, garbage.at(n));
    const Training poisoned = train_on_gpu(make, call, asked, backend());

    const auto part = [](const TensorView& array, Range rows, Range channels = {0, 16}) {
      return narrow(narrow(array, 0, rows), -1, channels);
    };
    const TensorView out = poisoned.result.out;
    EXPECT_TRUE(same_bits(part(out, blind), part(clean.result.out, blind)));
    EXPECT_TRUE(same_bits(part(out, seeing, {3, 16}), part(clean.result.out, seeing, {3, 16})));
    for (Index n = 0; n < 3; ++n) EXPECT_TRUE(is_all(part(out, seeing, {n, n + 1}), garbage.at(n)));
    EXPECT_TRUE(same_bits(part(present(poisoned.gradients.q), blind),
                          part(present(clean.gradients.q), blind)));
  }
}

TEST_P(Nan, InAQueryOrItsGradientReachesOnlyTheKeysThatItSees) {
  Call call = plain({.queries = 70, .keys = 70});
  call.options.causal = true;
  Gradients asked = usual_gradients(make, call);
  const MutableTensorView grad_out = make.copy(asked.out, dtype());
  asked.out = grad_out;
  const Gradients clean = train_on_gpu(make, call, asked, backend()).gradients;
  fill(narrow(call.q, 0, {20, 21}), not_a_number);
  fill(narrow(grad_out, 0, {20, 21}), infinity);
  const Gradients poisoned = train_on_gpu(make, call, asked, backend()).gradients;
  for (auto Gradients::* const of : {&Gradients::k, &Gradients::v}) {
    EXPECT_TRUE(is_all(narrow(present(poisoned.*of), 0, {0, 21}), not_a_number));
    EXPECT_TRUE(same_bits(narrow(present(poisoned.*of), 0, {21, 70}),
                          narrow(present(clean.*of), 0, {21, 70})));
  }
}

TEST_P(Nan, InAnEmptyRowsQueryOrGradientReachesNothing) {
  Call call = plain({.queries = 70, .keys = 40});
  call.options.causal = true;
  Gradients asked = usual_gradients(make, call);
  const MutableTensorView upstream = make.copy(asked.out, dtype());
  asked.out = upstream;
  const Training clean = train_on_gpu(make, call, asked, backend());
  fill(narrow(call.q, 0, {0, 30}), not_a_number);
  fill(narrow(upstream, 0, {0, 30}), not_a_number);
  const Training poisoned = train_on_gpu(make, call, asked, backend());
  EXPECT_TRUE(same_bits(poisoned.result, clean.result));
  EXPECT_TRUE(same_bits(call, poisoned.gradients, clean.gradients));
  EXPECT_TRUE(is_all(narrow(poisoned.result.out, 0, {0, 30}), 0));
  EXPECT_TRUE(is_all(narrow(poisoned.result.lse, 1, {0, 30}), -infinity));
  EXPECT_TRUE(is_all(narrow(present(poisoned.gradients.q), 0, {0, 30}), 0));
}

RAPT_TEST_ON_EACH_GPU_BACKEND(Extremes);

TEST_P(Extremes, ScoresNearTheTopOfTheRangeKeepTheirWeights) {
  for (const Index queries : {2, 70}) {
    Call call = plain({.queries = queries, .keys = 300});
    fill(call.q, 3e17);
    fill(call.k, 7e17);
    fill(call.v, 2);
    call.options.scale = 0.3;
    Gradients asked = usual_gradients(make, call);
    asked.out = make.filled(dtype(), call.out_shape(), 300);
    const Training training = train_on_gpu(make, call, asked, backend());
    for (const double x : values_of(training.result.out)) ASSERT_NEAR(x, 2, 1e-6);
    for (const double x : values_of(present(training.gradients.v))) {
      ASSERT_NEAR(x / static_cast<double>(queries), 1, 1e-5 + epsilon_of(dtype()));
    }
  }
}

TEST_P(Extremes, ScalesThatTheExponentCannotTakeAreAccurate) {
  for (const double scale : {-0.3, 0.0, 1e-30}) {
    Call call = plain({.queries = 70, .keys = 70});
    call.options = {.causal = true, .scale = scale};
    EXPECT_TRUE(is_accurate_on_gpu(make, call, usual_gradients(make, call), backend())) << scale;
  }
}

/// One channel adds a ramp to the scores, so that each row's maximum rises in every tile, by more
/// than the softmax's headroom or by less, and passes the size at which it is subtracted apart.
TEST_P(Extremes, RisingScoresAreAccurateOnBothSidesOfAHugeMaximum) {
  for (const double first : {0.0, 1000.0, -1060.0}) {
    Call call = plain({.queries = 70, .keys = 200});
    call.options = {.causal = true, .scale = 0.25};
    for (Index i = 0; i < 70; ++i) {
      set(call.q, {i, 0, 0}, 4);
      set(call.q, {i, 0, 1}, static_cast<double>(i % 7) / 4);
    }
    for (Index j = 0; j < 200; ++j) {
      set(call.k, {j, 0, 0}, first);
      set(call.k, {j, 0, 1}, static_cast<double>(j));
    }
    EXPECT_TRUE(is_accurate_on_gpu(make, call, usual_gradients(make, call), backend())) << first;
  }
}

/// With one key a row's lse is its capped score, which is held to the accuracy of float32.
TEST_P(Extremes, ASoftCapIsExactFromTinyScoresToSaturation) {
  constexpr Index queries = 400;
  Call call = plain({.queries = queries});
  call.options = {.scale = 1.0, .softcap = 50.0};
  fill(call.q, 0);
  fill(call.k, 1);
  const auto score = [&](Index i) { return get(call.q, {i, 0, 0}); };
  for (Index i = 0; i < queries; ++i) {
    set(call.q, {i, 0, 0}, (i % 2 == 0 ? 1 : -1) * 1e-3 * std::pow(1.04, i));
  }
  const Result result = run_on_gpu(make, call, backend());
  for (Index i = 0; i < queries; ++i) {
    const double exact = 50 * std::tanh(score(i) / 50);
    ASSERT_NEAR(get(result.lse, {0, i}), exact, 4 * 0x1p-23 * std::abs(exact)) << score(i);
  }
}

TEST_P(Extremes, PositionsFarBeyond32BitsAreExact) {
  Call call = plain({.queries = 70, .keys = 40});
  constexpr Index far = Index{1} << 50;
  call.options = {.window = {.left = far + 20}, .q_start = far};
  EXPECT_TRUE(is_accurate_on_gpu(make, call, usual_gradients(make, call), backend()));
}

TEST_P(Extremes, CallsWithNoPairsWriteZeros) {
  for (const Sizes& sizes : {Sizes{.queries = 0, .keys = 70}, Sizes{.queries = 70, .keys = 0},
                             Sizes{.batch = {0}}, Sizes{.keys = 3, .heads = {0, 2}}}) {
    Call call = plain(sizes);
    call.options.sinks = make.normal(DType::f32, {sizes.heads.query});
    EXPECT_TRUE(is_accurate_on_gpu(make, call, usual_gradients(make, call), backend()));
  }
}

TEST(Grids, HoldMoreSequencesOrHeadsThanSixteenBitsCount) {
  constexpr Index many = 65'537;
  Factory make;
  // With no keys each row's lse is its sink, which shows that the right block wrote it.
  Call call = plain_call(make, {.keys = 0, .heads = {many, many}, .head = {1, 1}});
  call.options.sinks = make.normal(DType::f32, {many});
  EXPECT_EQ(values_of(run_on_gpu(make, call, generic).lse), values_of(*call.options.sinks));
  call = plain_call(make, {.batch = {many}, .keys = 0, .head = {1, 1}});
  EXPECT_TRUE(is_all(run_on_gpu(make, call, generic).lse, -infinity));
}

TEST(BiasGradient, KeepsItsOwnNarrowTypeWhereNoPairsShareIt) {
  Factory make;
  Call call = plain_call(make, {.queries = 70, .keys = 90}, DType::bf16);
  call.options = {.causal = true, .bias = {make.normal(DType::bf16, {70, 90})}};
  Gradients asked{.out = make.normal(DType::bf16, call.out_shape())};
  asked.bias = {make.poisoned(DType::bf16, {70, 90})};
  EXPECT_TRUE(is_accurate_on_gpu(make, call, asked, sm80));
}

}  // namespace
}  // namespace rapt::test
