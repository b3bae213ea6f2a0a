#include "cpu/function/programs.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/float_mode.hpp"
#include "base/lru_cache.hpp"
#include "core/score_mod.hpp"
#include "cpu/function/tables.hpp"
#include "expr/evaluate.hpp"
#include "mask/lookup.hpp"

namespace rapt::cpu {
namespace {

Setting setting_of(const Problem& problem, KernelShape shape) {
  const auto up_to = [](Index count) { return Range{0, std::max<Index>(count, 1)}; };
  Range positions = up_to(1);
  for (Index b = 0; b < problem.batch.entries() && !problem.q.tensor.empty(); ++b) {
    const Sequence s = problem.sequence(problem.batch.placement(b));
    positions = {std::min(positions.begin, s.first_position),
                 std::max(positions.end, s.first_position + s.queries)};
  }
  return {.region = {.batches = up_to(problem.batch.entries()),
                     .heads = up_to(problem.heads.query),
                     .queries = positions,
                     .keys = up_to(problem.first_key.value_or(0) + problem.batch.longest_key())},
          .group = problem.heads.group(),
          .shape = shape};
}

/// The listing of a function, or of its derivative if `wanted` tells which tables have gradients.
std::shared_ptr<const Listing> lower_once(const expr::Graph& function, const Setting& setting,
                                          expr::Faults faults, const std::vector<bool>* wanted) {
  // The cache is never destroyed, since a thread may still be in a call while the process exits.
  static auto* const cache = new LruCache<Listing>();
  CacheKey key;
  key.add(setting.region, setting.group, setting.shape, setting.order, faults, wanted != nullptr);
  key.add_list(function.nodes());
  for (std::size_t n = 0; const TensorView& table : function.tables()) {
    key.add(table.dtype, wanted != nullptr && (*wanted)[n++]);
    key.add_list(table.shape);
    key.add_list(table.strides);
  }
  return cache->get(std::move(key), [&] {
    const FloatMode mode(Subnormals::keep);  // Lowering computes bounds and constants.
    return wanted == nullptr ? lower(function, setting, faults)
                             : lower(differentiate(function, *wanted), setting);
  });
}

/// Whether a graph reads neither the score nor a wanted table.
bool has_no_gradient(const expr::Graph& graph, const std::vector<bool>& wanted) {
  return std::ranges::none_of(graph.nodes(), [&](const expr::Node& node) {
    return node.op == expr::Op::score || (node.op == expr::Op::read && wanted[node.table]);
  });
}

}  // namespace

Programs::Programs(const Problem& problem, KernelShape shape, RowOrder order) {
  start(problem, shape, order, nullptr);
}

Programs::Programs(const Problem& problem, KernelShape shape, const TangentArrays& tangents) {
  start(problem, shape, RowOrder::regular, &tangents);
}

Programs::Programs(const Problem& problem, KernelShape shape, std::span<const Range> sums,
                   const TangentArrays* tangents) {
  start(problem, shape, RowOrder::regular, tangents);
  if (!problem.scoring.score_mod) return;
  std::vector<bool> wanted(tables_.size());
  for (std::size_t n = 0; n < sums.size(); ++n) {
    tables_[n].sums = sums[n];
    wanted[n] = !sums[n].empty();
  }
  functions_.derivative = add(problem.scoring.score_mod->graph, &wanted);
  if (tangents == nullptr || !tangents->score_mod) return;
  const auto& [slope, drift] = *tangents->score_mod;
  if (!has_no_gradient(slope, wanted)) functions_.slope_derivative = add(slope, &wanted);
  if (drift && !has_no_gradient(*drift, wanted)) functions_.drift_derivative = add(*drift, &wanted);
}

void Programs::start(const Problem& problem, KernelShape shape, RowOrder order,
                     const TangentArrays* tangents) {
  if (const auto& grid = problem.masking.blocks) {
    functions_.mask_scratch_bytes = static_cast<Index>(mask::scratch_bytes(*grid));
  }
  if (!problem.scoring.score_mod) return;
  const expr::Graph& function = problem.scoring.score_mod->graph;
  const expr::Linearisation* const linear =
      tangents != nullptr && tangents->score_mod ? &*tangents->score_mod : nullptr;
  for (const TensorView& table : (linear == nullptr ? function : linear->slope).tables()) {
    tables_.push_back(place_of(table, {}));
  }
  setting_ = setting_of(problem, shape);
  setting_.order = order;
  functions_.score = add(function);
  if (linear == nullptr) return;
  functions_.slope = add(linear->slope);
  if (linear->drift) functions_.drift = add(*linear->drift);
}

const Program* Programs::add(const expr::Graph& graph, const std::vector<bool>* wanted) {
  // Only the function itself has faults. The others also read in the branches that it did not take.
  const bool is_derivative = !owned_.empty();
  Owned& owned = owned_.emplace_front();
  owned.listing = lower_once(graph, setting_,
                             is_derivative ? expr::Faults::ignored : expr::Faults::tracked, wanted);
  for (int level = 0; level < computed_levels; ++level) {
    const std::vector<Step>& steps = owned.listing->steps[level];
    owned.program.stages[level] = {steps.data(), static_cast<int>(steps.size()),
                                   owned.listing->registers[level]};
  }
  owned.program.group = setting_.group;
  owned.program.is_derivative = is_derivative;
  owned.program.tables = tables_.data();
  functions_.derivatives_read_score |= is_derivative && owned.listing->reads_score;
  return &owned.program;
}

void apply_to_lanes(expr::Op op, expr::Type type, const void* a, const void* b, void* results,
                    int count) noexcept {
  constexpr std::size_t lane_bytes = 8;
  const expr::Node node{.op = op, .type = type};
  const auto in_use = [type](expr::Value& value) {
    return type == expr::Type::integer ? static_cast<void*>(&value.integer) : &value.real;
  };
  for (std::size_t at = 0; at < count * lane_bytes; at += lane_bytes) {
    std::array<expr::Value, 2> operands{};
    std::memcpy(in_use(operands[0]), static_cast<const std::byte*>(a) + at, lane_bytes);
    std::memcpy(in_use(operands[1]), static_cast<const std::byte*>(b) + at, lane_bytes);
    expr::Value result = expr::apply(node, type, operands);
    std::memcpy(static_cast<std::byte*>(results) + at, in_use(result), lane_bytes);
  }
}

void report_fault(const Sequence& s, Index head, Index token, Index key, double score) noexcept {
  s.score_mod->report({.batch = s.number,
                       .head = head,
                       .query = s.first_position + token,
                       .key = s.first_key + key,
                       .score = score});
}

}  // namespace rapt::cpu
