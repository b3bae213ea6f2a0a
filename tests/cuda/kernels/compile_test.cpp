// The real NVRTC on the variants that calls ask for. It needs no driver, as nothing runs.
#include <gtest/gtest.h>

#include <array>
#include <set>

#include "base/text.hpp"
#include "cases.hpp"
#include "core/argument.hpp"
#include "core/validate_cache.hpp"
#include "cuda/plan/attention_call.hpp"
#include "cuda/plan/launch_sequences.hpp"

namespace rapt::test {
namespace {

using cuda::Limits;
using cuda::Routine;
using cuda::Variant;

constexpr int kib = 1024;
constexpr std::array<Limits, 7> gpus{{{75, 64 * kib, 64 * kib},
                                      {80, 163 * kib, 164 * kib},
                                      {86, 99 * kib, 100 * kib},
                                      {89, 99 * kib, 100 * kib},
                                      {90, 227 * kib, 228 * kib},
                                      {100, 227 * kib, 228 * kib},
                                      {120, 99 * kib, 100 * kib}}};

constexpr Limits hopper = gpus[4];

/// Planning reads no array on a GPU, so host arrays will do under its name.
template <class View>
View labelled(View array) {
  array.device = {DeviceKind::cuda, 0};
  return array;
}

Function labelled(const Function& function) {
  std::vector<TensorView> tables;
  for (const TensorView& table : function.tables()) tables.push_back(labelled(table));
  return {function.text(), tables};
}

template <class... Arrays>
void label(Arrays&... arrays) {
  ((arrays ? void(arrays = labelled(*arrays)) : void()), ...);
}

Problem problem_for(const Drawn& drawn) {
  Options options = drawn.call.options;
  options.layout = Layout::bshd;
  options.q_start = {};
  label(options.key_mask, options.alibi, options.sinks, options.score_mod);
  for (TensorView& bias : options.bias) bias = labelled(bias);
  if (auto* array = std::get_if<TensorView>(&options.mask)) *array = labelled(*array);
  if (auto* function = std::get_if<Function>(&options.mask)) *function = labelled(*function);
  if (auto* blocks = std::get_if<BlockMask>(&options.mask)) {
    *blocks = blocks->on_device({DeviceKind::cuda, 0}, blocks->bytes().data());
    // Positions on the GPU are not checked against it.
    options.q_start = TensorView(labelled(TensorView(blocks->bytes().data(), DType::i32, {}, {})));
  }
  Inputs inputs{labelled(drawn.call.q), labelled(drawn.call.k), labelled(drawn.call.v)};
  if (drawn.cached) {
    inputs = {inputs.q, labelled(drawn.cached->k_cache), labelled(drawn.cached->v_cache)};
    CacheOptions cache = drawn.cached->cache;
    for (CacheScale* scale : {&cache.k_scale, &cache.v_scale}) {
      const std::optional<TensorView> of_tokens = token_scales_in(*scale);
      *scale = of_tokens ? CacheScale(labelled(*of_tokens)) : CacheScale(1.0);
    }
    label(cache.page_table, cache.cu_seqlens_q, cache.new_token_mask);
    inputs.cached = {labelled(drawn.cached->lengths), cache};
  } else if (const auto& offsets = drawn.call.offsets) {
    inputs.offsets = {labelled(offsets->queries), labelled(offsets->keys)};
  }
  return describe(inputs, options);
}

Gradients labelled_gradients(Factory& make, const Call& call) {
  Gradients gradients = usual_gradients(make, call);
  gradients.out = labelled(gradients.out);
  label(gradients.lse, gradients.q, gradients.k, gradients.v, gradients.sinks);
  for (auto& each : gradients.bias) label(each);
  for (auto& each : gradients.tables) label(each);
  return gradients;
}

std::vector<Variant> variants_for(Factory& make, const Drawn& drawn, const cuda::Target& target) {
  const Problem problem = problem_for(drawn);
  const Call& call = drawn.call;
  const MutableTensorView out = labelled(outputs_for(make, call).out);
  const Outputs outputs = describe_outputs(problem, out, {});
  std::vector<Variant> all = dry_run(forward_launches(problem, outputs, target)).variants;
  if (!drawn.gradients) return all;

  const Gradients gradients = labelled_gradients(make, call);
  const TensorView statistics = make.poisoned(call.sum_type(), problem.statistics_shape());
  const BackwardArrays arrays = describe_backward(problem, {out, labelled(statistics)}, gradients);
  for (const Variant& each : dry_run(backward_launches(problem, arrays, target)).variants) {
    all.push_back(each);
  }
  return all;
}

/// Those of both tangent passes, with a tangent for each input.
std::vector<Variant> variants_for_tangents(Factory& make, const Drawn& drawn,
                                           const cuda::Target& target) {
  const Problem problem = problem_for(drawn);
  const Call& call = drawn.call;
  const Saved saved{labelled(outputs_for(make, call).out),
                    labelled(make.poisoned(call.sum_type(), problem.statistics_shape()))};
  Tangents tangents = all_tangents(make, call);
  tangents.out = labelled(outputs_for(make, call).out);
  tangents.lse = labelled(tangents.lse);
  label(tangents.q, tangents.k, tangents.v, tangents.sinks);
  for (auto& each : tangents.bias) label(each);
  for (auto& each : tangents.tables) label(each);
  const BackwardTangentArrays arrays =
      describe_backward_tangents(problem, saved, tangents, labelled_gradients(make, call));
  std::vector<Variant> all = dry_run(tangent_launches(problem, arrays.tangents, target)).variants;
  for (const Variant& each : dry_run(backward_tangent_launches(problem, arrays, target)).variants) {
    all.push_back(each);
  }
  return all;
}

/// Those of both calls, for a dense problem.
std::vector<Variant> variants_for_weights(Factory& make, const Drawn& drawn,
                                          const cuda::Target& target) {
  const Problem problem = problem_for(drawn);
  const auto out = [&](const Dims& shape) {
    return labelled(make.poisoned(drawn.call.q.dtype, shape));
  };
  const ChosenWeights chosen = describe_weights(problem, {}, out(weights_shape(problem, {})));
  const KeyWeights totals = describe_key_weights(problem, out(key_weights_shape(problem)));
  std::vector<Variant> all = dry_run(weights_launches(problem, chosen, target)).variants;
  for (const Variant& each : dry_run(key_weights_launches(problem, totals, target)).variants) {
    all.push_back(each);
  }
  return all;
}

/// Returns the assembler's log. A warning fails.
std::string compiled(const Variant& variant, const Limits& gpu) {
  const cuda::Source source = source_of(variant);
  EXPECT_LE(variant.shared_bytes(), gpu.shared_per_block) << source.text;
  const cuda::Compiled result = compile(source, gpu.architecture);
  EXPECT_FALSE(result.cubin.empty());
  EXPECT_EQ(result.log.find("warning"), std::string::npos) << result.log << source.text;
  EXPECT_EQ(result.complaint(source), "");
  EXPECT_EQ(result.log.find("(C75"), std::string::npos) << result.log << source.text;
  return result.log;
}

/// The second level of a long sum, which is all that belongs in local memory.
int parked_bytes_of(const Variant& variant) {
  const cuda::Tiling& t = variant.tiling;
  const auto bytes = [&](int held_columns) { return 2 * t.strips * held_columns * 4; };
  switch (variant.routine) {
    case Routine::query_gradients: return bytes(t.key_chunk / 4);
    case Routine::key_gradients: return bytes((t.key_chunk + t.value_chunk) / 4);
    case Routine::chosen_weights:
    case Routine::key_weights: return 0;
    default: return bytes(t.value_chunk / 4 + 2);
  }
}

void expect_no_spills(const Variant& variant, const Limits& gpu) {
  const std::string log = compiled(variant, gpu);
  EXPECT_NE(
      log.find(text(" ", parked_bytes_of(variant), " bytes stack frame, 0 bytes spill stores")),
      std::string::npos)
      << log;
}

/// The cases take the GPUs in turn, and so do they their tiled kernels.
void compile_case(std::size_t number, decltype(&variants_for) variants_of) {
  const Case& each = cases()[number];
  const std::string_view backend = each.backend;
  const cuda::KernelFamily& family = backend == sm90   ? cuda::sm90_family
                                     : backend == sm80 ? cuda::sm80_family
                                                       : cuda::generic_family;
  const auto* const oldest =
      std::ranges::lower_bound(gpus, family.oldest_architecture, {}, &Limits::architecture);
  const std::span<const Limits> suited(oldest, family.is_specific ? oldest + 1 : gpus.end());
  for (const Limits& gpu : is_whole_matrix() ? suited : suited.subspan(number % suited.size(), 1)) {
    Draw draw(each, 0);
    std::vector<Variant> all = variants_of(draw.make, draw.drawn, {gpu, &family});
    std::erase_if(all, [](const Variant& variant) { return variant.tiling.warps == 0; });
    for (std::size_t n = 0; n < all.size(); ++n) {
      if (is_whole_matrix() || n == number % all.size()) compiled(all[n], gpu);
    }
  }
}

class Variants : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, Variants, testing::Range<std::size_t>(0, cases().size()),
                         [](const auto& each) { return name_of(cases()[each.param]); });

TEST_P(Variants, Compile) { compile_case(GetParam(), variants_for); }

class WeightVariants : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, WeightVariants, testing::ValuesIn(cases_of_weights()),
                         [](const auto& each) { return name_of(cases()[each.param]); });

