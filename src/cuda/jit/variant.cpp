#include "cuda/jit/variant.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/text.hpp"
#include "cuda/jit/function_text.hpp"
#include "cuda/plan/family.hpp"
#include "portable/calls.hpp"
#include "portable/hopper.hpp"

namespace rapt::cuda {
namespace {

struct Home {
  std::string_view name;
  std::string_view header;
  std::string_view parameter;
};

const Home& home_of(Routine routine) {
  static constexpr std::array<Home, 23> homes{{
      {"forward", "forward", "Attention"},
      {"decode", "decode", "Attention"},
      {"decode_wide", "decode", "Attention"},
      {"query_gradients", "backward", "Attention"},
      {"key_gradients", "backward", "Attention"},
      {"all_gradients", "backward", "Attention"},
      {"chosen_weights", "weights", "Attention"},
      {"key_weights", "weights", "Attention"},
      {"finish_query_sums", "query_sums", "Attention"},
      {"merge_splits", "merge", "Attention"},
      {"schedule", "schedule", "Attention"},
      {"merge_parts", "merge", "Merge"},
      {"place", "place", "Place"},
      {"prepare_rows", "rows", "RowCall"},
      {"finish_tangent_rows", "rows", "TangentRowCall"},
      {"sum_sinks", "rows", "RowCall"},
      {"fill", "rows", "Fill"},
      {"gather", "rows", "Gather"},
      {"store_list", "lists", "List"},
      {"check_append", "append", "Append"},
      {"append", "append", "Append"},
      {"check_write", "write", "Write"},
      {"write", "write", "Write"},
  }};
  return homes[static_cast<std::size_t>(routine)];
}

/// Within src/cuda/device. Hopper has main loops of its own.
std::string header_of(const Variant& variant) {
  const std::string_view header = home_of(variant.routine).header;
  if (variant.features.motion) return text("tangent/", header);
  if (!variant.is_for_hopper()) return std::string(header);
  if (variant.routine == Routine::query_gradients) return "sm90/query_gradients";
  return text("sm90/", variant.routine == Routine::decode_wide ? "forward" : header);
}

bool has_tiles(Routine routine) { return routine <= Routine::key_weights; }

bool sums_over_its_block(Routine routine) {
  return routine == Routine::place || routine == Routine::schedule || routine == Routine::sum_sinks;
}

class Writer {
 public:
  template <class... Parts>
  void line(const Parts&... parts) {
    (append(text_, parts), ...);
    text_ += '\n';
  }

  void include(std::string_view header) { line("#include \"", header, ".hpp\""); }

  void define(std::string_view name, bool value) { define("bool", name, value ? "true" : "false"); }
  void define(std::string_view name, int value) { define("int", name, text(value)); }
  void define(std::string_view name, std::uint32_t value) { define("unsigned", name, text(value)); }
  void define(std::string_view name, DType type) {
    define("auto", name, text("Element{", static_cast<int>(type), "} /* ", type, " */"));
  }

  std::string finish() { return std::move(text_); }

 private:
  void define(std::string_view type, std::string_view name, std::string_view value) {
    line("inline constexpr ", type, " ", name, " = ", value, ";");
  }

