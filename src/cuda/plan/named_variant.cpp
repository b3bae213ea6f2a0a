#include "cuda/plan/named_variant.hpp"

#include "base/text.hpp"
#include "cuda/plan/attention_call.hpp"

namespace rapt::cuda {
namespace {

/// The figures are those of the CUDA programming guide's table of compute capabilities.
Limits limits_of_architecture(int architecture) {
  const auto with_shared_kib = [&](int kib) {
    return Limits{architecture, (kib - 1) << 10, kib << 10, 1};
  };
  switch (architecture) {
    case 80:
    case 87: return with_shared_kib(164);
    case 86:
    case 89:
    case 120:
    case 121: return with_shared_kib(100);
    case 90:
    case 100:
    case 103:
    case 110: return with_shared_kib(228);
    default:
      fail("the architecture is ", architecture,
           "; expected one of 80, 86, 87, 89, 90, 100, 103, 110, 120 and 121");
  }
}

const KernelFamily& family_of(const VariantNames& names) {
  if (names.family == sm80_family.name) return sm80_family;
  if (names.family != sm90_family.name) {
    fail("the family is '", names.family, "'; expected sm80 or sm90");
  }
  if (names.architecture != sm90_family.oldest_architecture) {
    fail("the architecture is ", names.architecture, "; expected 90 for the family sm90");
  }
  return sm90_family;
}

HeadSizes sizes_in(const VariantNames& names, Loop loop) {
  const bool has_values = loop != Loop::chosen_weights && loop != Loop::key_weights;
  return {names.sizes.key, has_values ? names.sizes.value : 0};
}

void add_option(Features& features, std::string_view option) {
  if (option == "paged") {
    features.is_paged = true;
  } else if (option == "token_scales") {
    features.scales_keys = features.scales_values = true;
  } else if (option == "key_mask") {
    features.has_key_mask = true;
  } else if (option == "blocks") {
    features.has_blocks = true;
  } else if (option == "softcap") {
    features.has_softcap = true;
  } else if (option == "alibi") {
    features.has_alibi = true;
  } else if (option == "bias") {
    features.biases = 1;
    features.bias_types = static_cast<std::uint32_t>(features.query_type);
  } else if (option == "dropout") {
    features.has_dropout = true;
  } else if (option == "tangents") {
    features.motion = {.queries = true, .keys = true, .values = true};
    features.saved_type = features.query_type;
  } else {
    fail("an option is '", option,
         "'; expected any of paged, token_scales, key_mask, blocks, softcap, alibi, bias, dropout "
         "and tangents");
  }
}

void check_types_and_sizes(const VariantNames& names) {
  if (names.query_type != DType::f16 && names.query_type != DType::bf16) {
    fail("q is ", names.query_type, "; expected float16 or bfloat16");
  }
  if (names.cache_type != names.query_type && names.cache_type != DType::i8 &&
      names.cache_type != DType::f8_e4m3) {
    fail("the cache is ", names.cache_type, "; expected q's type, int8 or float8_e4m3fn");
  }
  for (const int size : {names.sizes.key, names.sizes.value}) {
    if (size > 0 && suits_tensor_cores(size)) continue;
    fail("a head size is ", size, "; expected a multiple of 8 from 8 to ", widest_tensor_core_head);
  }
}

void check_has_tangent(const VariantNames& names, Loop loop, const Features& features) {
  const bool trains =
      loop == Loop::forward || loop == Loop::query_gradients || loop == Loop::key_gradients;
  const bool is_cached =
      features.is_paged || features.scales_keys || names.cache_type != names.query_type;
  if (trains && !is_cached && &family_of(names) == &sm80_family) return;
  fail(
      "this kernel has no tangents; expected forward, query_gradients or key_gradients of sm80, "
      "with no cache");
}

}  // namespace

Loop loop_named(std::string_view kernel) {
  std::string known;
  for (int n = 0; n <= static_cast<int>(Loop::key_weights); ++n) {
    const std::string_view name = name_of(static_cast<Routine>(n));
    if (name == kernel) return static_cast<Loop>(n);
    known += text(n == 0 ? "" : ", ", name);
  }
  fail("the kernel is '", kernel, "'; expected one of ", known);
}

Variant variant_named(const VariantNames& names) {
  check_types_and_sizes(names);
  const Loop loop = loop_named(names.kernel);
  if (loop == Loop::all_gradients &&
      (&family_of(names) != &sm90_family || !has_room_for_five_products(names.sizes))) {
    fail(names.family, " has no all_gradients for head sizes ", names.sizes.key, " and ",
         names.sizes.value, "; expected query_gradients or key_gradients");
  }
  Features features{.query_type = names.query_type,
                    .key_type = names.cache_type,
                    .grad_out_type = names.query_type,
                    .result_type = names.query_type,
                    .second_result_type = names.query_type};
  for (const std::string& option : names.options) add_option(features, option);
  if (features.motion) check_has_tangent(names, loop, features);
  Variant variant = tiled_variant(loop, features, DType::f32, sizes_in(names, loop),
                                  {limits_of_architecture(names.architecture), &family_of(names)});
  if (variant.tiling.is_persistent()) {
    variant.features.maps_queries = owns_keys(loop);
    variant.features.maps_keys = !features.is_paged && size_of(features.key_type) == 2;
  }
  // The queue adds what follows from the parameter.
  return dry_run([&](Queue& queue) { queue.launch(variant, 1, gpu::Attention{}, Arguments({})); })
      .variants.front();
}

std::vector<TileShape> legal_shapes(const VariantNames& names) {
  const Loop loop = loop_named(names.kernel);
  return family_of(names).legal_shapes(loop, sizes_in(names, loop),
                                       limits_of_architecture(names.architecture));
}

}  // namespace rapt::cuda
