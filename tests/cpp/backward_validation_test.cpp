// The backward pass refuses bad arguments as the forward pass does, before anything is written.
#include <gtest/gtest.h>

#include <utility>

#include "support/fixtures.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

class BackwardValidation : public testing::Test {
 protected:
  /// Expects an error from the arguments as the test has spoilt them, and then restores them.
  template <class Expected = ArgumentError>
  testing::AssertionResult refuses(std::string_view words) {
    const auto verdict =
        throws<Expected>(words, [&] { differentiate_into(gradients, saved, call, backend); });
    call = good_call_;
    saved = good_saved_;
    gradients = good_gradients_;
    for (const Wanted& wanted : wanted_of(call, gradients)) {
      if (is_untouched(present(wanted.gradient))) continue;
      return testing::AssertionFailure() << wanted.name << " was written";
    }
    return verdict;
  }

  MutableTensorView floats(const Dims& shape) { return make.filled(DType::f32, shape, 1); }

  /// A contiguous array that begins where `other` does.
  static MutableTensorView over(const TensorView& other, const Dims& shape) {
    return {const_cast<void*>(other.data), DType::f32, shape, contiguous_strides(shape)};
  }

  const std::string backend = cpu_backends().front();
  Factory make;
  Call call{.q = floats({3, 5, 4, 8}),
            .k = floats({3, 7, 2, 8}),
            .v = floats({3, 7, 2, 6}),
            .options = {.bias = {floats({3, 4, 5, 7}), floats({5, 7})}, .sinks = floats({4})}};
  Saved saved{floats({3, 5, 4, 6}), floats({3, 4, 5, 2})};
  Gradients gradients = all_gradients(make, call);

 private:
  const Call good_call_ = call;
  const Saved good_saved_ = saved;
  const Gradients good_gradients_ = gradients;
};

TEST_F(BackwardValidation, AcceptsTheCallThatTheOtherTestsSpoilAndWritesNoForwardResult) {
  const MutableTensorView lse = make.poisoned(DType::f32, {3, 4, 5});
  const MutableTensorView statistics = make.poisoned(DType::f32, {3, 4, 5, 2});
  call.options.lse = lse;
  call.options.statistics = statistics;
  EXPECT_NO_THROW(differentiate_into(gradients, saved, call, backend));
  EXPECT_TRUE(is_untouched(lse) && is_untouched(statistics));
}

TEST_F(BackwardValidation, RefusesWhatTheForwardPassDoes) {
  call.k = floats({3, 7, 2, 9});
  EXPECT_TRUE(refuses("k has 9 channels; expected the 8 of q"));
  call.options.dropout = 0.5;
  EXPECT_TRUE(refuses("seed is absent"));
}

TEST_F(BackwardValidation, RefusesShapesThatDoNotMatch) {
  saved.out = floats({3, 5, 4, 8});
  EXPECT_TRUE(refuses("out has shape (3, 5, 4, 8); expected (3, 5, 4, 6)"));
  saved.statistics = floats({3, 4, 5});
  EXPECT_TRUE(refuses("statistics has shape (3, 4, 5); expected (3, 4, 5, 2)"));
  gradients.out = floats({3, 4, 5, 6});
  EXPECT_TRUE(refuses("the gradient of out has shape (3, 4, 5, 6)"));
  gradients.lse = floats({3, 5, 4});
  EXPECT_TRUE(refuses("the gradient of lse has shape (3, 5, 4)"));
  gradients.q = floats({3, 5, 4, 6});
  EXPECT_TRUE(refuses("the gradient of q has shape (3, 5, 4, 6); expected (3, 5, 4, 8)"));
  gradients.k = floats({3, 7, 4, 8});
  EXPECT_TRUE(refuses("the gradient of k has shape (3, 7, 4, 8)"));
  gradients.v = floats({7, 2, 6});
  EXPECT_TRUE(refuses("the gradient of v has shape (7, 2, 6)"));
  gradients.bias[1] = floats({3, 4, 5, 7});
  EXPECT_TRUE(refuses("has shape (3, 4, 5, 7); expected (5, 7)"));
  gradients.sinks = floats({2});
  EXPECT_TRUE(refuses("the gradient of sinks has shape (2,)"));
}

TEST_F(BackwardValidation, RefusesGradientsOfInputsThatTheCallLacks) {
  call.options.sinks.reset();
  EXPECT_TRUE(refuses("the gradient of sinks is asked for, but the call has no such input"));
  gradients.bias.pop_back();
  EXPECT_TRUE(refuses("bias has 1 entries; expected none, or one for each of the 2 biases"));
  call.options.bias.clear();
  EXPECT_TRUE(refuses("the gradient of bias has 2 entries"));
}

TEST_F(BackwardValidation, RefusesWrongTypes) {
  saved.statistics.dtype = DType::f16;
  EXPECT_TRUE(refuses<ArgumentTypeError>("statistics is float16; expected float32"));
  gradients.out.dtype = DType::i32;
  EXPECT_TRUE(refuses<ArgumentTypeError>("the gradient of out is int32"));
  gradients.k = make.poisoned(DType::u8, call.k.shape);
  EXPECT_TRUE(refuses<ArgumentTypeError>("the gradient of k is uint8"));
  gradients.bias[1] = make.poisoned(DType::bf16, {5, 7});
  EXPECT_TRUE(refuses<ArgumentTypeError>("bias[1] is bfloat16; expected float32, as it is summed"));
}

TEST_F(BackwardValidation, RefusesMemoryThatCannotBeUsed) {
  saved.statistics.data = nullptr;
  EXPECT_TRUE(refuses("statistics has shape (3, 4, 5, 2) but a null address"));
  gradients.out.device = {DeviceKind::cuda, 1};
  EXPECT_TRUE(refuses("the gradient of out is on cuda:1"));
  gradients.sinks = MutableTensorView(floats({1}).data, DType::f32, {4}, {0});
  EXPECT_TRUE(refuses("the gradient of sinks has shape (4,) and strides (0,)"));
}

TEST_F(BackwardValidation, RefusesGradientsThatOverlapAnything) {
  gradients.q = call.q;
  EXPECT_TRUE(refuses("the gradient of q overlaps q"));
  gradients.v = over(present(gradients.k), call.v.shape);
  EXPECT_TRUE(refuses("the gradient of v overlaps the gradient of k"));
  gradients.v = over(gradients.out, call.v.shape);
  EXPECT_TRUE(refuses("the gradient of v overlaps the gradient of out"));
  gradients.k = over(saved.out, call.k.shape);
  EXPECT_TRUE(refuses("the gradient of k overlaps out"));
  gradients.sinks = over(saved.statistics, {4});
  EXPECT_TRUE(refuses("the gradient of sinks overlaps statistics"));
  gradients.bias[1] = over(present(gradients.lse), {5, 7});
  EXPECT_TRUE(refuses("overlaps the gradient of lse"));
}

}  // namespace
}  // namespace rapt::test
