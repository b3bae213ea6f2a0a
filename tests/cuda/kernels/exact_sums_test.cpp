// Deterministic gradients of broadcast biases and of tables. The emulator runs each launch's blocks
// in a new order, as a GPU may.
#include <numeric>

#include "base/text.hpp"
#include "on_gpu.hpp"
#include "support/accuracy.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

/// One bias is shared by all heads and rows, one by none, and every block reads the table.
Call sharing_call(Factory& make, DType dtype) {
  Call call = plain_call(make, {.batch = {3}, .queries = 70, .keys = 40, .heads = {2, 2}}, dtype);
  const DType sum_type = call.sum_type();
  call.options.bias = {make.normal(sum_type, {1, 40}), make.normal(sum_type, {3, 2, 70, 40})};
  const MutableTensorView table = make.normal(sum_type, {4});
  call.set_score_mod(
      {"a term for each j % 4",
       [=](const Expr& score, const TracedPair& at) { return score + Table(table)[at.j % 4]; },
       [=](double score, const Pair& at) {
         return Modified{score + get(table, {at.j % 4}), 1, {{table.data, {at.j % 4}, 1}}};
       }});
  return call;
}

struct Kind {
  const char* backend;
  DType dtype;
};

class ExactSums : public testing::TestWithParam<Kind> {};
INSTANTIATE_TEST_SUITE_P(, ExactSums,
                         testing::Values(Kind{sm90, DType::bf16}, Kind{sm80, DType::bf16},
                                         Kind{generic, DType::f32}, Kind{generic, DType::f64}),
                         [](const auto& each) {
                           return text(each.param.backend + sizeof "cuda", "_", each.param.dtype);
                         });

TEST_P(ExactSums, AreAccurateAndHaveTheSameBitsAtEachRun) {
  const auto [backend, dtype] = GetParam();
  Factory make;
  const Call call = sharing_call(make, dtype);
  Gradients asked = usual_gradients(make, call);
  asked.k = asked.v = std::nullopt;
  // A float32 gradient would round away most of what the order changes in a table's float64 sums.
  asked.tables = {make.poisoned(DType::f64, {4})};
  asked.deterministic = true;
  const Gradients first = train_on_gpu(make, call, asked, backend).gradients;
  EXPECT_TRUE(Expectation(call, asked).admits_gradients(first));
  for (int run = 0; run < 3; ++run) {
    EXPECT_TRUE(same_bits(call, train_on_gpu(make, call, asked, backend).gradients, first));
  }
}

TEST(FloatSums, VaryWithTheOrderOfBlocks) {
  if (!is_stand_in()) GTEST_SKIP() << "A real GPU may keep to one order.";
  Factory make;
  const Call call = sharing_call(make, DType::f64);
  Gradients asked = usual_gradients(make, call);
  asked.k = asked.v = std::nullopt;
  const Gradients first = train_on_gpu(make, call, asked, generic).gradients;
  bool bias_varies = false;
  bool table_varies = false;
  for (int run = 0; run < 20 && !(bias_varies && table_varies); ++run) {
    const Gradients next = train_on_gpu(make, call, asked, generic).gradients;
    bias_varies |= !same_bits(present(next.bias[0]), present(first.bias[0]));
    table_varies |= !same_bits(present(next.tables[0]), present(first.tables[0]));
  }
  EXPECT_TRUE(bias_varies);
  EXPECT_TRUE(table_varies);
}

/// Each sequence has one pair, whose gradient is that of its lse. So the shared bias and the
/// table's first entry both get the sum of `terms`.
void expect_sum(const std::vector<double>& terms, double expected) {
  SCOPED_TRACE(testing::PrintToString(terms));
  Factory make;
  const Index count = std::ssize(terms);
  Call call = sharing_call(make, DType::f64);
  const Call pairs = plain_call(make, {.batch = {count}}, DType::f64);
  call.q = pairs.q;
  call.k = pairs.k;
  call.v = pairs.v;
  call.options.bias = {make.normal(DType::f64, {1, 1}), make.normal(DType::f64, {count, 1, 1, 1})};
  Gradients asked = usual_gradients(make, call);
  asked.out = make.filled(DType::f64, call.out_shape(), 0);
  asked.lse = make.of(DType::f64, call.lse_shape(), terms);
  asked.k = asked.v = std::nullopt;
  asked.deterministic = true;
  const Gradients found = train_on_gpu(make, call, asked, generic).gradients;
  EXPECT_TRUE(is_all(present(found.bias[0]), expected));
  EXPECT_TRUE(is_all(narrow(present(found.tables[0]), 0, {0, 1}), expected));
  EXPECT_TRUE(is_all(narrow(present(found.tables[0]), 0, {1, 4}), 0));
}

TEST(ExactSum, KeepsWhatAFloatSumWouldLose) {
  expect_sum({1, 0x1p-60, -1}, 0x1p-60);
  expect_sum({1, -0x1p-63, -1}, -0x1p-63);
  expect_sum({1, -0x1p-64, -0x1p-900}, 1);
  expect_sum({0, -0.0}, 0);
}

TEST(ExactSum, CarriesAndBorrows) {
  for (const double sign : {1, -1}) {
    expect_sum(std::vector(4, sign), 4 * sign);
    expect_sum(std::vector(9, 1.75 * sign), 15.75 * sign);
  }
  Random random(1);
  std::vector<Index> whole(60);
  for (Index& each : whole) each = random.between(-(Index{1} << 46), Index{1} << 46);
  expect_sum({whole.begin(), whole.end()},
             static_cast<double>(std::reduce(whole.begin(), whole.end())));
}

TEST(ExactSum, SpansTheRangeOfDoubles) {
  expect_sum({0x1p-1074, 0x1p-1073, -0x1p-1070}, -13 * 0x1p-1074);
  expect_sum({0x1p-1022, -0x1p-1074}, 0x1p-1022 - 0x1p-1074);
  expect_sum({0x1p1023, 0x1p1023, -0x1.8p1023}, 0x1p1022);
  expect_sum({-0x1p1023, -0x1p1023}, -infinity);
}

TEST(ExactSum, OfInfinitiesAndNanIsThatOfFloats) {
  expect_sum({1, infinity, -1e300, infinity}, infinity);
  expect_sum({1, -infinity}, -infinity);
  expect_sum({infinity, 2, -infinity}, not_a_number);
  expect_sum({3, not_a_number, infinity}, not_a_number);
}

}  // namespace
}  // namespace rapt::test
