// Bad input gets an error of the right type, which names the argument and what came, before
// anything is written.
#include <gtest/gtest.h>

#include <utility>

#include "support/call.hpp"
#include "support/fixtures.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

class Validation : public testing::Test {
 protected:
  /// Expects an error from the call as the test has spoilt it, and then restores the call.
  template <class Expected = ArgumentError>
  testing::AssertionResult refuses(std::string_view words) {
    const Call bad_call = std::exchange(call, good_call_);
    const Result bad_result = std::exchange(result, good_result_);
    const auto by_call = throws<Expected>(words, [&] { run_into(bad_result, bad_call, backend_); });
    if (!by_call) return by_call;
    if (!is_untouched(good_result_.out) || !is_untouched(good_result_.lse)) {
      return testing::AssertionFailure() << "an output was written";
    }
    return throws<Expected>(words, [&] { plan_into(bad_result, bad_call, backend_, 1); });
  }

  template <class Expected = ArgumentError>
  testing::AssertionResult refuses(const Options& options, std::string_view words) {
    call.options = options;
    return refuses<Expected>(words);
  }

  /// Makes the call a packed one, of 5 queries and 7 keys.
  void pack(const TensorView& query_offsets, const TensorView& key_offsets) {
    call = plain_call(make, {.queries = 5, .keys = 7, .heads = {4, 2}, .head = {8, 6}});
    result.out = {result.out.data, DType::f32, {5, 4, 6}, {24, 6, 1}};
    result.lse = {result.lse.data, DType::f32, {4, 5}, {5, 1}};
    call.offsets = {query_offsets, key_offsets};
  }

  TensorView offsets(const std::vector<double>& values) {
    return make.of(DType::i64, {std::ssize(values)}, values);
  }
  MutableTensorView floats(const Dims& shape) { return make.filled(DType::f32, shape, 1); }
  MutableTensorView bools(const Dims& shape) { return make.filled(DType::boolean, shape, 1); }

  Factory make;
  Call call =
      plain_call(make, {.batch = {3}, .queries = 5, .keys = 7, .heads = {4, 2}, .head = {8, 6}});
  Result result = outputs_for(make, call);

 private:
  const std::string backend_ = cpu_backends().front();
  const Call good_call_ = call;
  const Result good_result_ = result;
};

TEST_F(Validation, AcceptsTheCallsThatTheOtherTestsSpoil) {
  EXPECT_NO_THROW(run_into(result, call, "reference"));
  pack(offsets({0, 2, 5}), offsets({0, 3, 7}));
  EXPECT_NO_THROW(run_into(result, call, "reference"));
}

TEST_F(Validation, RefusesShapesThatDoNotMatch) {
  call.q = floats({5, 8});
  EXPECT_TRUE(refuses("q has shape (5, 8); expected (batch..., tokens, heads, channels)"));
  call.k = floats({2, 7, 2, 8});
  EXPECT_TRUE(refuses("k has the batch shape (2,); expected q's, (3,)"));
  call.v = floats({7, 2, 6});
  EXPECT_TRUE(refuses("v has the batch shape ()"));
  call.k = floats({3, 7, 2, 9});
  EXPECT_TRUE(refuses("k has 9 channels; expected the 8 of q"));
  call.v = floats({3, 6, 2, 6});
  EXPECT_TRUE(refuses("v has 6 tokens; expected the 7 of k"));
  call.v = floats({3, 7, 1, 6});
  EXPECT_TRUE(refuses("v has 1 heads; expected the 2 of k"));
  result.out.shape[3] = 5;
  EXPECT_TRUE(refuses("out has shape (3, 5, 4, 5); expected (3, 5, 4, 6)"));
  result.lse.shape[2] = 4;
  EXPECT_TRUE(refuses("lse has shape (3, 4, 4); expected (3, 4, 5)"));
}

TEST_F(Validation, RefusesHeadCountsThatDoNotDivide) {
  for (const Index heads : {0, 3, 8}) {
    call.k = floats({3, 7, heads, 8});
    call.v = floats({3, 7, heads, 6});
    EXPECT_TRUE(refuses("q has 4 heads, which is not a multiple of the " + std::to_string(heads)));
  }
}

TEST_F(Validation, RefusesHeadSizesOutOfRange) {
  call.q = floats({3, 5, 4, 0});
  EXPECT_TRUE(refuses("q has shape (3, 5, 4, 0), so a head size of 0; expected 1 to 1024"));
  call.v = floats({3, 7, 2, 1025});
  EXPECT_TRUE(refuses("v has shape (3, 7, 2, 1025)"));
}