TEST_P(WeightVariants, Compile) { compile_case(GetParam(), variants_for_weights); }

/// The cases with several batch axes take long, and are left to the whole matrix.
std::vector<std::size_t> compiled_cases_of_tangents() {
  std::vector<std::size_t> numbers = cases_of_tangents();
  std::erase_if(numbers,
                [](std::size_t n) { return cases()[n].has("axes") && !is_whole_matrix(); });
  return numbers;
}

class TangentVariants : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, TangentVariants, testing::ValuesIn(compiled_cases_of_tangents()),
                         [](const auto& each) { return name_of(cases()[each.param]); });

TEST_P(TangentVariants, Compile) { compile_case(GetParam(), variants_for_tangents); }

TEST(SmallKernels, Compile) {
  std::size_t turn = 0;
  for (int routine = static_cast<int>(Routine::finish_query_sums);
       routine <= static_cast<int>(Routine::write); ++routine) {
    for (const Limits& gpu :
         is_whole_matrix() ? gpus : std::span(gpus).subspan(turn++ % gpus.size(), 1)) {
      const bool is_for_hopper = routine == static_cast<int>(Routine::finish_query_sums);
      const bool is_rare = routine % 2 == 0 && !is_for_hopper;
      compiled({.routine = static_cast<Routine>(routine),
                .sum_type = is_rare ? DType::f64 : DType::f32,
                .batch_axes = is_rare ? 3 : 0,
                .argument_words = is_rare ? cuda::max_argument_words + Dims::capacity : 32},
               is_for_hopper ? hopper : gpu);
    }
  }
}