  std::string text_;
};

void define_tiling(Writer& out, const Tiling& tiling) {
  out.define("packs_halves", tiling.family->has_tensor_cores);
  out.define("splits_columns", tiling.splits_columns);
  out.define("warps", tiling.warps);
  out.define("strips", tiling.strips);
  out.define("tile", std::min(tiling.tile, gpu::widest_tile));
  out.define("key_width", tiling.key_width);
  out.define("value_width", tiling.value_width);
  out.define("key_chunk", tiling.key_chunk);
  out.define("value_chunk", tiling.value_chunk);
}

/// A block starts with equal shares of a multiprocessor's registers, in steps of 8.
int registers_at_start(const Variant& variant) { return (64 << 10) / variant.threads() / 8 * 8; }

int producer_registers_of(const Variant& variant) {
  const int groups = variant.threads() / gpu::warpgroup_size;
  return groups * registers_at_start(variant) - (groups - 1) * variant.tiling.registers;
}

void define_pipeline(Writer& out, const Variant& variant) {
  const Tiling& tiling = variant.tiling;
  out.define("is_backward", !is_forward(variant.loop()));
  out.define("sums_queries", variant.loop() == Loop::all_gradients);
  out.define("step_tiles", tiling.tile / gpu::widest_tile);
  out.define("stages", tiling.stages);
  out.define("registers", tiling.registers);
  out.define("producer_registers", producer_registers_of(variant));
  out.define("takes_turns", tiling.takes_turns);
  out.define("waits_late", tiling.waits_late);
  out.define("maps_queries", variant.features.maps_queries);
  out.define("maps_keys", variant.features.maps_keys);
}

void define_features(Writer& out, const Features& features) {
  out.define("query_type", features.query_type);
  out.define("key_type", features.key_type);
  out.define("grad_out_type", features.grad_out_type);
  out.define("result_type", features.result_type);
  out.define("second_result_type", features.second_result_type);
  out.define("is_paged", features.is_paged);
  out.define("page_type", features.page_type);
  out.define("converts_float8", features.converts_float8);
  out.define("scales_keys", features.scales_keys);
  out.define("scales_values", features.scales_values);
  out.define("has_key_mask", features.has_key_mask);
  out.define("key_mask_type", features.key_mask_type);
  out.define("has_mask_array", features.has_mask_array);
  out.define("has_new_token_mask", features.has_new_token_mask);
  out.define("has_blocks", features.has_blocks);
  out.define("has_mask_function", features.has_mask_function);
  out.define("has_masks", features.has_masks());
  out.define("mask_may_fault", features.mask_may_fault);
  out.define("mask_reads_tables", features.mask_reads_tables);
  out.define("has_softcap", features.has_softcap);
  out.define("has_alibi", features.has_alibi);
  out.define("biases", features.biases);
  out.define("bias_types", features.bias_types);
  out.define("bias_gradient_types", features.bias_gradient_types);
  out.define("has_exact_sums", features.has_exact_sums);
  out.define("has_score_function", features.has_score_function);
  out.define("score_reads_tables", features.score_reads_tables);
  out.define("has_dropout", features.has_dropout);
  out.define("has_tangents", features.motion.has_value());
}

void define_motion(Writer& out, const Variant& variant, const Motion& motion) {
  out.define("saved_type", variant.features.saved_type);
  out.define("moves_queries", motion.queries);
  out.define("moves_keys", motion.keys);
  out.define("moves_values", motion.values);
  out.define("moving_biases", motion.biases);
  out.define("has_drift", motion.tables);
  out.define("moves_logits", motion.moves_logits());
  out.define("reads_values", motion.reads_values(variant.loop()));
}

void define_functions(Writer& out, const Features& features) {
  const auto or_no_score = [](const std::string* source) {
    return source != nullptr ? *source : print_no_score();
  };
  out.line("namespace rapt::gpu {\n",
           features.mask_source != nullptr ? *features.mask_source : print_no_mask(),
           or_no_score(features.score_source));
  if (features.motion) {
    out.line("namespace slope {\n", or_no_score(features.slope_source), "}");
    out.line("namespace drift {\n", or_no_score(features.drift_source), "}");
  }
  out.line("}");
}

}  // namespace

std::string_view name_of(Routine routine) { return home_of(routine).name; }

int Variant::threads() const {
  if (has_tiles(routine)) {
    return tiling.warps * gpu::warp_size + (tiling.is_persistent() ? gpu::warpgroup_size : 0);
  }
  return sums_over_its_block(routine) ? gpu::place_threads : gpu::simple_threads;
}

int Variant::shared_bytes() const {
  if (has_tiles(routine)) return tiling.shared_bytes;
  return sums_over_its_block(routine) ? threads() / gpu::warp_size * size_of(DType::f64) : 0;
}

Source source_of(const Variant& variant) {
  const Home& home = home_of(variant.routine);
  const bool is_tiled = has_tiles(variant.routine);
  Writer out;
  out.include("portable/types");
  out.line("namespace rapt::gpu {");
  out.line("using Real = ", variant.sum_type == DType::f64 ? "double;" : "float;");
  out.line("using Position = ", variant.features.has_wide_positions ? "Index;" : "int;");
  out.line("namespace variant {");
  out.define("batch_axes", variant.batch_axes);
  out.define("argument_words", variant.argument_words);
  out.define("has_chunks", variant.tiling.key_chunk != variant.tiling.key_width ||
                               variant.tiling.parts_gradients ||
                               variant.routine == Routine::finish_query_sums);
  out.define("has_chosen_rows", variant.routine == Routine::chosen_weights);
  out.define("fuses_exponent", variant.tiling.fuses_exponent);
  if (is_tiled) {
    out.define("owns_keys", owns_keys(variant.loop()));
    define_tiling(out, variant.tiling);
    define_features(out, variant.features);
    if (const auto& motion = variant.features.motion) define_motion(out, variant, *motion);
    if (variant.tiling.is_persistent()) define_pipeline(out, variant);
  }
  out.line("}\n}");
  if (is_tiled) {
    out.include("cuda/device/score/gradient_sums");
    out.include("cuda/device/score/interval");
    define_functions(out, variant.features);
    out.include(text("cuda/device/", variant.tiling.family->name, "/family"));
  }
  out.include(text("cuda/device/", header_of(variant)));

  const std::string parameter =
      variant.is_for_hopper() ? "HopperCall" : text("Parameter<", home.parameter, ">");
  const std::string function = text(home.name, variant.features.motion ? "_tangent" : "");
  const std::string kernel = text("rapt_", function);
  out.line("namespace rapt::gpu {");
  out.line("RAPT_KERNEL(", kernel, ", ", variant.threads(), ", ", variant.tiling.resident_blocks,
           ", ", parameter, ") { ", function, "(call); }\n}");
  const bool is_persistent = variant.tiling.is_persistent();
  return {kernel, out.finish(), is_persistent,
          is_persistent && variant.tiling.warps > 4 ? registers_at_start(variant) : 0};
}

}  // namespace rapt::cuda
