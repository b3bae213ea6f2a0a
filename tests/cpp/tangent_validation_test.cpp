// The tangent passes refuse bad arguments as the others do, before anything is written.
#include <gtest/gtest.h>

#include <functional>

#include "support/fixtures.hpp"
#include "support/tangents.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

class TangentValidation : public testing::Test {
 protected:
  struct Arguments {
    Call call;
    Saved saved;
    Tangents tangents;
    Gradients gradients;
  };
  using Spoil = std::function<void(Arguments&)>;

  Arguments spoilt_by(const Spoil& spoil) {
    Call call{.q = floats({3, 5, 4, 8}), .k = floats({3, 7, 2, 8}), .v = floats({3, 7, 2, 6})};
    call.options = {.bias = {floats({5, 7})}, .sinks = floats({4})};
    const Table gains(floats({4}));
    const Table heads(make.filled(DType::i32, {4}, 1));
    call.options.score_mod = [&](Arg s, Arg, Arg h, Arg, Arg) { return s * gains[heads[h]]; };
    Arguments a{call,
                {floats({3, 5, 4, 6}), floats({3, 4, 5, 2})},
                all_tangents(make, call),
                all_gradients(make, call)};
    spoil(a);
    return a;
  }

  template <class Expected = ArgumentError>
  testing::AssertionResult backward_refuses(std::string_view words, const Spoil& spoil) {
    const Arguments a = spoilt_by(spoil);
    const auto verdict = throws<Expected>(
        words, [&] { differentiate_into(a.gradients, a.tangents, a.saved, a.call, backend); });
    if (is_untouched(present(a.gradients.v))) return verdict;
    return testing::AssertionFailure() << "a gradient was written";
  }

  template <class Expected = ArgumentError>
  testing::AssertionResult both_refuse(std::string_view words, const Spoil& spoil) {
    const Arguments a = spoilt_by(spoil);
    const auto verdict =
        throws<Expected>(words, [&] { push_forward_into(a.tangents, a.saved, a.call, backend); });
    if (!is_untouched(a.tangents.lse))
      return testing::AssertionFailure() << "a tangent was written";
    return verdict ? backward_refuses<Expected>(words, spoil) : verdict;
  }

  MutableTensorView floats(const Dims& shape) { return make.filled(DType::f32, shape, 1); }

  /// A contiguous array that begins where `other` does.
  static MutableTensorView over(const TensorView& other, const Dims& shape) {
    return {const_cast<void*>(other.data), DType::f32, shape, contiguous_strides(shape)};
  }

  const std::string backend = cpu_backends().front();
  Factory make;
};

TEST_F(TangentValidation, AcceptsTheCallThatTheOtherTestsSpoil) {
  const Arguments a = spoilt_by([](Arguments& /*a*/) {});
  EXPECT_NO_THROW(push_forward_into(a.tangents, a.saved, a.call, backend));
  EXPECT_NO_THROW(differentiate_into(a.gradients, a.tangents, a.saved, a.call, backend));
}

TEST_F(TangentValidation, RefusesATangentOfAnotherShapeOrType) {
  EXPECT_TRUE(
      both_refuse("the tangent of k", [&](auto& a) { a.tangents.k = floats({3, 7, 4, 8}); }));
  EXPECT_TRUE(
      both_refuse("the tangent of bias", [&](auto& a) { a.tangents.bias = {floats({1, 7})}; }));
  EXPECT_TRUE(
      both_refuse("the tangent of out", [&](auto& a) { a.tangents.out = floats({3, 5, 4, 8}); }));
  EXPECT_TRUE(both_refuse<ArgumentTypeError>("the tangent of q is bfloat16", [&](auto& a) {
    a.tangents.q = make.normal(DType::bf16, a.call.q.shape);
  }));
  EXPECT_TRUE(both_refuse<ArgumentTypeError>("the tangent of lse", [&](auto& a) {
    a.tangents.lse = make.poisoned(DType::f64, a.call.lse_shape());
  }));
}

TEST_F(TangentValidation, RefusesATangentThatNoFloatInputHas) {
  EXPECT_TRUE(
      both_refuse("the tangent of sinks is given, but the call has no such input", [](auto& a) {
        a.call.options.sinks.reset();
        a.gradients.sinks.reset();
      }));
  EXPECT_TRUE(
      both_refuse("the tangent of bias has 2 entries", [](auto& a) { a.tangents.bias.resize(2); }));
  EXPECT_TRUE(both_refuse("the tangent of a table has 1 entries",
                          [](auto& a) { a.tangents.tables.resize(1); }));
  EXPECT_TRUE(both_refuse<ArgumentTypeError>("the tangent of a table is int32", [](auto& a) {
    a.tangents.tables.assign(a.call.tables().begin(), a.call.tables().end());
  }));
}

TEST_F(TangentValidation, RefusesAnLseInPlaceOfTheStatistics) {
  const Arguments a = spoilt_by([](Arguments& /*a*/) {});
  const Saved saved{.out = a.saved.out, .statistics = {}, .lse = floats({3, 4, 5})};
  EXPECT_TRUE(throws<ArgumentError>("given an lse", [&] {
    attention_tangent(a.call.q, a.call.k, a.call.v, saved, a.tangents, a.call.options);
  }));
}

TEST_F(TangentValidation, RefusesAResultThatOverlapsWhatIsRead) {
  const Dims out{3, 5, 4, 6};
  EXPECT_TRUE(both_refuse("overlap", [&](auto& a) { a.tangents.out = over(a.call.q, out); }));
  EXPECT_TRUE(both_refuse("overlap", [&](auto& a) { a.tangents.out = over(a.saved.out, out); }));
  EXPECT_TRUE(
      both_refuse("overlap", [&](auto& a) { a.tangents.out = over(present(a.tangents.q), out); }));
  EXPECT_TRUE(backward_refuses(
      "overlap", [](auto& a) { a.gradients.k = over(present(a.tangents.k), a.call.k.shape); }));
  EXPECT_TRUE(backward_refuses(
      "overlap", [](auto& a) { a.gradients.k = over(a.tangents.out, a.call.k.shape); }));
}

TEST_F(TangentValidation, ReportsAScoreFunctionsFault) {
  const Table few(floats({6}));
  const Arguments a = spoilt_by([&](Arguments& each) {
    each.call.options.score_mod = [&](Arg s, Arg, Arg, Arg, Arg j) { return s * few[j]; };
    each.tangents.tables.clear();
  });
  EXPECT_TRUE(
      throws<IndexError>("", [&] { push_forward_into(a.tangents, a.saved, a.call, backend); }));
}

}  // namespace
}  // namespace rapt::test