struct Common {
  int size;
  int architecture;

  bool operator==(const Common&) const = default;
};

std::vector<Common> common_variants() {
  if (!is_whole_matrix()) return {{64, 80}, {128, 90}, {128, 86}, {256, 120}};
  std::vector<Common> all;
  for (const int size : {32, 64, 96, 128, 256}) {
    for (const Limits& gpu : std::span(gpus).subspan(1)) all.push_back({size, gpu.architecture});
  }
  return all;
}

class CommonVariants : public testing::TestWithParam<Common> {};
INSTANTIATE_TEST_SUITE_P(, CommonVariants, testing::ValuesIn(common_variants()),
                         [](const auto& each) {
                           return text("size_", each.param.size, "_sm_", each.param.architecture);
                         });

/// Causal masks, windows, groups and packing are no part of a variant, so these serve them all.
TEST_P(CommonVariants, KeepEverythingInRegisters) {
  const auto [size, architecture] = GetParam();
  const Limits& gpu = *std::ranges::find(gpus, architecture, &Limits::architecture);
  Factory make;
  const Call call = ragged_call(make, {{70, 70}}, {1, 1}, {size, size}, DType::bf16);
  std::set<Variant> all;
  for (const Drawn& drawn :
       {Drawn{call, {}, Gradients{}}, Drawn{call, CachedCall(make, call, {16})}}) {
    for (const Variant& variant : variants_for(make, drawn, {gpu, &cuda::sm80_family})) {
      const bool is_paged = variant.features.is_paged;
      if (variant.tiling.warps > 0 &&
          is_paged == is_decoding(static_cast<cuda::Loop>(variant.routine)))
        all.insert(variant);
    }
  }
  ASSERT_EQ(all.size(), 5U);
  for (const Variant& variant : all) expect_no_spills(variant, gpu);
}

