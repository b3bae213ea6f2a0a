#include "mask/evaluator.hpp"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "mask/pass.hpp"

namespace rapt::mask {
namespace {

using expr::Id;
using expr::Type;

/// So many rows of the numbers that vary by pair stay in the L1 cache.
constexpr Index rows_in_cache = 64;

}  // namespace

Evaluator::Evaluator(expr::NormalForm form)
    : form_(std::move(form)),
      steps_(form_.graph.size()),
      scratch_bytes_(steps_.size() * sizeof(NodeValues)) {
  const expr::Graph& function = form_.graph;
  steps_[form_.answer].is_read_by_row = true;
  if (form_.fault) steps_[*form_.fault].is_read_by_row = true;

  Index numbers_by_pair = 0;
  for (Id id = 0; id < function.size(); ++id) {
    const expr::Node& node = function[id];
    if (node.type == Type::integer && !form_.is_narrow(id)) is_narrow_ = false;
    if (form_.variations[id] != Variation::by_pair) continue;
    if (node.type != Type::boolean) ++numbers_by_pair;
    for (const Id operand : node.operands) steps_[operand].is_read_by_row = true;
  }
  while (band_ > 1 && band_ * numbers_by_pair > rows_in_cache) band_ /= 2;

  for (Id id = 0; id < function.size(); ++id) {
    if (function[id].type == Type::boolean) continue;
    const bool is_narrow = is_narrow_ && function[id].type == Type::integer;
    const Index lines = form_.variations[id] == Variation::by_pair ? band_ : 2;
    steps_[id].lanes = scratch_bytes_;
    scratch_bytes_ += lines * block_size * (is_narrow ? sizeof(std::int32_t) : sizeof(double));
  }
}

NodeValues* Evaluator::specialise(std::span<const expr::Bounds> bounds, std::optional<Id> fault,
                                  std::byte* scratch) const noexcept {
  const expr::Graph& function = form_.graph;
  auto* values = reinterpret_cast<NodeValues*>(scratch);
  std::uninitialized_default_construct_n(values, function.size());
  for (Id id = 0; id < function.size(); ++id)
    values[id].is_needed = id == form_.answer || id == fault;
  for (Id id = function.size() - 1; id >= 0; --id) {
    NodeValues& node = values[id];
    if (!node.is_needed) continue;
    node.is_settled = !bounds.empty() && is_settled(function[id].type, bounds[id]);
    node.variation = node.is_settled ? Variation::none : form_.variations[id];
    node.band_mask = band_ - 1;
    node.lanes = scratch + steps_[id].lanes;
    if (node.is_settled) continue;
    for (const Id operand : function[id].operands) values[operand].is_needed = true;
  }
  return values;
}

Evaluator::Answer Evaluator::evaluate(const Block& block, std::span<const expr::Bounds> bounds,
                                      std::byte* scratch) const noexcept {
  const Id size = form_.graph.size();
  const Index rows = block.positions.size();
  const std::optional<Id> fault =
      !bounds.empty() && form_.may_fault(bounds) ? form_.fault : std::nullopt;
  NodeValues* values = specialise(bounds, fault, scratch);
  const Pass pass{form_.graph, block, values, is_narrow_};

  for (Id id = 0; id < size; ++id) {
    NodeValues& node = values[id];
    if (!node.is_needed || node.variation == Variation::by_pair) continue;
    if (node.is_settled) {
      set_constant(pass, id, bounds[id].low);
    } else {
      compute(pass, id, edges_of(node.variation));
    }
    const Index rows_read = steps_[id].is_read_by_row ? rows : 1;
    if (form_.graph[id].type == Type::boolean) node.bits.spread(node.variation, rows_read);
  }

  const auto varies_by_pair = [=](Id id) { return values[id].variation == Variation::by_pair; };
  const bool has_pairs = varies_by_pair(form_.answer) || (fault && varies_by_pair(*fault));
  for (Index row = 0; has_pairs && row < rows; row += band_) {
    for (Id id = 0; id < size; ++id) {
      if (!values[id].is_needed || !varies_by_pair(id)) continue;
      compute(pass, id, {row, std::min(row + band_, rows)});
    }
  }
  return {&values[form_.answer].bits[0], fault ? &values[*fault].bits[0] : nullptr};
}

Evaluator::Numbers Evaluator::numbers(const Block& block, std::byte* scratch) const noexcept {
  evaluate(block, {}, scratch);
  const NodeValues& answer = reinterpret_cast<const NodeValues*>(scratch)[form_.answer];
  const Index line = edges_of(answer.variation).begin;
  Numbers found;
  if (form_.graph[form_.answer].type != Type::integer) {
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
