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
                                          const std::vector<bool>* wanted) {
  // The cache is never destroyed, since a thread may still be in a call while the process exits.
  static auto* const cache = new LruCache<Listing>();
  CacheKey key;
  key.add(setting.region, setting.group, setting.shape, setting.order, wanted != nullptr);
  key.add_list(function.nodes());
  for (std::size_t n = 0; const TensorView& table : function.tables()) {
    key.add(table.dtype, wanted != nullptr && (*wanted)[n++]);
    key.add_list(table.shape);
    key.add_list(table.strides);
  }
  return cache->get(std::move(key), [&] {
    const FloatMode mode(Subnormals::keep);  // Lowering computes bounds and constants.
    return wanted == nullptr ? lower(function, setting)
                             : lower(differentiate(function, *wanted), setting);
  });
}

}  // namespace

Programs::Programs(const Problem& problem, KernelShape shape, RowOrder order) {
  if (const auto& grid = problem.masking.blocks) {
    functions_.mask_scratch_bytes = static_cast<Index>(mask::scratch_bytes(*grid));
  }
  if (!problem.scoring.score_mod) return;
  const expr::Graph& function = problem.scoring.score_mod->graph;
  for (const TensorView& table : function.tables()) tables_.push_back(place_of(table, {}));
  Setting setting = setting_of(problem, shape);
  setting.order = order;
  functions_.score = keep(score_, lower_once(function, setting, nullptr), setting.group);
}

Programs::Programs(const Problem& problem, KernelShape shape, std::span<const Range> sums)
    : Programs(problem, shape) {
  if (!problem.scoring.score_mod) return;
  std::vector<bool> wanted(tables_.size());
  for (std::size_t n = 0; n < sums.size(); ++n) {
    tables_[n].sums = sums[n];
    wanted[n] = !sums[n].empty();
  }
  const Setting setting = setting_of(problem, shape);
  functions_.derivative = keep(
      derivative_, lower_once(problem.scoring.score_mod->graph, setting, &wanted), setting.group);
  derivative_.program.is_derivative = true;
}

const Program* Programs::keep(Owned& owned, std::shared_ptr<const Listing> listing,
                              Index group) const {
  owned.listing = std::move(listing);
  for (int level = 0; level < computed_levels; ++level) {
    const std::vector<Step>& steps = owned.listing->steps[level];
    owned.program.stages[level] = {steps.data(), static_cast<int>(steps.size()),
                                   owned.listing->registers[level]};
  }
  owned.program.group = group;
  owned.program.reads_score = owned.listing->reads_score;
  owned.program.tables = tables_.data();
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