TEST_F(Validation, RefusesWrongTypes) {
  call.q.dtype = DType::i32;
  EXPECT_TRUE(refuses<ArgumentTypeError>("q is int32"));
  call.v.dtype = DType::f16;
  EXPECT_TRUE(refuses<ArgumentTypeError>("v is float16, but k is float32"));
  call.q.dtype = DType::bf16;
  EXPECT_TRUE(refuses<ArgumentTypeError>("q is bfloat16, but k and v are float32"));
  call.k = make.copy(call.k, DType::f64);
  call.v = make.copy(call.v, DType::f64);
  EXPECT_TRUE(refuses<ArgumentTypeError>("q is float32, but k and v are float64"));
  result.out.dtype = DType::u8;
  EXPECT_TRUE(refuses<ArgumentTypeError>("out is uint8"));
  result.lse.dtype = DType::f16;
  EXPECT_TRUE(refuses<ArgumentTypeError>("lse is float16; expected float32"));
}

TEST_F(Validation, RefusesOptionsOfWrongTypes) {
  using Wrong = ArgumentTypeError;
  EXPECT_TRUE(refuses<Wrong>({.q_start = TensorView(floats({3}))}, "q_start is float32"));
  EXPECT_TRUE(refuses<Wrong>({.key_mask = floats({3, 7})}, "key_mask is float32"));
  EXPECT_TRUE(refuses<Wrong>({.mask = floats({5, 7})}, "mask is float32; expected bool"));
  EXPECT_TRUE(refuses<Wrong>({.bias = {bools({5, 7})}}, "bias is bool"));
  EXPECT_TRUE(refuses<Wrong>({.bias = {floats({5, 7}), offsets({1})}}, "bias[1] is int64"));
  EXPECT_TRUE(refuses<Wrong>({.alibi = bools({4})}, "alibi is bool"));
  EXPECT_TRUE(refuses<Wrong>({.sinks = bools({4})}, "sinks is bool"));
}

TEST_F(Validation, RefusesOptionsOfWrongShapes) {
  EXPECT_TRUE(refuses({.q_start = offsets({0, 0})}, "q_start has shape (2,)"));
  EXPECT_TRUE(refuses({.key_mask = bools({3, 6})}, "key_mask has shape (3, 6)"));
  EXPECT_TRUE(refuses({.mask = bools({5, 8})}, "mask has shape (5, 8)"));
  EXPECT_TRUE(refuses({.mask = bools({3, 5, 7})}, "mask has shape (3, 5, 7)"));
  EXPECT_TRUE(refuses({.bias = {floats({3, 2, 5, 7})}}, "bias has shape (3, 2, 5, 7)"));
  EXPECT_TRUE(refuses({.bias = std::vector<TensorView>(9, floats({1, 1}))}, "bias has 9 arrays"));
  EXPECT_TRUE(refuses({.alibi = floats({2})}, "alibi has shape (2,)"));
  EXPECT_TRUE(refuses({.alibi = floats({2, 4})}, "alibi has shape (2, 4)"));
  EXPECT_TRUE(refuses({.sinks = floats({3, 4})}, "sinks has shape (3, 4)"));
}

TEST_F(Validation, RefusesNumbersOutOfRange) {
  EXPECT_TRUE(refuses({.window = {.left = -1}}, "window has a negative left side, -1"));
  EXPECT_TRUE(refuses({.causal = true, .window = {.right = -2}}, "negative right side, -2"));
  EXPECT_TRUE(refuses({.q_start = Index{INT64_MIN}}, "q_start is -9223372036854775808"));
  EXPECT_TRUE(refuses({.q_start = offsets({0, 0x1p60, 0})}, "q_start is 1152921504606846976"));
  EXPECT_TRUE(refuses({.key_mask = make.filled(DType::i32, {3, 7}, 2)}, "key_mask holds 2"));
  for (const double scale : {not_a_number, infinity, -1e39}) {
    EXPECT_TRUE(refuses({.scale = scale}, "scale is")) << scale;
  }
  for (const double softcap : {not_a_number, infinity, 0.0, -1.0, 1e-40}) {
    EXPECT_TRUE(refuses({.softcap = softcap}, "softcap is")) << softcap;
  }
}

TEST_F(Validation, RefusesBadDropout) {
  for (const double chance : {not_a_number, -0.1, 1.5}) {
    EXPECT_TRUE(refuses({.dropout = chance, .seed = 1}, "expected a probability from 0 to 1"));
  }
  EXPECT_TRUE(refuses({.dropout = 0.5}, "dropout is 0.5, but seed is absent"));
}

