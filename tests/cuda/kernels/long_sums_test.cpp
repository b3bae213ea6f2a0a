// Tensor cores round toward zero, so one accumulator for a whole sequence would drift low. The
// terms here have one sign on average, which makes a drift add up and their own rounding cancel.
#include <algorithm>
#include <cmath>

#include "cases.hpp"
#include "support/accuracy.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

struct Subject {
  const char* backend;
  DType dtype;
  /// As a share of the largest entry. The accuracy bound allows more: half a unit in the last place
  /// of a 16-bit type, and in float32 the plain formula's error on top of a unit or more.
  double allowed;
};

class LongSums : public testing::TestWithParam<Subject> {
 protected:
  /// One accumulator would err by more than is allowed even at the lesser length.
  static Index length() { return is_whole_matrix() ? 1'048'576 + 40 : 40'000; }

  MutableTensorView around(double mean, double spread, const Dims& shape) {
    const MutableTensorView noise = make.normal(DType::f32, shape);
    return make.array(GetParam().dtype, shape,
                      [&](const Dims& at) { return mean + spread * get(noise, at); });
  }

  /// K is V less its mean, so that the terms of dQ are squares.
  Call call_of(Index queries, Index keys, Index group = 1) {
    const MutableTensorView k = around(0, 1, {keys, 1, 8});
    return {.q = around(0.1, 0.1, {queries, group, 8}),
            .k = k,
            .v = make.array(k.dtype, k.shape, [&](const Dims& at) { return 1 + get(k, at); }),
            .out_type = DType::f32};
  }

  Gradients request_for(const Call& call) {
    Gradients asked = all_gradients(make, call);
    asked.out = around(1, 0.5, call.out_shape());
    asked.lse.reset();
    return asked;
  }

  /// The A100 rounds twice in each product, and so drifts the most.
  static Card card() {
    return std::string_view(GetParam().backend) == sm90 ? Card::h100 : Card::a100;
  }

  Training train(const Call& call, const Gradients& asked) {
    return train_on_gpu(make, call, asked, GetParam().backend, card());
  }

  static void expect_close(const TensorView& actual, const TensorView& exact, const char* name) {
    const std::vector<double> wanted = values_of(exact);
    const double largest =
        std::abs(std::ranges::max(wanted, {}, [](double x) { return std::abs(x); }));
    EXPECT_LE((Tolerance{name, wanted}.error_of(actual)), GetParam().allowed * largest) << name;
  }

  Gradients exact_gradients(const Call& call, const Gradients& asked) {
    return differentiate(make, widened(make, call), renewed(make, asked, DType::f64), "reference");
  }

  Factory make;
};

INSTANTIATE_TEST_SUITE_P(, LongSums,
                         testing::Values(Subject{sm90, DType::f16, 2e-4},
                                         Subject{sm80, DType::f16, 2e-4},
                                         Subject{generic, DType::f32, 2e-6}),
                         [](const auto& each) { return each.param.backend + sizeof "cuda"; });

TEST_P(LongSums, OverKeysDoNotDrift) {
  const Call call = call_of(65, length());
  Gradients asked = request_for(call);
  asked.k.reset();
  asked.v.reset();
  const Training training = train(call, asked);
  expect_close(training.result.out, run(make, widened(make, call), "reference").out, "out");
  expect_close(present(training.gradients.q), present(exact_gradients(call, asked).q), "dQ");
}

TEST_P(LongSums, OverTheKeysOfDecodingDoNotDrift) {
  const Call call = call_of(1, length());
  expect_close(run_on_gpu(make, call, GetParam().backend, card()).out,
               run(make, widened(make, call), "reference").out, "out");
}

/// No head alone has enough queries to be parked.
TEST_P(LongSums, OverQueriesAndTheirHeadsDoNotDrift) {
  const Index group = is_whole_matrix() ? 1 : 8;
  const Call call = call_of(length() / group, 8, group);
  Gradients asked = request_for(call);
  asked.q.reset();
  const Gradients gradients = train(call, asked).gradients;
  const Gradients exact = exact_gradients(call, asked);
  expect_close(present(gradients.k), present(exact.k), "dK");
  expect_close(present(gradients.v), present(exact.v), "dV");
}

}  // namespace
}  // namespace rapt::test
