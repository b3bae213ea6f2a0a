// Checks the options of a call, and adds them to its problem.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "base/faults.hpp"
#include "base/memory.hpp"
#include "core/argument.hpp"
#include "core/validate.hpp"
#include "mask/build.hpp"

namespace rapt {
namespace {

constexpr std::array<std::string_view, max_biases> bias_names = {
    "bias[0]", "bias[1]", "bias[2]", "bias[3]", "bias[4]", "bias[5]", "bias[6]", "bias[7]"};

/// Both a cap and its reciprocal must stay well inside float32's normal range.
constexpr double max_softcap = 1e30;

/// Whether `shape` broadcasts to `full`. Sequences may differ in length, and then the last
/// `ragged_axes` axes may also be longer than the longest. If the lengths lie on the device, so
/// that `full` has only bounds for those axes, the kernels check them.
bool broadcasts(const Dims& shape, const Dims& full, int ragged_axes = 0,
                bool are_on_device = false) {
  if (shape.size() != full.size()) return false;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const bool may_be_longer = axis >= shape.size() - ragged_axes;
    const bool fits =
        may_be_longer ? are_on_device || shape[axis] >= full[axis] : shape[axis] == full[axis];
    if (!fits && shape[axis] != 1) return false;
  }
  return true;
}

std::string_view broadcast_rule(int ragged_axes) {
  constexpr std::array rules = {", where any axis may be 1",
                                ", where any axis may be 1 and the keys' may be longer",
                                ", where any axis may be 1 and a token axis may be longer"};
  return rules[ragged_axes];
}

/// Which keys an array over pairs has columns for.
enum class Columns : std::uint8_t { keys, new_tokens };

/// A mask or a bias: an array over (query, key) pairs.
Operand describe_pairs(std::string_view name, const TensorView& tensor, const Problem& problem,
                       Columns columns = Columns::keys) {
  check_memory(name, tensor, problem.device());
  const Batch& batch = problem.batch;
  const bool over_keys = columns == Columns::keys;
  const Dims pairs{batch.longest_query(), over_keys ? batch.longest_key() : batch.longest_query()};
  const int ragged_axes = batch.packed() ? 2 : static_cast<int>(over_keys && batch.ragged());
  const auto fits = [&](const Dims& full) {
    return broadcasts(tensor.shape, full, ragged_axes, problem.device_metadata != nullptr);
  };
  if (fits(pairs)) return {name, tensor, {.row = 0, .column = 1}};

  const Dims full = joined(joined(batch.shape, {problem.heads.query}), pairs);
  if (!fits(full)) {
    const std::string_view last = over_keys ? "keys" : "queries";
    fail(name, " has shape ", tensor.shape, "; expected (queries, ", last, ") = ", pairs,
         " or (batch..., heads, queries, ", last, ") = ", full, broadcast_rule(ragged_axes));
  }
  const int rank = batch.shape.size();
  return {name, tensor, {.batch_rank = rank, .head = rank, .row = rank + 1, .column = rank + 2}};
}

Operand describe_mask(std::string_view name, const TensorView& mask, const Problem& problem,
                      Columns columns) {
  if (mask.dtype != DType::boolean) {
    fail<ArgumentTypeError>(name, " is ", mask.dtype,
                            "; expected bool, true where a key is visible",
                            is_float(mask.dtype) ? ". Pass an additive mask as bias." : "");
  }
  return describe_pairs(name, mask, problem, columns);
}

Operand describe_key_mask(const TensorView& mask, const Problem& problem) {
  check_memory("key_mask", mask, problem.device());
  if (mask.dtype != DType::boolean && !is_integer(mask.dtype)) {
    fail<ArgumentTypeError>("key_mask is ", mask.dtype, "; expected bool, or integers 0 and 1");
  }
  const Batch& batch = problem.batch;
  const Dims full = joined(batch.shape, {batch.longest_key()});
  const int ragged_axes = batch.ragged() ? 1 : 0;
  if (!broadcasts(mask.shape, full, ragged_axes, problem.device_metadata != nullptr)) {
    fail("key_mask has shape ", mask.shape, "; expected (batch..., keys) = ", full,
         broadcast_rule(ragged_axes));
  }
  if (mask.dtype != DType::boolean && is_on_cpu(mask)) {
    for_each_integer(mask, [](Index value) { require(checks::key_mask(value)); });
  }
  return {"key_mask", mask, {.batch_rank = batch.shape.size(), .column = batch.shape.size()}};
}

Index window_side(std::string_view side, std::optional<Index> keys) {
  if (keys.value_or(0) < 0) {
    fail("window has a negative ", side, " side, ", keys.value_or(0),
         "; expected 0 or more. An open side is None (std::nullopt in C++), not -1.");
  }
  return std::min(keys.value_or(Band::open), Band::open);
}

Index checked_start(Index start) {
  require(checks::start(start));
  return start;
}

void describe_starts(const TensorView& starts, const Problem& problem, Masking& masking) {
  check_memory_or_number("q_start", starts, problem.device());
  check_integer("q_start", starts);
  if (starts.rank() != 0 && starts.shape != problem.batch.shape) {
    fail("q_start has shape ", starts.shape,
         "; expected one integer, or one for each sequence: ", problem.batch.shape);
  }
  if (!is_on_cpu(starts)) {
    problem.device_metadata->starts = {"q_start", starts, {.batch_rank = starts.rank()}};
  } else if (starts.rank() == 0 || problem.device_metadata) {
    for_each_integer(starts, [&](Index start) { masking.common_start = checked_start(start); });
  } else {
    for_each_integer(starts, [&](Index start) { masking.starts.push_back(checked_start(start)); });
  }
}

/// 0 if it lies on the device.
std::uint64_t seed_in(const TensorView& array, const Problem& problem) {
  check_memory_or_number("seed_array", array, problem.device());
  check_integer("seed_array", array);
  if (std::ranges::any_of(array.shape, [](Index size) { return size != 1; })) {
    fail("seed_array has shape ", array.shape, "; expected one integer");
  }
  if (!is_on_cpu(array)) {
    problem.device_metadata->seed = {"seed_array", array, {}};
    return 0;
  }
  const DType bits = array.dtype == DType::u64 ? DType::i64 : array.dtype;
  return read_integer(static_cast<const std::byte*>(array.data), bits);
}

Operand describe_alibi(const TensorView& slopes, const Problem& problem) {
  check_memory("alibi", slopes, problem.device());
  check_float("alibi", slopes);
  const Dims heads{problem.heads.query};
  if (slopes.shape == heads) return {"alibi", slopes, {.head = 0}};

  const Dims full = joined(problem.batch.shape, heads);
  const int rank = problem.batch.shape.size();
  if (!broadcasts(slopes.shape, full) || slopes.shape[rank] != heads[0]) {
    fail("alibi has shape ", slopes.shape, "; expected (heads,) = ", heads,
         " or (batch..., heads) = ", full);
  }
  return {"alibi", slopes, {.batch_rank = rank, .head = rank}};
}

Operand describe_sinks(const TensorView& sinks, const Problem& problem) {
  check_memory("sinks", sinks, problem.device());
  check_float("sinks", sinks);
  const Dims heads{problem.heads.query};
  if (sinks.shape != heads) fail("sinks has shape ", sinks.shape, "; expected (heads,) = ", heads);
  return {"sinks", sinks, {.head = 0}};
}

double checked_scale(double scale, DType sum_type) {
  const double most = sum_type == DType::f64 ? std::numeric_limits<double>::max()
                                             : std::numeric_limits<float>::max();
  if (std::isnan(scale) || std::abs(scale) > most) {
    fail("scale is ", scale, "; expected a number that is finite in ", sum_type);
  }
  return scale;
}

double checked_softcap(double cap) {
  if (std::isnan(cap) || cap < 1 / max_softcap || cap > max_softcap) {
    fail("softcap is ", cap, "; expected a positive number from ", 1 / max_softcap, " to ",
         max_softcap, ". Leave it out for no cap.");
  }
  return cap;
}

void check_tables(std::string_view name, const Function& function, Device device) {
  int number = 0;
  for (const TensorView& table : function.tables()) {
    check_memory_or_number(text("table ", number++, " of ", name), table, device);
  }
}

/// One for all the sequences, or one each, or none if no query meets a key. A sequence without
/// pairs asks nothing of a mask, wherever it lies.
std::vector<mask::Extent> extents_of(const Problem& problem) {
  const Batch& batch = problem.batch;
  if (problem.q.tensor.empty() || problem.k.tensor.empty()) return {};
  // An empty extent asks only for the sequences and heads. The kernels check the rest.
  if (problem.device_metadata && (batch.ragged() || problem.device_metadata->starts))
    return {mask::Extent{}};
  const bool are_alike = !batch.ragged() && problem.masking.starts.empty();
  std::vector<mask::Extent> extents(are_alike ? 1 : batch.entries());
  for (Index b = 0; b < std::ssize(extents); ++b) {
    const Placement placement = batch.placement(b);
    if (!placement.has_pairs()) continue;
    const Index first = problem.masking.first_position(placement);
    extents[b] = {{first, first + placement.queries.size()},
                  problem.first_key.value_or(0) + placement.keys.size()};
  }
  if (std::ranges::all_of(extents, [](const mask::Extent& each) { return each.keys == 0; })) {
    return {};
  }
  return extents;
}

void check_mask_function(const Function& function, const Problem& problem) {
  mask::check_is_mask(function.graph());
  check_tables("mask", function, problem.device());
}

std::shared_ptr<const mask::Grid> describe_blocks(const BlockMask& blocks, const Problem& problem) {
  if (problem.device_metadata && blocks.device() != problem.device()) {
    fail("mask is on ", blocks.device(), ", but q is on ", problem.device(),
         "; expected one device. Copy its bytes there, and pass mask.on_device(device, copy).");
  }
  const std::vector<mask::Extent> extents = extents_of(problem);
  if (extents.empty()) return {};
  if (problem.device_metadata) problem.device_metadata->block_mask = blocks;
  mask::check_covers(*blocks.grid(), problem.batch.entries(), problem.heads.query, extents);
  return blocks.grid();
}

std::shared_ptr<ScoreMod> describe_score_mod(const Function& function, const Problem& problem) {
  if (function.graph().result().type == expr::Type::boolean) {
    fail<ArgumentTypeError>(
        "score_mod returns bool; expected a number. Pass a function that hides keys as mask.");
  }
  check_tables("score_mod", function, problem.device());
  auto score_mod = std::make_shared<ScoreMod>();
  score_mod->graph = expr::for_scores_of(expr::type_of(problem.sum_type()), function.graph());
  return score_mod;
}

void describe_masking(const Options& options, Problem& problem) {
  Masking& masking = problem.masking;
  masking.band = {.left = window_side("left", options.window.left),
                  .right = window_side("right", options.window.right)};
  if (options.causal) masking.band.right = 0;
  if (const auto* start = std::get_if<Index>(&options.q_start)) {
    masking.common_start = checked_start(*start);
  } else if (const auto* starts = std::get_if<TensorView>(&options.q_start)) {
    describe_starts(*starts, problem, masking);
  }
  if (options.key_mask) masking.key_mask = describe_key_mask(*options.key_mask, problem);
  if (const auto* array = std::get_if<TensorView>(&options.mask)) {
    masking.mask = describe_mask("mask", *array, problem, Columns::keys);
  } else if (const auto* function = std::get_if<Function>(&options.mask)) {
    check_mask_function(*function, problem);
  } else if (const auto* blocks = std::get_if<BlockMask>(&options.mask)) {
    const std::span<const std::byte> bytes = blocks->bytes();
    const std::byte* const used =
        problem.device_metadata ? blocks->bytes_on_device() : bytes.data();
    masking.saved_blocks = {
        "mask", {used, DType::u8, {std::ssize(bytes)}, {1}, problem.device()}, {}};
  }
}

void describe_scoring(const Options& options, Problem& problem) {
  Scoring& scoring = problem.scoring;
  scoring.scale = options.scale ? checked_scale(*options.scale, problem.sum_type())
                                : 1 / std::sqrt(problem.sizes.key);
  if (options.softcap) scoring.softcap = checked_softcap(*options.softcap);
  if (options.alibi) scoring.alibi = describe_alibi(*options.alibi, problem);
  if (options.bias.size() > max_biases) {
    fail("bias has ", options.bias.size(), " arrays; expected at most ", max_biases);
  }
  for (const TensorView& bias : options.bias) {
    const auto name = options.bias.size() == 1 ? "bias" : bias_names[scoring.biases.size()];
    if (bias.dtype == DType::boolean) {
      fail<ArgumentTypeError>(name, " is bool; expected a float type. Pass a bool array as mask.");
    }
    check_float(name, bias);
    scoring.biases.push_back(describe_pairs(name, bias, problem));
  }
  if (options.sinks) scoring.sinks = describe_sinks(*options.sinks, problem);
  if (options.score_mod) scoring.score_mod = describe_score_mod(*options.score_mod, problem);
}

Dropout describe_dropout(const Problem& problem, const Options& options) {
  const double chance = options.dropout;
  if (std::isnan(chance) || chance < 0 || chance > 1) {
    fail("dropout is ", chance, "; expected a probability from 0 to 1");
  }
  if (options.seed && options.seed_array) fail("seed and seed_array are both given; expected one");
  const auto seed = options.seed_array ? seed_in(*options.seed_array, problem) : options.seed;
  if (!seed) fail("dropout is ", chance, ", but seed is absent; expected a seed to draw from");
  // At a chance of 1, the one draw in 2^32 that reaches the threshold is scaled to nothing.
  return {
      .seed = *seed,
      .threshold = static_cast<std::uint32_t>(std::min(std::round(chance * 0x1p32), 0x1p32 - 1)),
      .scale = chance == 1 ? 0 : 1 / (1 - chance)};
}

}  // namespace