TEST_F(Validation, RefusesBadStatistics) {
  EXPECT_TRUE(refuses({.statistics = floats({3, 4, 5})}, "expected (3, 4, 5, 2)"));
  EXPECT_TRUE(refuses<ArgumentTypeError>({.statistics = make.poisoned(DType::f64, {3, 4, 5, 2})},
                                         "statistics is float64; expected float32"));
  const MutableTensorView over_out(result.out.data, DType::f32, {3, 4, 5, 2}, {40, 10, 2, 1});
  EXPECT_TRUE(refuses({.statistics = over_out}, "statistics overlaps out"));
}

TEST_F(Validation, RefusesBadOffsets) {
  const TensorView good = offsets({0, 2, 5});
  pack(offsets({0, 4, 2}), good);
  EXPECT_TRUE(refuses("cu_seqlens_q[2] is 2, after 4"));
  pack(offsets({-1, 2, 5}), good);
  EXPECT_TRUE(refuses("cu_seqlens_q[0] is -1"));
  pack(good, offsets({0, 7, 14}));
  EXPECT_TRUE(refuses("cu_seqlens_k[2] is 14; expected an offset from 0 to the 7 tokens of k"));
  pack(good, make.of(DType::u64, {3}, {0, 2, -1}));
  EXPECT_TRUE(refuses("cu_seqlens_k[2]"));
  pack(good, offsets({0, 7}));
  EXPECT_TRUE(refuses("cu_seqlens_k has 2 offsets; expected the 3 of cu_seqlens_q"));
  pack(offsets({}), good);
  EXPECT_TRUE(refuses("cu_seqlens_q has shape (0,)"));
  pack(floats({3}), good);
  EXPECT_TRUE(refuses<ArgumentTypeError>("cu_seqlens_q is float32"));
  call.offsets = {good, good};
  EXPECT_TRUE(refuses("q has shape (3, 5, 4, 8); expected (tokens, heads, channels)"));
  pack(good, good);
  EXPECT_TRUE(refuses({.mask = bools({2, 3})}, "mask has shape (2, 3)"));
}

TEST_F(Validation, RefusesMemoryThatCannotBeRead) {
  call.k.data = nullptr;
  EXPECT_TRUE(refuses("k has shape (3, 7, 2, 8) but a null address"));
  call.v.data = static_cast<std::byte*>(call.v.data) + 2;
  EXPECT_TRUE(refuses("v is misaligned"));
  call.q.strides = {8, 1};
  EXPECT_TRUE(refuses("q has shape (3, 5, 4, 8) and strides (8, 1)"));
  call.q.shape[1] = -5;
  EXPECT_TRUE(refuses("q has shape (3, -5, 4, 8)"));
  call.k.strides[1] = INT64_MIN;
  EXPECT_TRUE(refuses("k has shape (3, 7, 2, 8) and strides"));
  EXPECT_TRUE(refuses({.mask = TensorView(nullptr, DType::boolean, {5, 7}, {7, 1})}, "mask has"));
}

TEST_F(Validation, RefusesOtherDevices) {
  call.v.device = {DeviceKind::cuda, 1};
  EXPECT_TRUE(refuses("v is on cuda:1, but q is on cpu"));
  call.q.device = call.k.device = call.v.device = {DeviceKind::cuda};
  EXPECT_TRUE(refuses("out is on cpu, but q is on cuda:0"));
}

TEST_F(Validation, RefusesOutputsThatOverlap) {
  result.out.strides[0] = 0;
  EXPECT_TRUE(refuses("out has shape (3, 5, 4, 6) and strides (0, 24, 6, 1)"));
  result.out.data = call.q.data;
  EXPECT_TRUE(refuses("out overlaps q"));
  result.lse.data = call.v.data;
  EXPECT_TRUE(refuses("lse overlaps v"));
  result.lse.data = result.out.data;
  EXPECT_TRUE(refuses("lse overlaps out"));
  EXPECT_TRUE(refuses({.bias = {TensorView(result.out.data, DType::f32, {1, 1}, {0, 0})}},
                      "out overlaps bias"));
}

TEST_F(Validation, AcceptsAnOutputInterleavedWithAnInput) {
  const MutableTensorView both = floats({3, 5, 4, 14});
  call.q = narrow(both, -1, {0, 8});
  result.out = narrow(both, -1, {8, 14});
  EXPECT_NO_THROW(run_into(result, call, "reference"));
}

TEST(Shapes, TooManyAxesOrElementsAreErrors) {
  EXPECT_TRUE(throws<ArgumentError>("at most 12 axes", [] {
    Dims dims;
    for (int axis = 0; axis <= Dims::capacity; ++axis) dims.push_back(1);
  }));
  EXPECT_TRUE(throws<ArgumentError>("too many elements",
                                    [] { contiguous_strides({Index{1} << 32, Index{1} << 32}); }));
}

}  // namespace
}  // namespace rapt::test
