#include "mask/evaluator.hpp"

#include <algorithm>
#include <bit>
#include <memory>

#include "mask/node_values.hpp"
#include "mask/pass.hpp"

namespace rapt::mask {
namespace {

using expr::Id;
using expr::Type;

/// So many rows of the numbers that vary by pair stay in the L1 cache.
constexpr Index rows_in_cache = 64;

}  // namespace

Evaluator::Evaluator(const expr::Graph& function, const expr::Region& hull,
                     expr::TableExtremes* extremes)
    : function_(&function), scratch_bytes_(function.size() * sizeof(NodeValues)) {
  std::vector<expr::Bounds> bounds(function.size());
  expr::find_bounds(function, hull, extremes, bounds);
  steps_.reserve(function.size());
  for (const Variation variation : find_variations(function, bounds)) steps_.push_back({variation});
  steps_.back().is_read_by_row = true;

  Index numbers_by_pair = 0;
  for (Id id = 0; id < function.size(); ++id) {
    const expr::Node& node = function[id];
    if (node.type == Type::integer && !fits(bounds[id], 31)) is_narrow_ = false;
    if (steps_[id].variation != Variation::by_pair) continue;
    if (node.type != Type::boolean) ++numbers_by_pair;
    for (const Id operand : node.operands) steps_[operand].is_read_by_row = true;
  }
  while (band_ > 1 && band_ * numbers_by_pair > rows_in_cache) band_ /= 2;

  for (Id id = 0; id < function.size(); ++id) {
    if (function[id].type == Type::boolean) continue;
    const bool is_narrow = is_narrow_ && function[id].type == Type::integer;
    const Index lines = steps_[id].variation == Variation::by_pair ? band_ : 2;
    steps_[id].lanes = scratch_bytes_;
    scratch_bytes_ += lines * block_size * (is_narrow ? sizeof(std::int32_t) : sizeof(double));
  }
}

NodeValues* Evaluator::specialise(std::span<const expr::Bounds> bounds,
                                  std::byte* scratch) const noexcept {
  const expr::Graph& function = *function_;
  auto* values = reinterpret_cast<NodeValues*>(scratch);
  std::uninitialized_default_construct_n(values, function.size());
  for (Id id = 0; id < function.size(); ++id) values[id].is_needed = id == function.size() - 1;
  for (Id id = function.size() - 1; id >= 0; --id) {
    NodeValues& node = values[id];
    if (!node.is_needed) continue;
    node.is_settled = !bounds.empty() && is_settled(function[id].type, bounds[id]);
    node.variation = node.is_settled ? Variation::none : steps_[id].variation;
    node.band_mask = band_ - 1;
    node.lanes = scratch + steps_[id].lanes;
    if (node.is_settled) continue;
    for (const Id operand : function[id].operands) values[operand].is_needed = true;
  }
  return values;
}

Evaluator::Answer Evaluator::evaluate(const Block& block, std::span<const expr::Bounds> bounds,
                                      std::byte* scratch) const noexcept {
  const Id size = function_->size();
  const Index rows = block.positions.size();
  const bool with_faults = !bounds.empty() && bounds.back().may_fault;
  NodeValues* values = specialise(bounds, scratch);
  const Pass pass{*function_, block, values, is_narrow_, with_faults};

  for (Id id = 0; id < size; ++id) {
    NodeValues& node = values[id];
    if (!node.is_needed || node.variation == Variation::by_pair) continue;
    if (node.is_settled) {
      set_constant(pass, id, bounds[id].low);
    } else {
      compute(pass, id, edges_of(node.variation));
    }
    const Index rows_read = steps_[id].is_read_by_row ? rows : 1;
    if ((*function_)[id].type == Type::boolean) node.bits.spread(node.variation, rows_read);
    if (with_faults) node.faults.spread(node.variation, rows_read);
  }

  const NodeValues& answer = values[size - 1];
  for (Index row = 0; answer.variation == Variation::by_pair && row < rows; row += band_) {
    for (Id id = 0; id < size; ++id) {
      if (!values[id].is_needed || values[id].variation != Variation::by_pair) continue;
      compute(pass, id, {row, std::min(row + band_, rows)});
    }
  }
  return {&answer.bits[0], with_faults ? &answer.faults[0] : nullptr};
}

Evaluator::Numbers Evaluator::numbers(const Block& block, std::byte* scratch) const noexcept {
  evaluate(block, {}, scratch);
  const NodeValues& answer = reinterpret_cast<const NodeValues*>(scratch)[function_->size() - 1];
  const Index line = edges_of(answer.variation).begin;
  Numbers found;
  if (function_->result().type != Type::integer) {
    const double* reals = answer.lanes_of<double>(line);
    std::transform(reals, reals + block_size, found.begin(),
                   [](double x) { return x == 0 ? 0 : std::bit_cast<std::uint64_t>(x); });
  } else if (is_narrow_) {
    std::copy_n(answer.lanes_of<std::int32_t>(line), block_size, found.begin());
  } else {
    std::copy_n(answer.lanes_of<std::int64_t>(line), block_size, found.begin());
  }
  if (line == left_edge) std::ranges::reverse(found);
  return found;
}

}  // namespace rapt::mask
