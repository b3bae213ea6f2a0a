// Each case through the public API, against the reference and under the CPU's bounds.
#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "cases.hpp"
#include "support/accuracy.hpp"

namespace rapt::test {
namespace {

class Cases : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, Cases, testing::Range<std::size_t>(0, cases().size()),
                         [](const auto& each) { return name_of(cases()[each.param]); });

TEST_P(Cases, AgreeWithTheReference) {
  const Case& each = cases()[GetParam()];
  for (int seed = 0; seed < seeds() && !HasFailure(); ++seed) {
    Draw draw(each, seed);
    const auto& [call, cached, gradients] = draw.drawn;
    SCOPED_TRACE(text("seed ", seed, ": ", summary_of(call)));
    EXPECT_TRUE(cached ? is_accurate_on_gpu(draw.make, *cached, each.backend, each.card)
                       : is_accurate_on_gpu(draw.make, call, gradients, each.backend, each.card));
  }
}

TEST(CaseList, CoversEveryPairOfOptions) {
  using Words = std::vector<std::string_view>;
  const Words options = {sm90,     sm80,      generic, "axes",   "packed",    "cache",   "paged",
                         "chunks", "tree",    "int8",  "float8", "key_mask",  "array",   "function",
                         "blocks", "softcap", "alibi", "bias",   "score_mod", "dropout", "scales"};
  const Words of_caches = {"chunks", "tree", "int8", "float8", "scales"};
  const std::vector<Words> exclusive = {{sm90, sm80, generic},
                                        {"axes", "packed", "cache", "paged"},
                                        {"array", "function", "blocks"},
                                        {"int8", "float8"}};
  const auto is_in = [](const Words& words, std::string_view word) {
    return std::ranges::find(words, word) != words.end();
  };
  for (auto a = options.begin(); a != options.end(); ++a) {
    for (auto b = a + 1; b != options.end(); ++b) {
      const auto has_both = [&](const Words& words) {
        return is_in(words, *a) && is_in(words, *b);
      };
      if (std::ranges::any_of(exclusive, has_both)) continue;
      if ((*a == "axes" || *a == "packed") && is_in(of_caches, *b)) continue;
      const auto covers = [&](const Case& each) {
        return (each.has(*a) || each.backend == *a) && each.has(*b);
      };
      EXPECT_TRUE(std::ranges::any_of(cases(), covers)) << *a << " with " << *b;
    }
  }
}

TEST(TightCheck, HoldsInFloat32OnTheGenericKernels) {
  for (const Sizes& sizes : {Sizes{.queries = 70, .keys = 70, .head = {30, 24}},
                             Sizes{.queries = 2, .keys = 600, .head = {32, 32}}}) {
    const auto draw = [&](Factory& make) { return plain_call(make, sizes); };
    EXPECT_TRUE(is_tight(draw, [](Factory& make, const Call& call) {
      return run_on_gpu(make, call, generic);
    })) << sizes.keys;
    EXPECT_TRUE(has_tight_gradients(draw, [](Factory& make, const Call& call,
                                             const Gradients& asked) {
      return train_on_gpu(make, call, asked, generic).gradients;
    })) << sizes.keys;
  }
}

}  // namespace
}  // namespace rapt::test