std::shared_ptr<const mask::Grid> build_blocks(const expr::Graph& function,
                                               const Problem& problem) {
  const std::vector<mask::Extent> extents = extents_of(problem);
  if (extents.empty()) return {};
  const Band band = problem.masking.band;
  return mask::build(function, problem.batch.entries(), problem.heads.query, extents,
                     mask::default_cache_bytes, {-band.left, band.right + 1});
}

void describe_options(const Inputs& inputs, const Options& options, Purpose purpose,
                      Problem& problem) {
  problem.stream = options.stream;
  describe_masking(options, problem);
  if (inputs.cached && inputs.cached->options.new_token_mask) {
    problem.masking.new_token_mask = describe_mask(
        "new_token_mask", *inputs.cached->options.new_token_mask, problem, Columns::new_tokens);
  }
  describe_scoring(options, problem);
  if (options.dropout != 0) problem.dropout = describe_dropout(problem, options);
  if (const auto* blocks = std::get_if<BlockMask>(&options.mask)) {
    problem.masking.blocks = describe_blocks(*blocks, problem);
  }
  if (const auto* function = std::get_if<Function>(&options.mask);
      function != nullptr && problem.device_metadata) {
    problem.device_metadata->mask_function = *function;
  } else if (function != nullptr && purpose == Purpose::run) {
    problem.masking.blocks = build_blocks(function->graph(), problem);
  }
}

}  // namespace rapt