/// Each size takes one of the four kernels.
TEST_P(CommonVariants, OfWeightsKeepEverythingInRegisters) {
  const auto [size, architecture] = GetParam();
  const Limits& gpu = *std::ranges::find(gpus, architecture, &Limits::architecture);
  Factory make;
  std::set<Variant> all;
  for (const Index queries : {1, 70}) {
    const Call call = plain_call(make, {.queries = queries, .head = {size, size}}, DType::bf16);
    for (const Variant& variant : variants_for_weights(make, {call}, {gpu, &cuda::sm80_family})) {
      if (variant.tiling.warps > 0) all.insert(variant);
    }
  }
  ASSERT_EQ(all.size(), 4U);
  const std::vector<Common> common = common_variants();
  std::ptrdiff_t turn = std::ranges::find(common, GetParam()) - common.begin();
  for (const Variant& variant : all) {
    EXPECT_EQ(variant.tiling.value_width, 0);
    if (is_whole_matrix() || turn-- == 0) expect_no_spills(variant, gpu);
  }
}

TEST(Tilings, FitEveryGpuAtEveryHeadSize) {
  using cuda::Loop;
  for (const Limits& gpu : gpus) {
    for (const Loop loop : {Loop::forward, Loop::decode, Loop::decode_wide, Loop::query_gradients,
                            Loop::key_gradients, Loop::chosen_weights, Loop::key_weights}) {
      for (int n = 0; n < 32 * 32 * 4; ++n) {
        const HeadSizes sizes{8 * (n % 32 + 1),
                              loop > Loop::key_gradients ? 0 : 8 * (n / 32 % 32 + 1)};
        const cuda::Demands demands{n % 3 == 0 ? DType::f64 : DType::f32, (n & 1024) != 0,
                                    (n & 2048) != 0};
        const HeadSizes wide{4 * sizes.key, 4 * sizes.value};
        ASSERT_LE(cuda::generic_family.tiling_for(loop, wide, demands, gpu).shared_bytes, 48 * kib);
        if (gpu.architecture < 80) continue;
        ASSERT_LE(cuda::sm80_family.tiling_for(loop, sizes, demands, gpu).shared_bytes,
                  gpu.shared_per_block);
      }
    }
  }
}

TEST(Tilings, OfTangentsFitEveryGpuAtEveryHeadSize) {
  using cuda::Loop;
  for (const Limits& gpu : std::span(gpus).subspan(1)) {
    for (const Loop loop : {Loop::forward, Loop::query_gradients, Loop::key_gradients}) {
      for (int n = 0; n < 8 * 8 * 16; ++n) {
        const HeadSizes sizes{32 * (n / 16 % 8 + 1), 32 * (n / 128 + 1)};
        const cuda::Demands demands{
            .sum_type = DType::f32,
            .has_masks = false,
            .has_score_terms = (n & 1) != 0,
            .motion = cuda::Motion{(n & 2) != 0, (n & 4) != 0, (n & 8) != 0}};
        const cuda::Tiling tiling = cuda::sm80_family.tiling_for(loop, sizes, demands, gpu);
        ASSERT_GT(tiling.warps * tiling.resident_blocks, 0) << n;
        ASSERT_LE(tiling.shared_bytes, gpu.shared_per_block) << n;
      }
    }
  }
}

TEST(Complaints, IncludeAnotherCountOfRegistersThanTheWarpgroupsTrade) {
  const cuda::Source source{.kernel = "k", .text = "", .is_specific = true, .registers = 168};
  EXPECT_EQ((cuda::Compiled{"", "a\nptxas info : Used 168 registers\nb"}.complaint(source)), "");
  EXPECT_EQ((cuda::Compiled{"", "a\nptxas info : Used 160 registers\nb"}.complaint(source)),
            "ptxas info : Used 160 registers");
}

TEST(Tilings, OfHopperFitAndAreLegalAtEveryHeadSize) {
  using cuda::Loop;
  for (const Loop loop : {Loop::forward, Loop::decode_wide, Loop::query_gradients,
                          Loop::key_gradients, Loop::all_gradients}) {
    for (int n = 0; n < 4 * 4 * 8; ++n) {
      const HeadSizes sizes{64 * (n % 4 + 1), 64 * (n / 4 % 4 + 1)};
      if (loop == Loop::all_gradients && !cuda::has_room_for_five_products(sizes)) continue;
      const cuda::Demands demands{DType::f32, (n & 16) != 0, (n & 32) != 0,
                                  (n & 64) != 0 && is_forward(loop)};
      const cuda::Tiling tiling = cuda::sm90_family.tiling_for(loop, sizes, demands, hopper);
      ASSERT_LE(tiling.shared_bytes, hopper.shared_per_block) << n;
      ASSERT_EQ(std::ranges::count(cuda::sm90_family.legal_shapes(loop, sizes, hopper),
                                   cuda::TileShape(tiling)),
                1)
          << n;
    }
  }
}

}  // namespace
}  // namespace rapt::test
