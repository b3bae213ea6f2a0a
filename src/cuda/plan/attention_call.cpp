#include "cuda/plan/attention_call.hpp"

#include <cstdlib>
#include <cstring>

#include "base/text.hpp"
#include "cuda/jit/function_text.hpp"
#include "cuda/plan/counts.hpp"
#include "cuda/plan/persistent.hpp"
#include "cuda/plan/placing.hpp"
#include "cuda/plan/workspace.hpp"
#include "mask/grid.hpp"

namespace rapt::cuda {
namespace {

static_assert(max_biases == gpu::max_biases);

/// Where a part of a block mask's bytes lies in their copy.
template <class T>
const T* in_copy(const BlockMask& mask, const void* part) {
  if (part == nullptr) return nullptr;
  const std::ptrdiff_t offset = static_cast<const std::byte*>(part) - mask.bytes().data();
  return reinterpret_cast<const T*>(mask.bytes_on_device() + offset);
}

/// The function that kernels evaluate. A block mask needs its own only for unstored blocks.
std::optional<expr::Graph> mask_of(const DeviceMetadata& device_metadata) {
  if (device_metadata.mask_function) return device_metadata.mask_function->graph();
  if (!device_metadata.block_mask || !device_metadata.block_mask->grid()->lines().some_unstored)
    return {};
  expr::Graph function = device_metadata.block_mask->function().graph();
  for (TensorView& table : function.tables()) {
    table.data = in_copy<std::byte>(*device_metadata.block_mask, table.data);
    table.device = device_metadata.block_mask->device();
  }
  return function;
}

/// Points the function at copies of its single numbers on the host, which a plan may outlive.
/// Null if it has none.
std::shared_ptr<const std::vector<Index>> copy_host_numbers(expr::Graph& function) {
  const std::span<TensorView> tables = function.tables();
  std::shared_ptr<std::vector<Index>> copies;
  for (std::size_t n = 0; n < tables.size(); ++n) {
    TensorView& table = tables[n];
    if (table.empty() || !FunctionPlan::is_passed_by_value(table)) continue;
    if (!copies) copies = std::make_shared<std::vector<Index>>(tables.size());
    table.data = std::memcpy(&(*copies)[n], table.data, size_of(table.dtype));
  }
  return copies;
}

gpu::Blocks blocks_of(const BlockMask& mask) {
  const mask::Lines& lines = mask.grid()->lines();
  const mask::Layout& layout = mask.grid()->layout();
  return {.starts = in_copy<std::uint32_t>(mask, lines.starts.data()),
          .runs = in_copy<std::uint32_t>(mask, lines.runs.data()),
          .patterns = in_copy<std::uint64_t>(mask, lines.patterns.data()),
          .run_count = static_cast<std::uint32_t>(lines.runs.size()),
          .pattern_count = static_cast<std::uint32_t>(lines.patterns.size()),
          .rows = layout.plane(0, 0).rows(),
          .lines_per_sequence = layout.plane(1, 0).first_line,
          .lines_per_head = layout.plane(0, 1).first_line};
}

/// A page that has been checked fits in 29 bits, so kernels read only the low word of a wide entry.
DType page_type_of(const Operand& table) {
  return table && size_of(table.tensor.dtype) < 4 ? table.tensor.dtype : DType::i32;
}

bool has_dropout(const Problem& problem) {
  return problem.dropout.threshold != 0 || problem.dropout.scale != 1;
}

/// Each packed sequence may end in a block that it does not fill.
Index grid_over(gpu::Attention& call, bool is_packed, Index rows, int block_rows, int chunks) {
  const Index slots =
      is_packed ? rows / block_rows + call.batch.count : blocks_for(rows, block_rows);
  return AttentionCall::grid(call, is_packed, slots, chunks);
}

}  // namespace

std::optional<std::string> size_refusal(const Problem& problem) {
  const Batch& batch = problem.batch;
  // A cache may have room for more. The kernels check its lengths.
  const Index keys =
      batch.cached ? problem.k.size(0) : problem.first_key.value_or(0) + batch.key_tokens;
  for (const Index count :
       {batch.entries(), problem.heads.query, problem.heads.kv, keys,
        problem.q.tensor.empty() ? batch.query_tokens
                                 : batch.query_tokens * problem.heads.group()}) {
    if (count <= gpu::max_count) continue;
    return text("it counts sequences, heads, pages, keys and a KV head's queries up to ",
                gpu::max_count, ", and this call has ", count);
  }
  return {};
}

Variant tiled_variant(Loop loop, Features features, DType sum_type, HeadSizes sizes,
                      const Target& target) {
  // In the forward pass, a soft cap keeps nothing in registers.
  const bool keeps_tanh = features.has_softcap && (!is_forward(loop) || features.motion);
  const Demands demands{.sum_type = sum_type,
                        .has_masks = features.has_masks(),
                        .has_score_terms = keeps_tanh || features.has_alibi ||
                                           features.biases > 0 || features.has_score_function ||
                                           features.has_dropout,
                        .has_byte_cache = size_of(features.key_type) == 1,
                        .has_softcap = features.has_softcap,
                        .motion = features.motion};
  features.converts_float8 =
      features.key_type == DType::f8_e4m3 && target.limits.architecture >= 89;
  static_assert(static_cast<Routine>(Loop::key_weights) == Routine::key_weights);
  return {.routine = static_cast<Routine>(loop),
          .sum_type = sum_type,
          .tiling = target.family->tiling_for(loop, sizes, demands, target.limits),
          .features = features};
}

AttentionCall::AttentionCall(const Problem& problem, const Target& target, Values values,
                             const TangentArrays* tangents)
    : problem_(problem),
      tangents_(tangents),
      target_(target),
      sizes_{problem.sizes.key, values == Values::used ? problem.sizes.value : 0},
      mask_(mask_of(*problem.device_metadata)) {
  // Only functions take p in fewer than 64 bits.
  has_wide_positions_ = (mask_ || problem.scoring.score_mod) &&
                        (problem.device_metadata->starts ||
                         std::abs(problem.masking.common_start.value_or(0)) > gpu::max_count / 2);
  const int first_word = tangents != nullptr ? Arguments::tangent_words : 0;
  if (mask_) {
    mask_numbers_ = copy_host_numbers(*mask_);
    mask_plan_.emplace(*mask_, first_word, has_wide_positions_);
  }
  if (const auto& function = problem.scoring.score_mod) {
    score_plan_.emplace(function->graph, mask_plan_ ? mask_plan_->end_word() : first_word,
                        has_wide_positions_);
  }
  if (tangents != nullptr && tangents->score_mod && score_plan_) {
    const auto& [slope, drift] = *tangents->score_mod;
    slope_ = {&slope, {slope, *score_plan_, has_wide_positions_}};
    if (drift) drift_ = {&*drift, {*drift, slope_->plan, has_wide_positions_}};
  }
}

void AttentionCall::add_motion(Features& features, const std::vector<bool>* wanted_tables) const {
  Motion motion{.queries = static_cast<bool>(tangents_->dot_q),
                .keys = static_cast<bool>(tangents_->dot_k),
                .values = static_cast<bool>(tangents_->dot_v),
                .tables = drift_.has_value()};
  for (std::size_t n = 0; n < tangents_->dot_biases.size(); ++n) {
    if (tangents_->dot_biases[n]) motion.biases |= 1U << n;
  }
  features.motion = motion;

  const auto source = [&](const Derived& part) {
    if (wanted_tables == nullptr) return &score_source(*part.graph, part.plan, nullptr);
    // The tables' tangents follow the tables, and get no gradients.
    std::vector<bool> wanted = *wanted_tables;
    wanted.resize(part.graph->tables().size());
    return &score_source(*part.graph, part.plan, &wanted);
  };
  if (slope_) features.slope_source = source(*slope_);
  if (drift_) features.drift_source = source(*drift_);
}

Variant AttentionCall::variant(Loop loop, const std::vector<bool>* wanted_tables) const {
  const Masking& masking = problem_.masking;
  const Scoring& scoring = problem_.scoring;
  const DType type = problem_.q.tensor.dtype;
  Features f{.query_type = type,
             .key_type = problem_.k.tensor.dtype,
             .grad_out_type = type,
             .result_type = type,
             .second_result_type = type,
             .is_paged = static_cast<bool>(problem_.device_metadata->page_table),
             .page_type = page_type_of(problem_.device_metadata->page_table),
             .scales_keys = static_cast<bool>(problem_.k_token_scales),
             .scales_values = static_cast<bool>(problem_.v_token_scales),
             .has_key_mask = static_cast<bool>(masking.key_mask),
             .key_mask_type = masking.key_mask ? masking.key_mask.tensor.dtype : DType::boolean,
             .has_mask_array = static_cast<bool>(masking.mask),
             .has_new_token_mask = static_cast<bool>(masking.new_token_mask),
             .has_blocks = problem_.device_metadata->block_mask.has_value(),
             .has_softcap = scoring.softcap != 0,
             .has_alibi = static_cast<bool>(scoring.alibi),
             .has_dropout = has_dropout(problem_),
             .has_wide_positions = has_wide_positions_};
  for (const Operand& bias : scoring.biases) {
    f.bias_types |= static_cast<std::uint32_t>(bias.tensor.dtype) << 4 * f.biases++;
  }
  if (mask_ && mask_plan_) {
    f.has_mask_function = true;
    f.mask_may_fault = may_fault(*mask_, *mask_plan_);
    f.mask_reads_tables = may_miss_a_table(*mask_);
    f.mask_source = &mask_source(*mask_, *mask_plan_);
  }
  if (score_plan_) {
    f.has_score_function = true;
    f.score_reads_tables = may_miss_a_table(scoring.score_mod->graph);
    f.score_source = &score_source(scoring.score_mod->graph, *score_plan_, wanted_tables);
  }
  if (tangents_ != nullptr) add_motion(f, wanted_tables);
  Variant made = tiled_variant(loop, f, problem_.sum_type(), sizes_, target_);
  choose_copiers(made, problem_);
  return made;
}

gpu::Attention AttentionCall::begin(Queue& queue, Arguments& arguments,
                                    std::span<void* const> table_sums) const {
  if (const auto refusal = target_.family->refusal(problem_)) {
    fail<BackendError>("the arrays that were bound do not suit the plan's back end: ", *refusal);
  }
  const Masking& masking = problem_.masking;
  const Scoring& scoring = problem_.scoring;
  const DeviceMetadata& device_metadata = *problem_.device_metadata;
  // The source spells out where the tangents and the functions' arguments lie, so those come first.
  if (tangents_ != nullptr) arguments.make_room_for_tangents();
  if (mask_ && mask_plan_) mask_plan_->add_arguments(arguments, mask_->tables());
  if (score_plan_) score_plan_->add_arguments(arguments, scoring.tables(), table_sums);
  if (slope_) slope_->plan.add_arguments(arguments, slope_->graph->tables());
  if (drift_) drift_->plan.add_arguments(arguments, drift_->graph->tables());

  gpu::Attention call{};
  call.batch = place_sequences(queue, problem_);
  call.kv_heads = static_cast<int>(problem_.heads.kv);
  call.group = gpu::Divisor::of(static_cast<int>(problem_.heads.group()));
  call.key_size = sizes_.key;
  call.value_size = sizes_.value;
  call.q = arguments.array(problem_.q);
  call.k = arguments.array(problem_.k);
  call.v = arguments.array(problem_.v);
  call.k_scale = arguments.scale(problem_.k_scales, device_metadata.k_scale);
  call.v_scale = arguments.scale(problem_.v_scales, device_metadata.v_scale);
  if (problem_.k_token_scales || problem_.v_token_scales) {
    call.token_scales = arguments.size();
    arguments.add(arguments.array(problem_.k_token_scales));
    arguments.add(arguments.array(problem_.v_token_scales));
  }

  call.band_left = masking.band.left;
  call.band_right = masking.band.right;
  call.key_mask = arguments.array(masking.key_mask);
  call.mask = arguments.array(masking.mask);
  call.new_token_mask = arguments.array(masking.new_token_mask);
  if (device_metadata.block_mask) call.blocks = blocks_of(*device_metadata.block_mask);

  call.scale = scoring.scale;
  call.softcap = number_of(scoring.softcap);
  call.inverse_softcap = number_of(scoring.softcap == 0 ? 0 : 1 / scoring.softcap);
  call.alibi = arguments.array(scoring.alibi);
  for (std::size_t n = 0; n < scoring.biases.size(); ++n) {
    call.biases[n] = arguments.array(scoring.biases[n]);
  }
  call.sinks = arguments.array(scoring.sinks);

  call.seed = problem_.dropout.seed;
  call.seed_array = arguments.array(device_metadata.seed);
  call.dropout_threshold = problem_.dropout.threshold;
  call.dropout_scale = number_of(problem_.dropout.scale);
  return call;
}

gpu::Tangents AttentionCall::describe_tangents(Queue& queue, Arguments& arguments) const {
  const auto readable = [&](const Operand& tangent) {
    const bool needs_copy =
        tangent && target_.family->has_tensor_cores && !has_aligned_rows(tangent, 16);
    return arguments.array(needs_copy ? gathered(queue, tangent) : tangent);
  };
  gpu::Tangents tangents{};
  tangents.q = readable(tangents_->dot_q);
  tangents.k = readable(tangents_->dot_k);
  tangents.v = readable(tangents_->dot_v);
  for (std::size_t n = 0; n < tangents_->dot_biases.size(); ++n) {
    tangents.biases[n] = arguments.array(tangents_->dot_biases[n]);
  }
  return tangents;
}

Index AttentionCall::grid_over_rows(gpu::Attention& call, int block_rows, int chunks) const {
  if (problem_.q.tensor.empty()) return 0;
  return grid_over(call, call.batch.has_packed_queries, rows(), block_rows, chunks);
}

Index AttentionCall::grid_over_keys(gpu::Attention& call, int block_rows, int chunks) const {
  if (problem_.k.tensor.empty()) return 0;
  return grid_over(call, call.batch.has_packed_keys, problem_.batch.key_tokens, block_rows, chunks);
}

Index AttentionCall::grid(gpu::Attention& call, bool is_packed, Index slots, int chunks) {
  call.grid = {chunks, slots};
  return (is_packed ? 1 : Index{call.batch.count}) * call.kv_heads * slots * chunks;
}

}  // namespace rapt::cuda
